"""A service that has been taken over can have root change and open only its own agents' files."""

import os

from agentuser.model import acl
from agentuser.protocol import operations as op
from support.hostile import mine_fixture, monitor_fixture, parties_fixture, refused_fixture, theirs_fixture  # noqa: F401

OPEN_ACL = acl.encode(acl.from_mode(0o777)).hex()


def changes(*wanted):
    return op.ChangeInodes(list(wanted), list(range(len(wanted))))


def test_only_an_agents_inode_is_changed_or_opened(monitor, refused, mine, theirs):
    own = monitor.fd(mine.folder / "agents")
    (mine.folder / "link").symlink_to("/etc/shadow")
    os.lchown(mine.folder / "link", mine.agent, mine.agent)
    wrong = (
        "/etc/shadow",
        "/etc",
        theirs.folder / "agents",
        theirs.folder / "owners",
        mine.folder / "owners",
    )
    for fd in map(monitor.fd, (*wrong, f"/proc/{mine.process.pid}/environ", mine.folder / "link")):
        for change in (
            op.InodeChange(0o777),
            op.InodeChange(access=OPEN_ACL),
            op.InodeChange(0o777, mine.user.gid),
        ):
            refused(changes(change), fd)
            refused(changes(op.InodeChange(0o700), change), own, fd)  # the good one is not made either
            refused(op.ChangeInodes([change], [0, 0]), own, fd)
        refused(op.OpenFile(), fd)
    for fd in map(monitor.fd, wrong):
        refused(changes(op.InodeChange(group=mine.user.gid)), fd)
    assert os.read(monitor.keep(monitor.open(op.OpenFile(), own)[0]), 99) == b"agents\n"
    assert monitor.ask(changes(op.InodeChange(0o640)), own).values == [0]
    assert os.fstat(own).st_mode & 0o7777 == 0o640


def test_a_change_gives_no_special_bit_and_no_strangers_group(monitor, refused, mine, theirs):
    path = mine.folder / "taken"
    path.touch()
    os.chown(path, mine.agent, mine.agent)
    fd = monitor.fd(path)
    for mode in (0o4755, 0o2755, 0o1755, 0o100644, -1):
        refused(changes(op.InodeChange(mode)), fd)
    for gid in (0, theirs.user.gid, theirs.agent, -1):
        refused(changes(op.InodeChange(0o755, gid)), fd)
    refused(changes(op.InodeChange(0o700, access="not hex")), fd)
    refused(changes(*[op.InodeChange(0o700)] * 2), fd)
    for chosen in ([], [0, 0], [1], [-1], [1 << 60]):
        refused(op.ChangeInodes([op.InodeChange(0o700)], chosen), fd)
    monitor.ask(changes(op.InodeChange(0o755, mine.user.gid)), fd)
    assert (path.stat().st_uid, path.stat().st_gid) == (mine.user.uid, mine.user.gid)


def test_a_change_that_fails_halfway_leaves_no_folder_setgid_to_a_strangers_group(monitor, mine):
    folder = mine.folder / "foreign"
    folder.mkdir()
    os.chown(folder, mine.agent, 1)
    fd = monitor.fd(folder)
    assert monitor.ask(changes(op.InodeChange(0o2777, mine.user.gid, "00")), fd).values != [0]
    assert not (folder.stat().st_gid == 1 and folder.stat().st_mode & 0o2000)
    assert monitor.ask(changes(op.InodeChange(0o2777, mine.user.gid)), fd).values == [0]
    assert folder.stat().st_gid == mine.user.gid and folder.stat().st_mode & 0o2000


def test_on_the_owners_setgid_folder_only_entries_change(monitor, refused, mine):
    folder = mine.folder / "setgid"
    folder.mkdir()
    os.chown(folder, mine.user.uid, 1)
    folder.chmod(0o2555)
    fd = monitor.fd(folder)
    for change in (
        op.InodeChange(0o2755),
        op.InodeChange(group=mine.user.gid),
        op.InodeChange(access=OPEN_ACL),
    ):
        refused(changes(change), fd)
    entries = acl.encode(acl.add(acl.from_mode(0o555), {mine.agent: 5}))
    assert monitor.ask(changes(op.InodeChange(access=entries.hex())), fd).values == [0]
    assert os.getxattr(folder, acl.ACCESS) == entries and folder.stat().st_mode & 0o2000


def test_only_a_plain_file_of_the_owners_is_given(monitor, refused, mine, theirs):
    mine.user.sh("touch linked; ln linked other")
    plain = mine.user.write("plain", "")
    for path in ("/etc/passwd", theirs.folder / "owners", mine.folder, mine.user.home / "linked"):
        refused(op.GiveFile(mine.agent), monitor.fd(path))
        refused(op.GiveFile(mine.agent), monitor.fd(plain), monitor.fd(path))
    assert plain.stat().st_uid == mine.user.uid
    monitor.ask(op.GiveFile(mine.agent), monitor.fd(plain))
    assert plain.stat().st_uid == mine.agent


def test_only_an_agents_memory_map_is_opened(monitor, refused, mine, theirs):
    for path in ("/proc/1", f"/proc/{theirs.process.pid}", "/proc", mine.folder / "agents"):
        refused(op.OpenMemoryMap(), monitor.fd(path))
    (fd,) = monitor.open(op.OpenMemoryMap(), monitor.fd(f"/proc/{mine.process.pid}"))
    assert b"Pss:" in os.read(monitor.keep(fd), 4096)
