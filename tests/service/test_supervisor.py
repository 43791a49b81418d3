"""The supervisor enforces its deadlines whatever the wall clock, the state file and its peers do."""

import os
import select
import signal
import socket
import time

import psutil

from agentuser.linux.loop import Loop
from agentuser.protocol.loop_channel import LoopChannel
from agentuser.protocol.news import Notice
from agentuser.protocol.session import Cut, Follow, Halt, OrderOutcome
from agentuser.protocol.wire import Channel
from agentuser.store.places import Places
from support import wait_for, world
from support.remote import HOST, Shell, add_secret

AT_ONCE = 5  # seconds; a supervisor that blocked would take 10 or more


def connect(user, session):
    """To the supervisor, as another of the owner's services does."""
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(AT_ONCE)
    sock.connect(f"{Places(user.uid).session(session['id'])}/control")
    return Channel(sock)


def order(user, session, message):
    channel = connect(user, session)
    channel.send(message)
    return channel


def assert_it_can_be_stopped(user, session):
    with order(user, session, Halt("a test")).sock as sock:
        assert Channel(sock).receive(OrderOutcome).ended == "a test"


def test_setting_the_clock_back_delays_only_stored_expiry_times(monkeypatch):
    loop, called, real, set_back = Loop(), [], time.time, 0
    monkeypatch.setattr(time, "time", lambda: real() - set_back)
    loop.call_in(0.01, lambda: called.append("timer"))
    loop.call_at(real() + 0.01, lambda: called.append("expiry"))
    set_back = 3600
    time.sleep(0.01)
    loop.step()
    assert called == ["timer"]
    set_back = 0
    loop.step()
    assert called == ["timer", "expiry"]


def test_a_peer_that_does_not_read_holds_up_nothing_and_misses_nothing():
    loop, (ours, theirs) = Loop(), Channel.pair()
    with ours.sock, theirs.sock:
        sender, receiver = LoopChannel(ours.sock, loop), LoopChannel(theirs.sock, loop)
        sent, heard = [Notice(str(number) * 100_000, "") for number in range(10)], []
        for notice in sent:
            sender.send(notice)
        assert sender.has_queued
        loop.watch(receiver.fileno(), lambda: heard.extend(receiver.arrived(Notice)))
        while len(heard) < len(sent):
            loop.step()
        assert heard == sent


def test_a_locked_state_file_delays_what_must_be_recorded_but_not_a_cut(alice, project):
    alice.au("grant", project, "r")
    alice.au("secret", "add", "api", "--host", HOST, "--command", "echo revealed-value")
    alice.au("token", "issue", "api", "--reveal")
    shell = Shell(alice)
    (session,) = alice.json("show")["sessions"]
    with world.state_of(alice) as state:
        for table in ("exposed_paths", "exposed_secrets"):  # so that the session has something to record
            state.execute(f"DELETE FROM {table}")
        state.execute("BEGIN IMMEDIATE")
        following = order(alice, session, Follow(False))
        with following.sock, order(alice, session, Cut("port", ["1"])).sock as cut:
            assert Channel(cut).receive(OrderOutcome) == OrderOutcome("", [])
            assert not select.select([following], [], [], 0)[0]
            assert shell("ls $AGENTUSER_TOKENS") == ""
            state.rollback()
            following.sock.settimeout(60)
            assert following.receive(OrderOutcome) == OrderOutcome("", [])
        assert state.execute("SELECT path FROM exposed_paths").fetchall() == [(str(project),)]
        wait_for(lambda: shell("cat $AGENTUSER_TOKENS/api") == "revealed-value")
        assert state.execute("SELECT name FROM exposed_secrets").fetchall() == [("api",)]


def test_neither_a_stuck_gateway_nor_a_silent_service_holds_the_supervisor(alice):
    add_secret(alice)
    alice.au("token", "issue", "api")
    shell = Shell(alice)
    (session,) = alice.json("show")["sessions"]
    (gateway,) = (
        one for one in psutil.Process(shell.process.pid).children(True) if one.name() == "agentuser-gw"
    )
    os.kill(gateway.pid, signal.SIGSTOP)
    with connect(alice, session).sock, order(alice, session, Follow(False)).sock as following:
        assert_it_can_be_stopped(alice, session)
        assert not select.select([following], [], [], 0)[0]  # it waits for the gateway
        os.kill(gateway.pid, signal.SIGCONT)
    assert "a test" in shell.close()


def test_a_refused_request_leaves_no_cut_behind(alice, project):
    alice.au("create", "default")
    shell, read = Shell(alice), f"cat {project}/src/main.py >/dev/null 2>&1; echo $?"
    assert "not inside any grant" in alice.au("deny", project / "src", check=False).stderr
    alice.au("grant", project, "r")
    assert shell(read) == "0"
    assert "itself the grant" in alice.au("deny", project, check=False).stderr
    wait_for(lambda: shell(read) == "0", 20)
    alice.au("deny", project / "src")
    assert shell(read) == "1"
