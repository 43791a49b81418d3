"""What a session can reach, what it cannot, and how that changes while it runs."""

import hashlib
import os
import socket
import threading

import pytest

from support import toys, wait_for
from support.internet import PRIVATE, THIS_HOST, WEB, Internet
from support.probe import Probe, traffic
from support.toys import BANNER, DIGEST, ECHO, HANG_UP, UDP

HOST = f"example.test:{ECHO}"


@pytest.fixture(scope="module")
def net():
    with Internet() as net:
        net.toys()
        yield net


@pytest.fixture
def host_server():
    """host_server(address) starts an echo server on the host, and returns its port."""
    listeners = []

    def start(address, port=0):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listeners.append(socket.create_server((address, port), family=family))
        threading.Thread(target=toys.accept, args=(toys.echo, listeners[-1]), daemon=True).start()
        return listeners[-1].getsockname()[1]

    yield start
    for listener in listeners:
        listener.shutdown(socket.SHUT_RDWR)
        listener.close()


def results(user):
    return {(record["host"], record["result"]) for record in traffic(user)}


def test_a_new_agent_has_no_network_until_a_grant_reaches_its_session(net, alice):
    probe = Probe(alice)
    assert probe(f"dial('example.test', {ECHO})") == "gaierror"
    assert probe(f"socket.socket().connect_ex(({WEB!r}, {ECHO}))") == 101  # ENETUNREACH
    alice.au("net", "allow", HOST)
    assert probe.reaches("example.test", ECHO)
    assert not probe.reaches("example.test", DIGEST)
    assert not probe.reaches(WEB, ECHO)


def test_no_look_up_leaves_the_session(net, alice):
    probe = Probe(alice, "--net", f"*.example.test:{ECHO}")
    assert probe("socket.gethostbyname('secret.other.test')") == "gaierror"
    assert probe("socket.gethostbyname('only-asked.example.test')").startswith("29.254.")
    assert not probe.reaches("wrong-port.example.test", DIGEST)
    assert probe.reaches("used.example.test", ECHO)
    asked = net.looked_up()
    assert "used.example.test" in asked
    assert not asked & {"secret.other.test", "only-asked.example.test", "wrong-port.example.test"}


def test_the_sessions_own_names_lead_to_its_own_loopback(alice):
    probe = Probe(alice)
    probe("serve_echo(('0.0.0.0', 4000))")
    assert all(probe.reaches(name, 4000) for name in ("localhost", "app.localhost", socket.gethostname()))
    assert probe("len(socket.getaddrinfo('localhost', 1, socket.AF_INET, flags=socket.AI_ADDRCONFIG))")
    assert "refused" not in probe.end()


def test_an_address_or_a_block_is_granted_with_its_port(net, alice):
    probe = Probe(alice, "--net", f"10.77.0.0/24:{ECHO}", "--net", f"{WEB}:{ECHO}")
    assert probe.reaches(PRIVATE, ECHO)
    assert probe.reaches(WEB, ECHO)
    assert probe(f"read_all(dial({PRIVATE!r}, {BANNER}))") == "ConnectionResetError"


@pytest.mark.parametrize("name", ["intranet.test", "neighbour.test", "thishost.test", "loop.test"])
@pytest.mark.matrix
def test_a_name_leads_to_the_local_network_only_with_local(net, alice, host_server, name):
    host_server("0.0.0.0", ECHO)
    alice.au("net", "allow", f"{name}:{ECHO}")
    probe = Probe(alice)
    assert not probe.reaches(name, ECHO)
    alice.au("net", "allow", f"{name}:{ECHO}", "--local")
    assert probe(f"s = dial({name!r}, {ECHO}); echoes(s)") is True
    alice.au("net", "allow", f"{name}:{ECHO}")
    assert probe("s.recv(1)") == "ConnectionResetError"
    assert not probe.reaches(name, ECHO)
    fix = f"agentuser net allow {name}:{ECHO} --local"
    assert fix in probe.end()
    assert alice.json("why", f"{name}:{ECHO}")["hint"] == fix


@pytest.mark.parametrize("wide", ["*", f"0.0.0.0/0:{ECHO}"])
@pytest.mark.matrix
def test_the_whole_internet_leaves_the_local_network_closed(net, alice, host_server, wide):
    host_server("0.0.0.0", ECHO)
    probe = Probe(alice, "--net", wide)
    assert probe.reaches(WEB, ECHO)
    assert probe.reaches("other.test", ECHO) == (wide == "*")
    local = (PRIVATE, THIS_HOST, "localhost", "127.0.0.2")
    assert not any(probe.reaches(host, ECHO) for host in (*local, "intranet.test", "loop.test"))
    for host in local:
        alice.au("net", "allow", f"{host}:{ECHO}")
        assert probe.reaches(host, ECHO)


