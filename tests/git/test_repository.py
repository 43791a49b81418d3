"""Our reading of git's files, against git's own."""

import os
import subprocess

import pytest

from agentuser.git import refs, repository, tracked_secrets
from agentuser.git.index import Index, TrackedFolders
from agentuser.git.repository import Repository

IDENTITY = {f"GIT_{who}_{what}": "a" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


def sh(script, folder):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", **IDENTITY}
    return subprocess.run(["sh", "-ec", script], cwd=folder, env=env, check=True, capture_output=True).stdout


@pytest.mark.parametrize("hash_name", ["sha1", "sha256"])
@pytest.mark.parametrize("form", ["--index-version 2", "--index-version 4", "--split-index"])
def test_the_index_is_read_as_git_reads_it(tmp_path, hash_name, form):
    def check(script):
        listed = sh(f"{{ {script}; }} >&2; git ls-files --stage -z", tmp_path).split(b"\0")[:-1]
        index = Index.of(git)
        assert listed == [
            b"%o %s %d\t%s" % (one.mode, one.object_id.hex().encode(), one.flags >> 12 & 3, one.path)
            for one in index.entries()
        ]
        return index

    git = Repository(f"{tmp_path}/.git")
    first = check(
        f"""git init -q --object-format={hash_name}; git config splitIndex.maxPercentChange 100
        mkdir many build keys; cd many; touch $(seq 100 400); cd ..; echo key | tee keys/a keys.txt > .env
        touch build/a; ln -s a link; git add .; git commit -qm x; git update-index {form}"""
    )
    assert first.stages_the_same(check("touch -d 2001-01-01 many/1*; git status"))
    assert not first.stages_the_same(check("git rm -q --cached many/350"))
    check("git rm -q --cached --ignore-unmatch many/[23]*; touch z; git add -N z")
    check("echo new > .env; chmod +x .env; touch a; git add .env a")
    found = tracked_secrets.versions(str(tmp_path), git, [f"{tmp_path}/.env", f"{tmp_path}/keys"], bool)
    assert [version[:3] for version in found] == [
        (f"{tmp_path}/.env", b"new\n", True),
        (f"{tmp_path}/keys/a", b"key\n", False),
    ]
    assert found[0].mtime == (tmp_path / ".env").stat().st_mtime_ns
    tracked = TrackedFolders(str(tmp_path), -1)
    assert tracked.holds("build") and not tracked.holds("many/build") and not tracked.holds("dist")


def test_an_index_behind_a_symlink_is_not_read(tmp_path):
    sh("git init -q; touch a; git add a", tmp_path)
    git = Repository(f"{tmp_path}/.git")
    assert [entry.path for entry in Index.of(git).entries()] == [b"a"]
    sh("mv .git/index other; ln -s ../other .git/index", tmp_path)
    with pytest.raises(OSError):
        Index.of(git)


def test_a_linked_worktree_and_its_git_folder_lead_to_each_other(tmp_path):
    sh(
        "git init -q main; cd main; git commit -q --allow-empty -m x; git worktree add -qb x '../a b'",
        tmp_path,
    )
    main, linked = (Repository.of_work_tree(f"{tmp_path}/{name}") for name in ("main", "a b"))
    assert [one.folder for one in main.worktrees(10)] == [linked.folder]
    assert linked.common() == main.common() == f"{tmp_path}/main/.git"
    assert linked.gitfile() == f"{tmp_path}/a b/.git"
    assert Repository.of_work_tree(str(tmp_path)) is None


def test_a_git_file_names_a_folder_only_in_the_form_that_git_accepts():
    assert repository.parse_gitfile(b"gitdir: ../a: b \r\n") == "../a: b "
    for content in (b"", b"../a\n", b"gitdir:../a\n", b" gitdir: a", b"gitdir: \n", b"gitdir: a\0b"):
        assert repository.parse_gitfile(content) is None


def test_the_fingerprint_of_the_refs_moves_with_them_alone(tmp_path):
    def after(script):
        sh(script, tmp_path)
        return refs.fingerprint(f"{tmp_path}/.git")

    first = after("git init -q; git commit -q --allow-empty -m x")
    assert after("touch .git/HEAD a; git add a") == first
    assert (
        len({first, after("git branch a/b/c"), after("git commit -qm y"), after("git pack-refs --all")}) == 4
    )
