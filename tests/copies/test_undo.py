"""Checkpoints, and `undo`."""

import json
import os
import subprocess
import time
from pathlib import Path

from agentuser.api import Client
from agentuser.store.places import Places
from support import snapshot
from support.copies import contents, relative, stored
from support.shell import Shell, can, refusal

REWRITE = "git commit -q --amend -m other; git reflog expire --expire=now --all; git gc -q --prune=now"


def changed(alice, project, *args):
    return relative(alice.json("diff", *args, cwd=project)["files"], project, "change")


def test_undo_restores_a_project_exactly_and_can_be_undone(alice, project):
    alice.sh(
        """echo '*.log' > .gitignore; echo ignored > run.log; echo untracked > notes; echo edit >> src/main.py
        install -m 750 /dev/null tool; ln -s src/main.py link; mkdir empty; git add notes
        head -c 300000 /dev/urandom > blob; setfacl -m u:daemon:r notes; chmod 444 README.md""",
        cwd=project,
    )
    first, permissions = contents(project), snapshot(project)
    script = "rm -rf .git src run.log empty notes link tool; echo x >> blob; echo new > src; mkdir -p tool/in"
    script += "; mkfifo pipe"
    said = alice.run(script, "--rm", cwd=project).stderr
    assert "lost commits of main" in said and "agentuser undo" in said
    wrecked = contents(project)
    assert alice.run("ls", "--rm", cwd=project).stderr == ""  # which does not hide the one before
    assert alice.json("undo", "--dry-run", cwd=project)["changed"] and contents(project) == wrecked
    done = alice.json("undo", cwd=project)
    assert (contents(project), snapshot(project), done["skipped"]) == (first, permissions, [])
    assert not alice.json("undo", cwd=project)["changed"] and contents(project) == first
    alice.au("undo", "--session", done["undo"])
    assert contents(project) == wrecked


def test_undo_brings_back_rewritten_history_though_the_owner_ran_git_status(alice, project):
    first = contents(project)
    alice.au("grant", project, "rwx")
    said = alice.run(f"echo more >> README.md; git add -A; {REWRITE}", cwd=project).stderr
    assert "lost commits of main" in said
    assert [(b["name"], b["lost"]) for b in alice.json("review", cwd=project)["branches"]] == [
        ("refs/heads/main", None)
    ]
    alice.sh("touch src/main.py; git status", cwd=project)
    assert alice.json("undo", cwd=project)["skipped"] == []
    said = alice.run("git status -s; echo a >> README.md && git commit -qam works", cwd=project).stderr
    assert said == "agentuser: 1 file changed, 1 commit; see agentuser diff\n"
    assert "lost 1 commit of main" in alice.run("git reset -q --hard HEAD~", cwd=project).stderr
    alice.au("undo", cwd=project)
    alice.au("undo", "--session", alice.json("checkpoints")["checkpoints"][-3]["session"], cwd=project)
    alice.au("revoke", project)
    assert contents(project) == first


def test_undo_keeps_what_the_owner_has_done_since(alice, project):
    alice.run(
        "echo a >> README.md; echo a > new; echo a >> src/main.py; git add new; git commit -qm a",
        "--rm",
        cwd=project,
    )
    alice.sh("echo mine >> README.md; git commit -qm mine README.md", cwd=project)
    done = alice.json("undo", cwd=project, check=False)
    assert {"README.md", ".git/refs/heads/main"} <= relative(done["skipped"], project)
    assert (project / "README.md").read_text() == "# proj\na\nmine\n" and not (project / "new").exists()
    assert (project / "src/main.py").read_text() == 'print("hello")\n'
    assert alice.sh("git fsck 2>&1; git log --format=%s", cwd=project).stdout == "mine\na\nFirst commit\n"