def test_localhost_opens_one_port_of_the_hosts_loopback(alice, host_server):
    granted, only_ipv6, other = host_server("127.0.0.1"), host_server("::1"), host_server("127.0.0.1")
    probe = Probe(alice, "--net", f"localhost:{only_ipv6}")
    assert not probe.reaches("127.0.0.1", granted)
    alice.au("net", "allow", f"localhost:{granted}")
    assert all(probe.reaches(host, port) for host in ("127.0.0.1", "::1") for port in (granted, only_ipv6))
    assert not probe.reaches("localhost", other)
    alice.au("net", "revoke", f"localhost:{granted}")
    assert not probe.reaches("127.0.0.1", granted)
    probe(f"serve_echo(('127.0.0.1', {granted}))")
    assert probe.reaches("127.0.0.1", granted)


def test_the_hosts_abstract_sockets_are_out_of_reach(alice):
    name = f"\0test-{os.getpid()}"
    connect = f"socket.socket(socket.AF_UNIX).connect({name!r})"
    with socket.create_server(name, family=socket.AF_UNIX):
        alice.call("python3", "-c", f"import socket; {connect}")
        assert Probe(alice, "--net", "*")(connect) == "ConnectionRefusedError"


def test_another_agents_server_is_out_of_reach(alice):
    alice.au("create", "server")
    server, client = Probe(alice, "-a", "server"), Probe(alice, "--net", "*")
    server("serve_echo(('0.0.0.0', 4000))")
    for address in ("127.0.0.1", "198.18.0.1"):
        assert server.reaches(address, 4000)
        assert not client.reaches(address, 4000)


def test_udp_and_raw_sockets_are_out_of_reach(net, alice):
    probe = Probe(alice, "--net", "*")
    for host in (WEB, "example.test"):
        udp = f"s = socket.socket(type=socket.SOCK_DGRAM); s.settimeout(60); s.connect(({host!r}, {UDP}))"
        assert probe(f"{udp}; s.send(b'inside'); s.recv(9)") == "ConnectionRefusedError"
    assert probe("socket.socket(socket.AF_INET, socket.SOCK_RAW, 1).fileno()") == "PermissionError"
    with socket.socket(type=socket.SOCK_DGRAM) as outside:
        outside.sendto(b"outside", (WEB, UDP))
    assert wait_for(lambda: (net.folder / "udp.log").exists() and net.read("udp.log")) == "outside\n"


def test_each_side_can_half_close(net, alice):
    probe = Probe(alice, "--net", "*")
    send = "data = os.urandom(20 << 20); s.sendall(data); s.shutdown(socket.SHUT_WR)"
    answer = probe(f"s = dial('example.test', {DIGEST}); {send}; read_all(s).decode()")
    assert answer == probe("hashlib.sha256(data).hexdigest()")
    assert probe(f"s = dial('example.test', {BANNER}); read_all(s)") == b"220 ready\n"
    digest = probe(f"{send}; hashlib.sha256(data).hexdigest()")
    wait_for(lambda: digest in net.read("digests.log"))


def test_urgent_data_does_not_stall_a_stream(net, alice):
    send = "s.send(b'a'); s.send(b'!', socket.MSG_OOB); s.send(b'b'); s.shutdown(socket.SHUT_WR)"
    assert Probe(alice, "--net", HOST)(f"s = dial('example.test', {ECHO}); {send}; read_all(s)") == b"ab"


def test_a_servers_reset_comes_after_its_last_words(net, alice):
    probe = Probe(alice, "--net", "*")
    assert probe(f"s = dial('example.test', {HANG_UP}); s.send(bytes(5000)); s.recv(99)") == b"too large\n"
    assert probe("s.recv(99)") == "ConnectionResetError"


def test_what_is_sent_just_before_the_session_ends_arrives(net, alice):
    alice.run(f"bash -c 'echo last words > /dev/tcp/{WEB}/{DIGEST}'", "--net", f"{WEB}:{DIGEST}")
    digest = hashlib.sha256(b"last words\n").hexdigest()
    wait_for(lambda: (net.folder / "digests.log").exists() and digest in net.read("digests.log"))
    assert [record["sent"] for record in traffic(alice)] == [11]


@pytest.mark.full
def test_an_idle_stream_outlasts_every_time_limit(net, alice):
    probe = Probe(alice, "--net", HOST)
    assert probe(f"s = dial('example.test', {ECHO}); import time; time.sleep(70); echoes(s)") is True
    assert ("example.test", "open") in results(alice)


