import shlex

from support.shell import can

FILES = {
    "proj/tool": 0o755,
    "proj/fixed": 0o444,
    "proj/own": 0o600,
    "proj/a.pem": 0o644,
    "proj/.envrc": 0o644,
    "proj/docs/guide": 0o644,
    "proj/data/file": 0o644,
    "proj/shut/file": 0o644,
    "proj/masked": 0o644,
    "cache": 0o644,
}
OTHERS = [
    "proj",
    "proj/README.md",
    "proj/docs",
    "proj/linked",
    "notes.txt",
    "/etc/passwd",
    "/etc/shadow",
    "/usr/bin/env",
]


def prepare(alice):
    for path, mode in FILES.items():
        alice.write(path, "text", mode)
    alice.sh("chmod 700 proj/shut; ln cache proj/linked")
    for command in ("grant proj rw", "grant proj/docs r", "deny proj/data"):
        alice.au(*command.split())


def test_why_agrees_with_the_kernel(alice, project):
    prepare(alice)
    paths = [str(alice.home / path) for path in (*FILES, *OTHERS)]
    script = 'for p in "$@"; do for t in r w x; do /usr/bin/test -$t "$p"; echo $?; done; done'
    codes = iter(alice.au("run", "sh", "-c", script, "sh", *paths).stdout.split())
    kernel = {path: [next(codes) == "0" for _ in "rwx"] for path in paths}
    answers = {path: alice.json("why", path) for path in paths}
    assert {path: [why["read"], why["write"], why["execute"]] for path, why in answers.items()} == kernel
    assert len({tuple(rights) for rights in kernel.values()}) >= 5


def test_why_names_what_decides_and_its_command_changes_it(alice, project):
    prepare(alice)
    for path, act, reason in (
        ("proj/masked", "write", "mask"),
        ("proj/tool", "execute", "the grant on"),
        ("proj/fixed", "write", "its mode is 444"),
        ("proj/own", "read", "only its owner"),
        ("proj/a.pem", "read", "secrets"),
        ("proj/.envrc", "write", "runs as you"),
        ("proj/docs/guide", "write", "docs is r"),
        ("proj/data/file", "read", "closed by `agentuser deny`"),
        ("notes.txt", "read", "no grant"),
    ):
        alice.sh("chmod 644 proj/masked")
        why = alice.json("why", path)
        assert not why[act] and reason in why["reasons"][act], why
        alice.sh(why["fixes"][act])
        assert can(alice, f"/usr/bin/test -{act[0].replace('e', 'x')} {shlex.quote(why['path'])}"), why


def test_why_suggests_only_grants_that_work_for_a_path_outside_every_grant(alice, project):
    for path, mode in (("proj/.env", 0o644), (".ssh/id_ed25519", 0o600), ("proj/own", 0o600)):
        alice.write(path, "text", mode)
        why = alice.json("why", path)
        assert not why["read"] and ("secrets" in why["reasons"]["read"]) == (path != "proj/own")
        alice.sh(why["fixes"]["read"])
        assert alice.au("run", "cat", why["path"]).stdout == "text"
    for path, act, cause in (
        (".", "write", "sshd"),
        ("/var/log", "write", "belongs to root"),
        ("/var/lib/agentuser", "read", "agentuser's own files"),
        ("/proc/cpuinfo", "write", "/proc"),
    ):
        why = alice.json("why", path)
        assert why["fixes"][act] is None and cause in why["reasons"][act], why