def test_undo_by_path_follows_no_symlink_and_waits_for_the_session(alice, project):
    alice.write("elsewhere/main.py", "mine")
    shell = Shell(alice, "--rm", cwd=project)
    shell.do(f"rm -r src; ln -s {alice.home}/elsewhere src; echo more >> README.md")
    assert "still running" in refusal(alice.au("undo", cwd=project, check=False))
    assert changed(alice, project) == {"README.md": "modified", "src": "added", "src/main.py": "deleted"}
    shell.end()
    alice.au("undo", "src/main.py", cwd=project)
    assert (project / "src/main.py").read_text() == 'print("hello")\n' and not (project / "src").is_symlink()
    assert (alice.home / "elsewhere/main.py").read_text() == "mine" and "more" in (
        project / "README.md"
    ).read_text()
    assert relative(alice.json("undo", cwd=project)["restored"], project) == {"README.md"}
    assert "no session" in refusal(alice.au("undo", cwd="elsewhere", check=False))
    assert "no checkpoint" in refusal(alice.au("undo", "--session", "999", check=False))


def test_what_is_left_out_is_listed_and_untouched_and_a_planted_marker_hides_nothing(
    alice, project, host_policy
):
    host_policy('checkpoint_file_size = "1M"')
    alice.sh(
        """mkdir -p node_modules build env docs .git/refs/heads/build; git branch build/x
        echo DEPENDENCY > node_modules/a; touch env/pyvenv.cfg; echo tracked > build/make.sh; git add build
        echo TOPSECRET > .env; (umask 077; echo PRIVATE > mine); truncate -s 2M big; echo text > docs/a
        git update-index --index-version 4""",
        cwd=project,
    )
    alice.au("grant", project, "rwx")
    alice.run("touch docs/CACHEDIR.TAG; mkdir src/refs src/objects; touch src/HEAD", cwd=project)
    assert not any(word in stored(alice) for word in (b"DEPENDENCY", b"TOPSECRET", b"PRIVATE"))
    script = """touch node_modules/b; echo >> big; rm build/make.sh; truncate -s 3M README.md
        cp -p docs/a /tmp/a; echo TEXT > docs/a; touch -r /tmp/a docs/a
        echo >> src/main.py; git branch -D build/x"""
    said = alice.run(script, cwd=project).stderr
    assert "no undo for big (very large)" in said and "undo cannot bring back big (very large)" in said
    found = alice.json("diff", cwd=project)
    assert relative(found["left_out"], project) == {"node_modules", "env", ".env", "mine", "big", "README.md"}
    assert relative(found["files"], project) == {"big", "build/make.sh", "README.md", "docs/a", "src/main.py"}
    done = alice.json("undo", cwd=project, check=False)
    assert relative(done["skipped"], project) == {"big"} and (project / "node_modules/b").exists()
    assert alice.sh("cat docs/a build/make.sh README.md; git branch", cwd=project).stdout == (
        "text\ntracked\n# proj\n  build/x\n* main\n"
    )
    alice.au("undo", "--session", done["undo"], cwd=project)
    assert (project / "README.md").stat().st_size == 3 << 20


def test_a_grant_on_one_file_is_checkpointed_alone_and_outlasts_the_undo(alice, project):
    alice.au("grant", "notes.txt", "rw")
    alice.run(f"echo gone > {alice.home}/notes.txt")
    assert b"hello" not in stored(alice)
    alice.au("undo", "notes.txt")
    assert can(alice, f"grep -q private {alice.home}/notes.txt && echo >> {alice.home}/notes.txt", cwd="")


def test_over_the_budget_run_says_so_and_goes_on_unless_a_checkpoint_is_asked_for(
    alice, project, host_policy
):
    host_policy("checkpoint_files = 5")
    for _ in range(2):
        assert "there will be no undo" in alice.run("touch a", "--rm", cwd=project).stderr
    assert "over the budget" in refusal(alice.au("undo", cwd=project, check=False))
    assert "no undo" not in alice.run("rm a", "--rm", "--checkpoint", cwd=project).stderr
    assert alice.run("touch b", "--rm", "--no-checkpoint", cwd=project).stderr == ""
    assert relative(alice.json("review", cwd=project)["files"], project) == {"b"}
    assert "came later" in alice.au("undo", cwd=project).stderr and (project / "a").exists()


