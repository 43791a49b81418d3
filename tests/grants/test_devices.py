"""Devices and `--gpu`. The nodes are made in the private host, with the numbers of /dev/zero."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

import pytest

from support import wait_for
from support.shell import Shell, has_acl, refusal

ZERO = os.makedev(1, 5)
NODE = "/dev/probe0"


def reads(path):
    return f"test $(head -c 3 {path} | wc -c) = 3"


def writes(path):
    return f"echo >{path}"


@pytest.fixture
def make_node(alice):
    """make_node(path, mode, gid) makes or replaces one of root's nodes, in the private host's own /dev."""
    assert Path("/run/private-host").is_dir()
    made = []

    def make(path, mode=0o666, gid=0, kind=stat.S_IFCHR, numbers=ZERO):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        Path(path).unlink(missing_ok=True)
        os.mknod(path, kind, numbers)
        os.chown(path, 0, gid)
        os.chmod(path, mode)
        made.append(path)

    yield make
    for path in made:
        with suppress(FileNotFoundError):
            os.unlink(path)


@pytest.fixture
def probe(alice, make_node, host_policy):
    """A listed device that only alice's group can open."""
    host_policy('device_paths = ["/dev/probe*"]')
    make_node(NODE, 0o660, alice.gid)


def test_a_device_gives_its_rights_and_the_hosts_node_is_left_alone(alice, probe):
    before = os.stat(NODE)
    shell = Shell(alice)
    assert not shell.can(f"test -e {NODE}")
    assert alice.json("why", NODE)["fixes"]["read"] == f"agentuser grant {NODE} r"
    assert alice.json("grant", NODE, "r", "--dry-run")["changed"] and not alice.json("show")["grants"]
    assert "a device" in alice.au("grant", NODE, "r").stdout
    assert shell.can(reads(NODE)) and not shell.can(writes(NODE)) and not shell.can(f"chmod 666 {NODE}")
    why = alice.json("why", NODE)
    assert (why["read"], why["write"], why["fixes"]["write"]) == (True, False, f"agentuser grant {NODE} rw")
    assert [alice.json("grant", NODE, "rw")["changed"] for _ in range(2)] == [True, False]
    assert shell.can(reads(NODE)) and shell.can(writes(NODE))
    assert [(g["path"], g["rights"], g["stale"]) for g in alice.json("show")["grants"]] == [
        (NODE, "rw", False)
    ]
    assert not alice.json("sync")["changed"]
    assert not alice.json("revoke", NODE)["ended"] and not shell.can(f"test -e {NODE}")
    assert shell.end()[0] == 0 and not alice.json("show")["pending"]
    assert os.stat(NODE).st_ctime_ns == before.st_ctime_ns and not has_acl(NODE)


def test_only_a_listed_character_device_that_the_owner_can_open_is_granted(alice, probe, make_node):
    make_node("/dev/probe-read", 0o644)
    make_node("/dev/probe-disk", kind=stat.S_IFBLK, numbers=os.makedev(240, 0))
    make_node("/dev/unlisted")
    for words, says in (
        (("/dev/unlisted", "r"), "device_paths"),
        (("/dev/probe-read", "rw"), "cannot read and write it yourself"),
        (("/dev/probe-disk", "r"), "not a character device"),
        (("/dev/null", "rw"), "has its own"),
        (("/dev", "r"), "nothing under"),
        ((NODE, "rwx"), "r or rw"),
    ):
        assert says in refusal(alice.au("grant", *words, check=False))
    assert "takes no" in refusal(alice.au("grant", NODE, "r", "--traverse", check=False), 2)
    assert "--bare" in refusal(alice.run("true", "--bare", "--grant", f"{NODE}:r", check=False), 2)
    alice.run(reads("/dev/probe-read"), "--rm", "--grant", "/dev/probe-read:r")


def test_losing_a_device_ends_the_sessions_that_hold_it_open(alice, probe):
    alice.au("grant", NODE, "r")
    idle, reader, writer = Shell(alice), Shell(alice), Shell(alice)
    reader.do(f"exec 7<{NODE}")
    alice.au("grant", NODE, "rw")  # the reader gets a new node, and keeps its descriptor of the old one
    assert reader.can(writes(NODE))
    assert len(alice.json("revoke", NODE)["ended"]) == 1 and "still using" in reader.end()[1]
    alice.au("grant", NODE, "rw")
    writer.do(f"exec 7>{NODE}")
    alice.au("grant", NODE, "r")
    assert "still using" in writer.end()[1] and idle.can(reads(NODE)) and not idle.can(writes(NODE))
    idle.do(f"exec 7<{NODE}")
    alice.au("grant", NODE, "r", "--ttl", "2s")
    wait_for(lambda: idle.process.poll() is not None)
    assert "still using" in idle.end()[1]


