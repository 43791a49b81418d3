"""An agent changes the modes and times of its owner's files, where it could have replaced them."""

import os

import pytest

from support.same import COMMIT, INIT, Case, assert_same
from support.shell import Shell, can, mode

OLD = "touch -d 2001-02-03 "
TWO = f"echo new > a; chmod 755 a; {OLD}a; echo old > b"
PYTHON = "python3 -c 'import ctypes, os, shutil; {}'"

CASES = {
    "chmod": Case(
        "chmod +x run; ./run; chmod -x other", "echo 'echo hi' > run; touch other; chmod 755 other"
    ),
    "earlier": Case(f"chmod +x run; ./run; {OLD}run", earlier="echo 'echo hi' > run"),
    "private": Case(
        "chmod 600 a; cat a; echo more >> a; chmod 700 d; ls d", "echo a > a; mkdir d; touch d/f"
    ),
    "read-only": Case(
        "chmod a-w a; ! echo no 2>/dev/null >> a; chmod u+w b; echo b >> b; chmod 444 c; chmod 644 c",
        "touch a b c; chmod 444 b",
        ignore="^$",
    ),
    "recursive": Case(
        "chmod -R go-rwx d; chmod -R a+rX e", "mkdir -p d/d e/e; touch d/d/f e/e/f; chmod 640 e/e/f"
    ),
    "touch": Case(
        f"{OLD}a d; touch -r a b; touch -h -d 2002-01-01 l; touch -a c; touch ro",
        f"touch a b c ro; {OLD}c; chmod 444 ro; mkdir d; ln -s a l",
    ),
    "cp": Case(
        "cp -p a b; cp -p a c; cp -a src/. dst", f"{TWO}; mkdir -p src/d dst/d; cp -p a src/d; touch dst/d/a"
    ),
    "rsync": Case(
        "rsync -a src/ dst/",
        f"mkdir -p src/d dst/d; echo a | tee src/d/a dst/d/a; chmod 755 src/d/a; {OLD}src/d/a src/d src",
    ),
    "tar": Case(
        "tar xf a.tar; tar xpf a.tar --overwrite",
        f"mkdir d; echo a > d/a; {OLD}d/a d; tar cf a.tar d; touch d",
        ignore="tar$",
    ),
    "install": Case("install -m 755 a b; install -d -m 750 d", f"{TWO}; mkdir d"),
    "shutil": Case(
        PYTHON.format('shutil.copy("a", "b"); shutil.copy2("a", "c"); shutil.copystat("a", "d")'),
        f"{TWO}; touch c d",
    ),
    "descriptors": Case(
        PYTHON.format(
            'fd = os.open("a", os.O_RDONLY); os.chmod(fd, 0o755); os.utime(fd, ns=(1, 10**18 + 7)); '
            'os.chmod("f", 0o700, dir_fd=os.open("d", 0)); os.chmod(os.path.abspath("l"), 0o750); '
            'assert ctypes.CDLL(None).lchmod(b"c", 0o711) == ctypes.CDLL(None).utime(b"c", None) == 0'
        ),
        "mkdir d; touch a b c d/f; ln -s b l",
    ),
    "node": Case(
        """node -e 'const fs = require("fs"); fs.copyFileSync("a", "b"); fs.utimesSync("b", 5, 5)'""", TWO
    ),
    "chown": Case(
        "chown -R $(id -u):$(id -g) d; touch n; chown --reference=a n; chown -h --reference=a l; ! chown 0 n"
        " 2>/dev/null; ! chgrp 0 a 2>/dev/null; ! chown --reference=a /etc/passwd 2>/dev/null",
        "mkdir d; touch a d/f; ln -s missing l",
    ),
    "compress": Case("xz a; gzip -n b", TWO),
    "save": Case(
        PYTHON.format('open("n", "w"); os.chown("n", *os.stat("a")[4:6]); os.replace("n", "a")'), TWO
    ),
    "linked": Case("chmod +x a; ./b", "echo 'echo hi' > a; ln a b"),
    "git": Case("chmod +x README.md; git commit -qam Run; git gc -q", INIT + "true" + COMMIT),
    "errors": Case(
        "! chmod +x missing; ! touch -d 2001-01-01 a/b; ! chmod +x loop", "touch a; ln -s loop loop"
    ),
}


def test_modes_and_times_end_as_they_would_outside(alice):
    assert_same(alice, CASES)


def test_npm_links_the_bin_of_a_workspace(alice):
    setup = """mkdir -p packages/tool; echo '{"name":"top","workspaces":["packages/*"]}' > package.json
        echo '{"name":"tool","version":"1.0.0","bin":"cli.js"}' > packages/tool/package.json
        printf '#!/bin/sh\\necho hi\\n' > packages/tool/cli.js"""
    script = "npm install --offline --no-audit --no-fund --silent; node_modules/.bin/tool"
    assert_same(alice, {"npm": Case(script, setup, ignore="lock.json$")})