def test_on_a_full_disk_run_goes_on_unless_a_checkpoint_is_asked_for(alice, project):
    alice.au("gc")
    alice.sh("head -c 3000000 /dev/urandom > data", cwd=project)
    os.mkdir(stores := f"/var/lib/agentuser/owners/{alice.uid}/checkpoints")
    options = f"size=1m,mode=700,uid={os.stat(os.path.dirname(stores)).st_uid}"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", stores], check=True)
    try:
        assert "no undo" in alice.run("touch a", "--rm", cwd=project).stderr
        assert "no space" in refusal(
            alice.run("touch b", "--rm", "--checkpoint", cwd=project, check=False), 125
        )
        assert (project / "a").exists() and not (project / "b").exists() and not os.listdir(stores)
    finally:
        subprocess.run(["umount", stores], check=True)


def test_a_checkpoint_that_a_power_cut_has_cut_short_restores_nothing_wrong(alice, project):
    alice.run("rm README.md", "--rm", cwd=project)
    for suffix in ("pack", "list"):
        for path in Path(Places(alice.uid).snapshot_store("checkpoints")).glob(f"*/*.{suffix}"):
            os.truncate(path, path.stat().st_size // 2)
        assert "damaged" in refusal(alice.au("undo", cwd=project, check=False))
    alice.run("rm -r src", "--rm", cwd=project)
    assert alice.json("undo", cwd=project)["count"] == 2 and not (project / "README.md").exists()


def test_checkpoints_expire_by_size_and_age(alice, project, host_policy):
    client = Client(owner=alice.name)
    for name in ("one", "two"):
        alice.sh(f"mkdir {name}; head -c 700000 /dev/urandom > {name}/data")
        alice.run("rm data", "--rm", cwd=name)
    assert not client.gc()["changed"] and len(client.checkpoints()) == 2
    host_policy('checkpoint_store_size = "1M"')
    assert client.gc()["changed"] and [os.path.basename(one["path"]) for one in client.checkpoints()] == [
        "two"
    ]
    assert client.undo(cwd=alice.home / "two", dry_run=True)["count"] == 1
    host_policy('checkpoint_ttl = "1s"')
    time.sleep(1)
    assert client.gc()["changed"] and stored(alice) == b""


def test_a_session_is_no_undo_or_accept_for_being_named_like_one(alice, project):
    alice.run("touch gone", "--rm", cwd=project)
    number = alice.json("checkpoints")["checkpoints"][0]["session"]
    alice.sh(f"cp /bin/touch 'undo of {number}'; cp /bin/touch accept; rm gone", cwd=project)
    alice.au("run", "--rm", "--", "./accept", "a", cwd=project)
    alice.au("run", "--rm", "--", f"./undo of {number}", "b", cwd=project)
    assert {one["kind"] for one in alice.json("checkpoints")["checkpoints"]} == {"checkpoint"}
    assert alice.json("undo", "--session", number, cwd=project)["undo"] is None


def test_what_comes_back_is_what_was_there_whatever_its_size_or_its_folders_name(alice, project):
    alice.sh(
        """mkdir -p target tools/build build; echo /build > .gitignore; echo 1 > target/list.csv
        echo 2 > tools/build/release.sh; echo OUTPUT > build/out; head -c 120M /dev/zero > large
        truncate -s 20G sparse; echo data | dd of=sparse bs=1M seek=9000 conv=notrunc status=none
        echo same > one; ln one two; echo kept > three; ln three four""",
        cwd=project,
    )
    os.setxattr(project / "one", "user.note", b"mine")
    script = "echo target >> .gitignore; rm -r target tools build large sparse one two four"
    assert "undo cannot bring back build (" in alice.run(script, "--rm", cwd=project).stderr
    done = alice.au("undo", "--json", cwd=project, check=False)
    assert (done.returncode, relative(json.loads(done.stdout)["skipped"], project)) == (1, {"build"})
    shown = alice.sh(
        "cat target/list.csv tools/build/release.sh; tail -c +$((9000 * 1048576 + 1)) sparse | head -c 5",
        cwd=project,
    )
    assert shown.stdout == "1\n2\ndata\n" and (project / "large").stat().st_size == 120 << 20
    assert (project / "sparse").stat().st_size == 20 << 30 and (project / "sparse").stat().st_blocks < 100
    assert (project / "one").samefile(project / "two") and (project / "three").samefile(project / "four")
    assert os.getxattr(project / "two", "user.note") == b"mine"


def test_files_that_do_not_fit_the_budget_are_named_at_the_start_and_the_rest_has_an_undo(
    alice, project, host_policy
):
    host_policy('checkpoint_size = "2M"')
    alice.sh("head -c 3M /dev/urandom > huge; head -c 1M /dev/urandom > fits", cwd=project)
    assert "no undo for huge (very large)" in alice.run("rm fits; mv huge moved", "--rm", cwd=project).stderr
    assert alice.au("undo", cwd=project, check=False).returncode == 1
    assert (project / "fits").exists() and (project / "moved").exists()


def test_damage_overwrites_nothing_and_costs_only_its_own_checkpoint(alice, project):
    stores = Path(Places(alice.uid).snapshot_store("checkpoints"))
    alice.run("echo agent >> README.md; rm -r src", "--rm", cwd=project)
    for pack in stores.glob("*/*.pack"):
        pack.write_bytes(bytes(pack.stat().st_size))
    spoilt, done = contents(project), alice.au("undo", cwd=project, check=False)
    assert done.returncode == 1 and "damaged" in done.stdout
    assert {path: one for path, one in contents(project).items() if path != "src"} == spoilt
    spoilt, known = contents(project), set(stores.glob("*/*.list"))
    alice.run("rm -rf .git/objects .git/refs README.md", "--rm", cwd=project)
    alice.au("undo", cwd=project)
    assert contents(project) == spoilt
    for listing in known:
        raw = bytearray(listing.read_bytes())
        raw[len(raw) // 2] ^= 1
        listing.write_bytes(raw)
    assert "is damaged" in alice.au("doctor", check=False).stdout
    alice.run("rm README.md", "--rm", cwd=project)
    alice.sh("mv proj moved")
    number = alice.json("checkpoints")["checkpoints"][-1]["session"]
    assert "run this in its new place" in refusal(alice.au("undo", "--session", number, check=False))
    alice.au("undo", cwd="moved")
    assert contents(alice.home / "moved") == spoilt
    assert "removed the damaged checkpoint" in alice.au("gc").stdout
    assert "is damaged" not in alice.au("doctor", check=False).stdout


def test_a_database_goes_back_whole_and_never_under_a_process_that_has_it_open(alice, project):
    def sql(name, statement):  # which leaves its -wal file behind
        setup = "'.dbconfig no_ckpt_on_close on' 'pragma journal_mode=wal'"
        return f"sqlite3 {name} {setup} '{statement}' >/dev/null"

    databases = ("quiet.db", "since.db", "open.db")
    alice.sh(
        "; ".join(sql(name, "create table t(x); insert into t values (1)") for name in databases), cwd=project
    )
    script = "; ".join(sql(name, "insert into t values (2); pragma wal_checkpoint") for name in databases)
    alice.run(script, "--rm", cwd=project)
    alice.sh(sql("since.db", "insert into t values (3)"), cwd=project)
    with open(project / "open.db"):
        done = alice.json("undo", cwd=project, check=False)
    assert relative(done["skipped"], project) == {"since.db", "open.db"}
    read = "; ".join(
        f"sqlite3 {name} 'pragma integrity_check; select group_concat(x) from t'" for name in databases
    )
    assert alice.sh(read, cwd=project).stdout.split() == ["ok", "1", "ok", "1,2,3", "ok", "1,2"]


def test_a_file_that_changes_while_it_is_copied_is_never_restored(alice, project):
    rewrite = "import os\nfd = os.open('busy', os.O_WRONLY)\nprint(flush=True)\n"
    rewrite += "while True: os.pwrite(fd, os.urandom(8), 0)"
    alice.sh("head -c 30M /dev/zero > busy", cwd=project)
    writer = alice.spawn("python3", "-c", rewrite, cwd=project)
    writer.stdout.readline()
    shell = Shell(alice, "--rm", cwd=project)
    writer.kill()
    shell.do("rm busy")
    assert "no undo for busy (it changed while it was copied)" in shell.end()[1]
    assert alice.au("undo", cwd=project, check=False).returncode == 1 and not (project / "busy").exists()
