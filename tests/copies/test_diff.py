"""`diff` and `review`."""

import subprocess

from support.copies import contents, relative


def test_the_diff_applies_as_a_patch_and_names_all_else(alice, project):
    alice.sh("seq 100 > numbers; printf 'a\\0' > blob; git branch old; cp -a . ../before", cwd=project)
    script = """sed -i 's/^5$/five/; /^50$/d' numbers; printf 'no newline' >> numbers; chmod +x README.md
        rm src/main.py; printf 'new\\302\\240\\377\\r\\n' > src/new.py; echo x > 'a\tb'; ln -s numbers link
        git branch -qD old; git commit -q --allow-empty -m x"""
    alice.run(script, "--rm", cwd=project)
    patch = alice.au("diff", cwd=project, text=False).stdout
    alice.sh("git apply", input=patch, cwd="before")
    assert contents(alice.home / "before", [".git"]) == contents(project, [".git"])
    assert b"branch old: deleted" in patch and b"branch main: moved" in patch and b"lost" not in patch
    stat = alice.au("diff", "--stat", "numbers", cwd=project).stdout
    assert "1 file changed, 2 insertions(+), 2 deletions(-)" in stat
    number = alice.json("diff", cwd=project)["session"]
    alice.run("printf 'b\\0' > blob", "--rm", cwd=project)
    assert "Binary files a/blob and b/blob differ" in alice.au("diff", cwd=project / "src").stdout
    assert alice.au("diff", "--session", number, cwd=project, text=False).stdout == patch


def test_on_a_terminal_it_is_coloured_and_paged_and_the_agents_text_stays_text(alice, project):
    alice.run(
        r"""printf 'a\033]0;title\007\r\302\233\377\n' > "$(printf 'x\033[2J\ny')" """, "--rm", cwd=project
    )
    for command in ("diff", "diff --stat", "review", "undo --dry-run"):
        argv = alice.command(
            "script",
            "-qec",
            f"agentuser {command}",
            "/dev/null",
            cwd=project,
            env={"PAGER": "sed s/^/paged:/"},
        )
        shown = subprocess.run(
            argv, capture_output=True, stdin=subprocess.DEVNULL, check=True
        ).stdout.decode()
        assert "x\\x1b[2J\\ny" in shown and not any(
            code in shown for code in ("\x1b]", "\x1b[2J", "\a", "\x9b")
        )
        assert ("paged:" in shown and "\x1b[32m" in shown) == command.startswith("diff")


def test_review_shows_deletions_and_is_quiet_about_a_venv_and_a_build(alice, project):
    alice.sh(
        "mkdir many; touch $(seq -f many/%g 12); install /dev/null tool; echo all: > Makefile", cwd=project
    )
    script = """mkdir -p env/bin out/sub
        touch env/pyvenv.cfg out/CMakeCache.txt out/Makefile out/sub/Makefile
        ln -s /usr/bin/python3 env/bin/python; install /dev/null env/bin/pip; install /dev/null out/app
        sed -i s/x/y/ Makefile; echo edit > tool.new; cat tool.new > tool; rm tool.new"""
    assert alice.run(script, "--rm", cwd=project).stderr == "agentuser: 1 file changed; see agentuser diff\n"
    assert ["left out: env" in alice.au("diff", cwd=project).stderr for _ in range(2)] == [True, False]
    found = alice.json("review", cwd=project)
    assert (found["risks"], relative(found["files"], project)) == ([], {"tool"})
    assert "12 files deleted; see" in alice.run("rm -r many", "--rm", cwd=project).stderr
    assert "12 deleted" in alice.au("review", cwd=project).stdout
