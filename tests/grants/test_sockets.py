"""One Unix socket at a time, reached under the agent's own uid."""

import shutil

import pytest

from support.shell import Shell, has_acl, refusal

_SERVER = """
import os, socket, struct, sys
path, kept = sys.argv[1], []
if os.path.exists(path): os.unlink(path)
server = socket.socket(socket.AF_UNIX); server.bind(path); os.chmod(path, int(sys.argv[2], 8))
if len(sys.argv) > 3: os.chown(path, int(sys.argv[3]), -1)
server.listen(); print(flush=True)
while True:
    peer = server.accept()[0]
    try:
        peer.send(b'%d' % struct.unpack('iII', peer.getsockopt(1, socket.SO_PEERCRED, 12))[1])
        peer.recv(1)
    except OSError:
        pass
    peer.close()
"""
_CLIENT = "python3 -c \"import socket, time; s = socket.socket(socket.AF_UNIX); s.connect('%s'); %s\""


def ask(path):
    return _CLIENT % (path, "print(s.recv(20).decode())")


def serve(user, path, mode="777", *owner):
    user.spawn("python3", "-c", _SERVER, path, mode, *owner).stdout.readline()


@pytest.fixture
def place(alice, root):
    root.sh(f"install -d -m 777 /run/{alice.name}")
    yield f"/run/{alice.name}"
    shutil.rmtree(f"/run/{alice.name}")


def test_another_users_server_sees_the_agent_and_only_that_socket_is_there(alice, bob, place):
    path = f"{place}/db"
    serve(bob, path)
    serve(bob, f"{place}/other")
    assert alice.run(ask(path), check=False).returncode
    assert "rw" in refusal(alice.au("grant", path, "r", check=False))
    alice.au("grant", path, "rw")
    uid = alice.json("show")["uid"]
    assert alice.run(f"{ask('/var' + path)}; ls {place}").stdout == f"{uid}\ndb\n"
    assert alice.json("exposure")["outlets"] == [
        {"kind": "socket", "name": path, "sent": None, "granted": True}
    ]
    assert "--accept-exposure" in alice.au("grant", ".", "r", "--sensitive", check=False).stderr
    bob.end_processes()
    serve(bob, path)  # a restart
    assert alice.run(ask(path)).stdout == f"{uid}\n"
    assert alice.run(ask(path), "--rm", "--grant", f"{path}:rw").stdout.strip() != str(uid)


def test_a_revoke_ends_only_a_session_that_is_connected(alice, bob, place):
    path = f"{place}/db"
    serve(bob, path)
    alice.au("grant", path, "rw")
    idle, busy = Shell(alice), Shell(alice)
    busy.do(_CLIENT % (path, "s.recv(20); print(flush=True); time.sleep(600)") + " > ~/up &")
    busy.do("until test -s ~/up; do sleep 0.05; done")
    assert len(alice.json("revoke", path)["ended"]) == 1
    assert "still using" in busy.end()[1] and not idle.can(ask(path))


def test_the_owners_own_needs_include_private(alice, project):
    path = project / "own"
    serve(alice, path, "600")
    alice.au("grant", "proj", "rw")
    assert "--include-private" in refusal(alice.au("grant", path, "rw", check=False))
    assert alice.run(ask(path), check=False).returncode
    assert "act for it" in alice.au("grant", path, "rw", "--include-private").stderr
    assert alice.run(ask(path)).stdout
    alice.au("revoke", path)
    assert alice.run(ask(path), check=False).returncode and not has_acl(path)


def test_roots_needs_host_policy_whoever_owns_the_file(alice, bob, root, place, host_policy):
    paths = f"{place}/roots", f"{place}/activated"
    serve(root, paths[0])
    serve(root, paths[1], "777", str(bob.uid))
    serve(bob, f"{place}/group", "660")
    for path in paths:
        assert "socket_paths" in refusal(alice.au("grant", path, "rw", "--include-private", check=False))
    assert "keeps other users out" in refusal(alice.au("grant", f"{place}/group", "rw", check=False))
    host_policy(f"socket_paths = {list(paths)}")
    for path in paths:
        alice.au("grant", path, "rw")
        assert alice.run(ask(path)).stdout
