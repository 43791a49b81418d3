"""Refs are read from a git folder's files as git itself reads them, in both of its formats."""

import random
import subprocess
from contextlib import suppress

import pytest

from agentuser.git import refs, reftable
from support import NEW_GIT

pytestmark = pytest.mark.skipif(not NEW_GIT.exists(), reason="needs git 2.45, or micromamba to fetch it")

HISTORY = """echo 0 > a; git add a; git commit -qm first; git tag -am tag v1; git notes add -m note
    seq -f 'create refs/heads/many/%g HEAD' 900 | git update-ref --stdin; git pack-refs --all
    for n in 1 2 3 4; do echo $n > a; git stash -q; done; git stash drop -q 1
    git branch -qD many/7; git switch -qc é"""


def sh(folder, script):
    who = {f"GIT_{role}_{part}": "a@b" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
    env = {"PATH": f"{NEW_GIT.parent}:/usr/bin:/bin", **who}
    return subprocess.check_output(["sh", "-ec", script], cwd=folder, env=env, encoding="utf-8")


def read_all(git):
    def text_of(name, _):
        return (git / name).read_bytes().decode(errors="surrogateescape") if (git / name).is_file() else ""

    return refs.read_all((str(path.relative_to(git)) for path in git.glob("refs/**/*")), text_of)


@pytest.mark.parametrize("kind", ["files sha1", "reftable sha1", "reftable sha256"])
def test_every_ref_and_stash_is_found(tmp_path, kind):
    sh(tmp_path, "git init -q -b main --template= --ref-format={} --object-format={}".format(*kind.split()))
    sh(tmp_path, HISTORY)
    listed = "git for-each-ref --format='%(refname) %(objectname)'; git stash list --format='%gD %H' | sed 1d"
    wanted = dict(line.split() for line in sh(tmp_path, listed).splitlines())
    assert "refs/stash@{2}" in wanted and read_all(tmp_path / ".git") == wanted | {"HEAD": "refs/heads/é"}


@pytest.mark.parametrize("hashed", ["sha1", "sha256"])
def test_git_reads_a_table_that_sets_head(tmp_path, hashed):
    sh(tmp_path, f"git init -q -b main --template= --ref-format=reftable --object-format={hashed}")
    commit = sh(tmp_path, "git commit -q --allow-empty -m first; git rev-parse HEAD").strip()
    stack = tmp_path / ".git/reftable"
    for head in ("refs/heads/" + "x" * 200, commit):
        listed = (stack / "tables.list").read_text()
        (stack / head[-9:]).write_bytes(
            reftable.table_with_head(head, (stack / listed.split()[-1]).read_bytes())
        )
        (stack / "tables.list").write_text(f"{listed}{head[-9:]}\n")
        assert sh(tmp_path, "git pack-refs; git symbolic-ref -q HEAD || git rev-parse HEAD") == f"{head}\n"


def test_a_damaged_table_gives_no_other_error_than_value_error(tmp_path):
    sh(tmp_path, "git init -q -b main --template= --ref-format=reftable; git commit -q --allow-empty -m a")
    table, rng = max(map(type(tmp_path).read_bytes, tmp_path.glob(".git/reftable/*.ref"))), random.Random(0)
    assert reftable.read([table], "HEAD")[1]
    with pytest.raises(ValueError, match="cut short"):
        reftable.read([table[:-1]], "HEAD")
    for _ in range(2000):
        at = rng.randrange(len(table))
        with suppress(ValueError):
            reftable.read([table[:at] + rng.randbytes(1) + table[at + 1 :]], "HEAD")