def test_a_grant_outlasts_a_new_node_but_not_the_owners_access_or_the_listing(
    alice, probe, make_node, host_policy
):
    alice.write("agents.toml", f'[agents.default]\npaths = {{ "{NODE}" = "rw" }}\n')
    assert [alice.json("apply", "agents.toml")["changed"] for _ in range(2)] == [True, False]
    make_node(NODE, 0o660, alice.gid)  # as after a boot
    alice.run(writes(NODE))
    make_node(NODE, 0o600)
    assert "cannot read and write it yourself" in alice.run(f"! test -e {NODE}").stderr
    make_node(NODE)
    host_policy("")
    assert "does not list it" in alice.run(f"! test -e {NODE}").stderr
    os.unlink(NODE)
    assert alice.json("show")["grants"][0]["stale"]
    assert alice.json("revoke", NODE)["changed"] and not alice.json("show")["pending"]


def test_a_device_can_be_asked_for(alice, probe):
    shell = Shell(alice)
    shell.do(f"agentuser ask {NODE} rw & asking=$!")
    (request,) = wait_for(lambda: alice.json("approve", "--list")["requests"])
    assert request["obstacle"] is None and "the device" in request["exposes"]
    alice.au("approve", request["id"])
    assert shell.do("wait $asking")[0] == 0 and shell.can(writes(NODE))


@pytest.fixture
def card_in_sys(root, make_node):
    """The private host's /sys shows a card that has /dev/zero's numbers, a driver, and another device."""
    hidden = "/sys/dev/char", "/sys/module", "/sys/devices/virtual"
    for folder in hidden:
        root.call("mount", "-t", "tmpfs", "-o", "mode=755", "fake", folder)
    root.sh(
        "cd /sys; mkdir -p module/nvidia module/other devices/virtual/card/drm devices/virtual/other; "
        "echo live >module/nvidia/initstate; echo 0x1002 >devices/virtual/card/vendor; "
        "chmod 666 devices/virtual/card/vendor; ln -s .. devices/virtual/card/drm/device; "
        "ln -s ../../devices/virtual/card/drm dev/char/1:5"
    )
    yield
    root.call("umount", "-l", *hidden)


def test_gpu_gives_the_compute_nodes_and_their_part_of_sys_for_one_run(alice, make_node, card_in_sys):
    for path in (
        *Path("/dev").glob("nvidia*"),
        Path("/dev/kfd"),
        Path("/dev/dri"),
    ):  # copies of the machine's
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    make_node("/dev/nvidiactl")
    assert "has no GPU" in refusal(alice.run("true", "--gpu", check=False), 125)
    make_node("/dev/dri/renderD128", 0o600)
    assert "yourself" in refusal(alice.run("true", "--gpu", check=False), 125)
    nodes = "/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/kfd", "/dev/dri/renderD128"
    for path in (*nodes, "/dev/dri/card0"):
        make_node(path)
    make_node("/dev/nvidia1", 0o600)
    alice.write(".config/agentuser/profiles/ml.toml", "gpu = true\n")
    shell, vendor = Shell(alice, "--profile", "ml"), "/sys/dev/char/1:5/device/vendor"
    assert all(shell.can(f"{reads(path)} && {writes(path)}") for path in nodes)
    assert shell.do(f"cat {vendor} /sys/module/nvidia/initstate") == (0, "0x1002\nlive\n")
    assert not shell.can(writes(vendor))
    for path in ("/dev/dri/card0", "/dev/nvidia1", "/sys/module/other", "/sys/devices/virtual/other"):
        assert not shell.can(f"test -e {path}")
    alice.au("revoke", "/dev/dri/renderD128")
    assert not shell.can(f"test -e {vendor}") and shell.can(reads("/dev/nvidia0"))
    assert "cannot grant /dev/nvidia1" in shell.end()[1] and not alice.json("show")["grants"]
    alice.run("! test -e /dev/nvidia0 && ! test -e /sys/module")
    script = f"{reads(nodes[0])} && ! {writes(nodes[0])} && {writes(nodes[1])}"
    alice.run(script, "--rm", "--gpu", "--grant", f"{nodes[0]}:r")
