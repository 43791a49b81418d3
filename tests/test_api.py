import json

import pytest

from agentuser import layout
from agentuser.api import Client, Error

PYTHON = f"{layout.INSTALL}/bin/python"


def python(user, script):
    prelude = "import json\nfrom agentuser.api import Client, Error\nclient = Client()\n"
    return json.loads(user.call(PYTHON, "-c", prelude + script).stdout)


def test_a_throwaway_agent_lasts_for_its_block(alice, project, snapshot):
    before = snapshot(project)
    script = """
try:
    with client.throwaway({"proj": "rw"}) as agent:
        done = agent.run(["sh", "-c", "tee new; echo $A >&2; exit 3"], cwd="proj", env={"A": "b"},
                         input=b"\\xff\\0", capture_output=True)
        during = [one["name"] == agent.name for one in client.agents()]
        raise KeyError
except KeyError:
    print(json.dumps([done.returncode, done.stdout.hex(), done.stderr.decode(), during, client.agents()]))
"""
    assert python(alice, script) == [3, "ff00", "b\n", [True], []]
    assert snapshot(project) == before | {"new": ("-rw-r--r--", alice.uid, alice.gid, None, None)}


def test_results_are_those_of_json_and_refusals_are_errors(alice, project):
    script = """
client.grant("proj", "r")
try:
    client.grant("missing", "r")
except Error as error:
    print(json.dumps([client.show(), error.message, error.hint]))
"""
    shown, message, hint = python(alice, script)
    assert shown == alice.json("show") and "missing" in message and hint


def test_sessions_can_run_from_many_threads_and_leak_nothing(alice):
    script = """
import os, psutil, time
from concurrent.futures import ThreadPoolExecutor
client.create("a")
before = os.listdir("/proc/self/fd")
with ThreadPoolExecutor(4) as pool:
    runs = pool.map(lambda n: client.run(["echo", str(n)], agent="a", capture_output=True), range(8))
outputs = [run.stdout for run in runs]
deadline = time.time() + 60
while (children := len(psutil.Process().children())) and time.time() < deadline:
    time.sleep(0.05)
print(json.dumps([b"".join(outputs).decode().split(), os.listdir("/proc/self/fd") == before, children]))
"""
    assert python(alice, script) == [[str(n) for n in range(8)], True, 0]


def test_root_reads_no_request_of_more_than_4_mib(alice):
    client = Client(owner=alice.name)

    def run_with(mebibytes):
        env = {f"V{number}": "a" * (1 << 16) for number in range(16 * mebibytes)}
        return client.run(["true"], env=env, input=b"", capture_output=True)

    assert run_with(1).returncode == 0
    with pytest.raises(Error, match=f"over the limit of {4 << 20}"):
        run_with(4)
