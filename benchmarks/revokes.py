"""The row about taking access away."""

import statistics
import time

from agentuser import layout
from benchmarks.measure import Line, expect
from benchmarks.stage import HOST, SECRET
from support import wait_for, world

# Notes the time of each successful use, as often as it can.
_PROBE = f"""
import http.client, os, sys, time
def path(): open(sys.argv[2]).close(); return True
def ask(connection, **headers):
    connection.request("HEAD", "/large", headers=headers)
    return (reply := connection.getresponse()).read() == b"" and reply.status == 200
def host(web=http.client.HTTPConnection("{HOST}", 8080)): return ask(web)
def token(web=http.client.HTTPSConnection("{HOST}")): return ask(web, Authorization="Bearer " + key)
key = sys.argv[1] == "token" and open(os.environ["AGENTUSER_TOKENS"] + "/revoke").read()
while globals()[sys.argv[1]]():
    print(time.time(), flush=True)
    time.sleep(0.002)
"""
_NEST = """import os
for _ in range({levels}):
    os.mkdir({name!r}); os.chdir({name!r})
    for name in {files!r}: open(name, "w").close()"""
_LOADS = {
    "idle": "",
    "4,000 nested folders": _NEST.format(levels=4000, name="d" * 15, files=[]),
    "40,000 nested folders": _NEST.format(levels=40_000, name="d" * 200, files=[]),
    "200,000 new files": """import os
for n in range(20_000):
    os.makedirs(f"node_modules/p{n}")
    for m in range(10): open(f"node_modules/p{n}/f{m}.js", "w").close()""",
    "`.env` at 4,000 levels": _NEST.format(levels=4000, name="d", files=[".env"]),
    "`.env` at 7,000 levels": _NEST.format(levels=7000, name="d", files=[".env"]),
    "`Makefile` at 300 levels": _NEST.format(levels=300, name="d" * 200, files=["Makefile"]),
    "`Makefile` at 1,000 levels": _NEST.format(levels=1000, name="d" * 200, files=["Makefile"]),
    "`.envrc` written again and again": """import os, time
while True: open(".envrc~", "w").close(); os.rename(".envrc~", ".envrc"); time.sleep(5)""",
    "a full disk": """import os
os.system("git init -q new; git -C new config core.fsmonitor x; cat /dev/zero >large")""",
    "a typo in `paths.toml`": "",
}


def revoke(stage, rounds):
    """From the exec of the command to the last use that succeeds: the slowest of a path, a host and a token.

    The load runs in one session, and the use in a second one of the same agent. The host and the token
    are used over a kept-alive connection, and the path is in the tree that is under load. A load that digs
    past the depth limit ends the sessions by itself, so each such load is also run just within the limit.
    """
    user, _ = stage.user, stage.web
    user.au("secret", "add", "revoke", "--host", HOST, input=SECRET)
    user.write("probe/probe.py", _PROBE)
    for name, load in _LOADS.items():
        samples = [_under(stage, name, load) for _ in range(rounds or 3)]
        worst = max(map(statistics.median, zip(*samples, strict=True)))
        ended = "" if worst else " (the depth limit ended the sessions first)"
        target = (
            (150 if name == "idle" else 250) if worst else None
        )  # without a sample there is no figure, and no verdict
        yield Line(f"From a revoke to the last use, {name}{ended}", "ms", worst or None, at_most=target)


def _under(stage, name, load):
    user, agent = stage.user, ("-a", "revoke")
    with world.disk("/mnt/revoke", user.uid) as disk:
        tree = world.make_project(user, disk.point / "proj" if "disk" in name else "revoked")
        with stage.agent("revoke", tree, f"{HOST}:8080") as run:
            stage.au("grant", *agent, user.home / "probe", "r")
            stage.au("token", "issue", *agent, "revoke")
            probe = *run, "python3", user.home / "probe/probe.py"
            commands = {
                "host": ("net", "revoke", f"{HOST}:8080"),
                "token": ("token", "revoke", "revoke"),
                "path": ("revoke", tree),
            }
            logs = {use: user.home / f"{use}.log" for use in commands}
            for use, log in logs.items():
                with open(log, "w") as file, open(log.with_suffix(".err"), "w") as errors:
                    user.spawn(*probe, use, tree / "README.md", stdout=file, stderr=errors)
                wait_for(lambda log=log: log.stat().st_size)
            user.spawn(*run, "python3", "-c", f"{load}\nimport time; time.sleep(600)", cwd=tree)
            time.sleep(3)
            typo = user.write(".config/agentuser/paths.toml", "[" * ("typo" in name))
            found = []
            for use, command in commands.items():
                began = stage.au(*command, *agent).began
                found.append(max(float(logs[use].read_text().split()[-1]) - began, 0) * 1000)
                said = logs[use].with_suffix(".err").read_text()
                expect(found[-1] or "levels deep" in said, f"the {use} was gone before its revoke: {said}")
            typo.unlink()
            user.call(layout.LAUNCHER, "stop", *agent)
        user.end_processes()
        user.call("rm", "-rf", tree)
    return found
