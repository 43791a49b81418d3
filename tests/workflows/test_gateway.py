"""The gateway as a process: its rights, its limits and its death."""

import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from agentuser import layout
from agentuser.gateway import connection, reporter, server
from support import wait_for
from support.internet import Internet
from support.probe import Probe, traffic
from support.toys import ECHO, FLOOD

HOST = f"example.test:{ECHO}"


@pytest.fixture(scope="module")
def net():
    with Internet() as net:
        net.toys()
        yield net


def gateways(user):
    uid = user.json("show")["uid"] + 1
    return [process for process in psutil.process_iter(["uids"]) if process.info["uids"].real == uid]


def connected(user):
    """A session with an open connection `s`, and its gateway."""
    user.au("net", "allow", HOST)
    probe = Probe(user)
    assert gateways(user) == []
    assert probe(f"s = dial('example.test', {ECHO}); echoes(s)") is True
    (gateway,) = gateways(user)
    return probe, gateway


def test_the_gateway_has_no_rights_and_ends_with_its_session(net, alice):
    probe, gateway = connected(alice)
    uid, proc = gateway.uids().real, Path(f"/proc/{gateway.pid}")
    for task in (proc / "task").iterdir():
        status = {line.split(":")[0]: line.split()[1:] for line in (task / "status").read_text().splitlines()}
        assert status["Uid"] == status["Gid"] == [str(uid)] * 4
        assert (status["Groups"], status["NoNewPrivs"], int(status["CapPrm"][0], 16)) == ([], ["1"], 0)
    assert (proc / "mem").stat().st_uid == 0  # not dumpable
    assert not [
        file for file in gateway.open_files() if file.path.startswith((layout.STATE_DIR, layout.RUN_DIR))
    ]
    probe.end()
    assert not gateway.is_running()


def test_the_gateway_dies_with_its_supervisor(net, alice):
    _, gateway = connected(alice)
    gateway.suspend()  # so that it cannot leave by itself
    gateway.parent().kill()
    wait_for(lambda: not gateway.is_running())


def test_a_dead_gateway_leaves_no_network_and_the_owner_is_told(net, alice):
    probe, gateway = connected(alice)
    address = probe("s.getpeername()[0]")
    gateway.kill()
    assert any("the gateway stopped" in line for line in probe.process.stderr)
    assert probe("s.recv(1)") == "ConnectionResetError"
    alice.au("net", "allow", "*")
    assert probe(f"dial('example.test', {ECHO})") == "gaierror"
    assert probe(f"dial({address!r}, {ECHO})") == "ConnectionRefusedError"
    probe.end()
    assert Probe(alice).reaches("example.test", ECHO)


def test_a_revoke_holds_even_if_the_gateway_is_stuck(net, alice):
    probe, gateway = connected(alice)
    os.kill(gateway.pid, signal.SIGSTOP)
    alice.au("net", "revoke", HOST)
    assert not gateway.is_running()
    assert "did not answer" in probe.end()


def test_connections_beyond_the_limit_are_refused_until_some_close(net, alice):
    probe, gateway = connected(alice)
    probe(f"held = [dial('example.test', {ECHO}) for _ in range({server.MAX_CONNECTIONS - 1})]; 0")
    assert probe("all(map(echoes, held))") is True
    assert not probe.reaches("example.test", ECHO)
    assert probe("echoes(s)") is True
    assert gateway.memory_info().rss < 100 << 20
    probe("held.clear()")
    wait_for(lambda: gateway.num_fds() < 30)
    assert probe.reaches("example.test", ECHO)
    assert f"over the limit of {server.MAX_CONNECTIONS} connections" in probe.end()


def test_an_agent_that_never_reads_cannot_fill_the_hosts_memory(net, alice):
    probe, gateway = connected(alice)
    alice.au("net", "allow", f"example.test:{FLOOD}")
    # Reading fast at first makes the kernel widen each window.
    fill = (
        f"[c for _ in range(100) if (c := dial('example.test', {FLOOD})) and c.makefile('rb').read(8 << 20)]"
    )
    probe(f"held = {fill}; 0")

    lines = alice.sh(f"ss -Htn dport = {FLOOD}").stdout.splitlines()
    waiting = [int(line.split()[1]) for line in lines]
    assert len(waiting) == 100
    assert sum(size > connection.RECEIVE_BUFFER * 1.25 for size in waiting) <= server.MAX_WIDE
    assert gateway.memory_info().rss < 100 << 20
    assert probe("echoes(s) and all(len(c.makefile('rb').read(1 << 20)) for c in held)") is True


def test_a_flood_of_look_ups_leaves_a_bounded_log_and_a_working_gateway(net, alice):
    probe, _ = connected(alice)
    assert probe("sum(reaches(f'n{number}.test', 80) for number in range(8000))") == 0
    assert probe.reaches("example.test", ECHO)
    assert len([line for line in probe.end().splitlines() if "refused" in line or "more" in line]) == 4
    denials = traffic(alice, "--denied")
    assert reporter.BURST <= len(denials) < 6000
    assert sum(record["count"] for record in denials) >= 8000


def test_only_a_session_with_a_host_needs_nft(alice):
    program = Path(shutil.which("nft")).resolve()
    hidden = program.rename(program.with_name("nft.hidden"))
    try:
        alice.run("true")
        result = alice.run("echo started", "--net", HOST, check=False)
    finally:
        hidden.rename(program)
    assert (result.returncode, result.stdout) == (125, "")
    assert "install nftables" in result.stderr
    assert alice.run("echo started", "--net", HOST).stdout == "started\n"