@pytest.mark.parametrize("how", [[], ["--bare"], ["--nested"]], ids=["namespaces", "bare", "nested"])
def test_chmod_gives_others_no_more_than_the_umask(alice, project, how):
    alice.sh("touch a b team; chmod 664 team; chmod 4755 b; mkdir d e", cwd=project)
    alice.au("grant", project, "rwx", "--traverse")
    alice.run(
        "chmod 4777 a; chmod 6755 b; chmod 777 team; chmod 1777 d; chmod 0 e README.md", *how, cwd=project
    )
    alice.au("revoke", project)
    found = {name: mode(project / name) for name in ("a", "b", "team", "d", "e", "README.md")}
    assert found == {"a": 0o755, "b": 0o755, "team": 0o775, "d": 0o755, "e": 0o700, "README.md": 0o400}


def test_what_the_agent_could_not_replace_keeps_its_mode_and_times(alice, project, snapshot):
    alice.sh(
        """mkdir -p shown denied sticky shut .vscode; chmod 1777 sticky
        touch key .env .envrc shown/f denied/f sticky/f shut/f linked late .vscode/tasks.json .git/hooks/h
        chmod 600 key; chmod 444 .vscode/tasks.json; chmod 555 shut
        ln linked ../outside; ln -s ../notes.txt out""",
        cwd=project,
    )
    alice.au("grant", project, "rwx")
    alice.au("grant", project / "shown", "r")
    alice.au("deny", project / "denied")
    shell = Shell(alice, cwd=project)
    alice.sh("ln late ../late", cwd=project)
    refused = "key .env .envrc shown/f denied denied/f sticky/f shut/f linked late .vscode/tasks.json out"

    def look():
        paths = [project / name for name in refused.split()]
        return [(found.st_mode, found.st_mtime_ns) for found in map(os.stat, paths)], mode(project)

    before = look()
    for name in [*refused.split(), ".git/config", ".git/hooks/h"]:
        if not name.startswith(".git/"):  # the agent has copies of those
            assert not shell.can(f"chmod 755 {name}"), name
            assert not shell.can(OLD + name), name
        shell.can(f"chmod 755 {name}; setfacl --set u::rwx,g::rx,o::rx {name}")
    assert not shell.can("chmod 700 .") and not shell.can("chmod 777 .")
    assert look() == before and not mode(project / ".git/hooks/h") & 0o111
    assert shell.can(f"chmod 755 README.md . && {OLD}README.md . && setfacl -m u:daemon:rw src/main.py")
    shell.end()
    assert "daemon" not in alice.call("getfacl", project / "src/main.py").stdout


_ACL_BY_XATTRAT = """
import ctypes, struct, sys
libc = ctypes.CDLL(None, use_errno=True)
acl = struct.pack("I" + "HHi" * 3, 2, 1, 7, -1, 4, 5, -1, 32, 5, -1)  # u::rwx,g::rx,o::rx
value = ctypes.create_string_buffer(acl)
at = ctypes.c_long(-100), sys.argv[1].encode(), 0, b"system.posix_acl_access"
given = struct.pack("QII", ctypes.addressof(value), len(acl), 0)
for call in (463, *at, given, ctypes.c_long(len(given))), (466, *at):  # setxattrat, removexattrat
    print(libc.syscall(*call) and ctypes.get_errno())
"""


def test_the_newer_calls_that_set_an_acl_are_handled_as_the_older_are(alice, project):
    alice.sh("touch ../outside one", cwd=project)
    if alice.call("python3", "-c", _ACL_BY_XATTRAT, "outside").stdout.split() != ["0", "0"]:
        pytest.skip("this kernel has no setxattrat")
    alice.au("grant", project, "rwx")
    done = alice.au("run", "--", "python3", "-c", _ACL_BY_XATTRAT, "one", cwd=project)
    assert done.stdout.split() == ["0", "0"] and can(alice, "./one")
    alice.au("revoke", project)
    assert mode(project / "one") == 0o755


def test_an_agents_chmod_opens_nothing_to_an_agent_that_is_denied(alice, project):
    alice.sh("chmod 640 README.md", cwd=project)
    for name in ("one", "two"):
        alice.au("create", name)
        alice.au("grant", "-a", name, project, "rwx", "--traverse")
    alice.au("deny", "-a", "two", project / "README.md")
    shell = Shell(alice, "-a", "one", cwd=project)
    assert shell.can("chmod 644 README.md") and mode(project / "README.md") & 7 == 4
    assert (
        f"user:{alice.json('show', 'two')['user']}:---" in alice.call("getfacl", project / "README.md").stdout
    )
