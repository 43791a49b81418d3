"""Requests that follow each other can share a service."""

import json

from agentuser import layout

COUNTING = """
import json, sys, time
from agentuser.api import Client, Error
from agentuser.client import connection, spawn
started, start = [], spawn.start
spawn.start = lambda owner: started.append(owner) or start(owner)
client = Client()
"""


def in_python(user, script):
    return json.loads(user.call(f"{layout.INSTALL}/bin/python", "-c", COUNTING + script).stdout)


def test_a_policy_file_does_not_take_a_service_for_each_line(alice):
    hosts = sorted(f"host{number}.example.test" for number in range(30))
    alice.write("agents.toml", f"[agents.ci]\nnet = {json.dumps(hosts)}\n")
    changes, services = in_python(alice, "print([len(client.apply('agents.toml')['changes']), len(started)])")
    assert changes == 31 and services < 10
    assert sorted(one["host"] for one in alice.json("show", "ci")["net"]) == hosts


def test_a_service_takes_no_more_after_a_failure_or_once_it_is_old(alice):
    script = """
with connection.in_series():
    client.agents()
    try: client.show("missing")
    except Error: counts = [len(started)]
    client.agents()
    counts.append(len(started))
    while len(started) == counts[-1]:  # host policy and membership are then read anew
        time.sleep(0.2)
        client.agents()
print(counts)
"""
    at_failure, after_it = in_python(alice, script)
    assert after_it == at_failure + 1