def test_a_revoke_closes_only_the_connections_that_lose_their_grant(net, alice):
    for host in (HOST, f"other.test:{ECHO}", f"x.example.test:{ECHO}", f"*.example.test:{ECHO}"):
        alice.au("net", "allow", host)
    probe = Probe(alice)
    probe(f"a, b, c = [dial(h, {ECHO}) for h in ('example.test', 'other.test', 'x.example.test')]; 0")
    assert probe("all(map(echoes, (a, b, c)))") is True
    address = probe("a.getpeername()[0]")
    alice.au("net", "revoke", HOST)
    assert alice.json("net", "revoke", f"x.example.test:{ECHO}")["remaining"] == [f"*.example.test:{ECHO}"]
    assert probe("a.setblocking(False); a.recv(1)") == "ConnectionResetError"
    assert probe("echoes(b) and echoes(c)") is True
    assert not probe.reaches(address, ECHO)
    probe.end()
    assert ("example.test", "closed: no longer granted") in results(alice)


def test_an_expiry_closes_connections_with_no_command_run(net, alice):
    alice.au("net", "allow", HOST)
    probe = Probe(alice)
    assert probe(f"s = dial('example.test', {ECHO}); echoes(s)") is True
    alice.au("net", "allow", HOST, "--ttl", "1s")
    assert probe("s.recv(1)") == "ConnectionResetError"
    assert probe(f"dial('example.test', {ECHO})") == "gaierror"
    assert alice.json("show")["net"] == []


def test_a_host_for_one_run_is_for_that_session_alone(net, alice):
    granted, other = Probe(alice, "--net", HOST), Probe(alice)
    assert granted.reaches("example.test", ECHO)
    assert not other.reaches("example.test", ECHO)
    granted.end()
    other.end()
    assert alice.json("show")["net"] == []


def test_no_wider_grant_reaches_a_forbidden_host(net, alice, host_policy):
    host_policy(f'forbidden_hosts = ["bad.example.test", "{PRIVATE}"]')
    assert "host policy forbids" in alice.au("net", "allow", "bad.example.test", check=False).stderr
    for words in (["*"], [f"intranet.test:{ECHO}", "--local"], [f"10.77.0.0/24:{ECHO}"]):
        alice.au("net", "allow", *words)
    probe = Probe(alice)
    assert probe.reaches("good.example.test", ECHO)
    forbidden = ("bad.example.test", "intranet.test", PRIVATE)
    assert not any(probe.reaches(host, ECHO) for host in forbidden)
    assert "net allow" not in probe.end()
    assert {(host, "forbidden by host policy") for host in forbidden} <= results(alice)


def test_host_policy_withdraws_the_whole_internet_from_older_grants(net, alice, host_policy):
    alice.au("net", "allow", "*")
    assert Probe(alice).reaches("example.test", ECHO)
    host_policy("allow_any_host = false")
    assert not Probe(alice).reaches("example.test", ECHO)
    assert alice.run("true", "--net", "*", check=False).returncode == 125


def test_the_end_of_a_session_names_what_was_refused_and_the_fix_works(net, alice):
    alice.au("create", "ci")
    alice.au("net", "allow", "example.test", "-a", "ci")
    probe = Probe(alice, "-a", "ci")
    assert not probe.reaches("example.test", ECHO)
    assert not any(probe.reaches(f"n{number}.test", 80) for number in range(10))
    lines = [line for line in probe.end().splitlines() if "refused" in line or "more" in line]
    assert lines[0] == f"agentuser: refused {HOST}; to allow it: agentuser net allow -a ci {HOST}"
    assert lines[3:] == ["agentuser: and 8 more hosts; see: agentuser log --denied -a ci"]
    alice.sh(lines[0].partition("to allow it: ")[2])
    assert Probe(alice, "-a", "ci").reaches("example.test", ECHO)


def test_an_agent_cannot_put_words_in_the_owners_terminal(alice):
    probe = Probe(alice)
    for name in (b"\x01*\x03com", b"\x07--local", b"\x09\x1b[2J$(id)"):
        query = b"\0\1\1\0\0\1" + bytes(6) + name + b"\0\0\1\0\1"
        assert (
            probe(f"s = socket.socket(type=2); s.sendto({query!r}, ('127.0.0.53', 53)); s.recv(99)[3] & 15")
            == 3
        )
    said = probe.end()
    assert said.count("agentuser: refused") == 3
    assert "net allow" not in said
    assert "\x1b" not in said + alice.au("log").stdout


def test_a_throwaway_agents_denials_stay_in_the_log(net, alice, bob, project):
    script = f"bash -c ': < /dev/tcp/example.test/{ECHO}'; getent hosts other.test; true"
    said = alice.run(script, "--rm", "--net", HOST, cwd=project).stderr
    assert "refused other.test; to allow it: run with --net other.test" in said
    assert {record["host"] for record in traffic(alice)} == {"example.test", "other.test"}
    assert {record["host"] for record in traffic(alice, "--denied")} == {"other.test"}
    assert traffic(bob) == []


def test_log_follow_shows_a_denial_while_the_session_runs(alice):
    probe = Probe(alice)
    follower = alice.start("log", "--denied", "--follow")
    for name in ("first.test", "second.test"):
        assert not probe.reaches(name, 80)
        assert any(name in line for line in follower.stdout)
