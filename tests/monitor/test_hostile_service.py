"""A service that has been taken over can do only what its owner could have asked for."""

import contextlib
import errno
import json
import os
import re
import select
import shutil
import stat
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from agentuser import layout
from agentuser.api import Client
from agentuser.errors import Error
from agentuser.linux import credentials, fanotify, process
from agentuser.model import acl
from agentuser.monitor import audit, ledger, seccomp
from agentuser.protocol import operations as op
from agentuser.protocol import wire
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.wire import Channel
from agentuser.store.places import Places
from support import snapshot, wait_for
from support.hostile import Hostile

OPEN_ACL = acl.encode(acl.from_mode(0o777)).hex()
OPERATIONS = op.Operation.__subclasses__()


def party(host, name):
    """An owner with an agent, which has a process, a file in its home and one in the owner's folder."""
    user = host.add_user(name)
    shown = Client(owner=user.name).create("worker")
    uid, folder = shown["uid"], user.home / "tree"
    user.sh("mkdir tree; echo owners >tree/owners")
    for path in (folder / "agents", Path(shown["home"], "kept")):
        path.write_text("agents\n")
        os.chown(path, uid, uid)
    sleeper = subprocess.Popen(["sleep", "600"], user=uid, group=uid, extra_groups=[])
    service = ledger.read().owners[str(user.uid)].service
    return SimpleNamespace(user=user, agent=uid, folder=folder, process=sleeper, service=service)


@pytest.fixture(scope="module")
def parties(installed):
    made = party(installed, "alice"), party(installed, "bob")
    yield made
    for one in made:
        Client(owner=one.user.name).destroy("worker")
        one.process.wait()


@pytest.fixture
def mine(parties):
    return parties[0]


@pytest.fixture
def theirs(parties):
    return parties[1]


@pytest.fixture
def monitor(mine):
    with contextlib.closing(Hostile(mine.user)) as hostile:
        yield hostile


@pytest.fixture
def refused(monitor, parties):
    """refused(operation, *fds): the monitor says no, nothing changes, and it goes on answering."""

    def world():
        files = [*(f"/etc/{name}" for name in ("passwd", "group", "shadow")), layout.LEDGER]
        files += ["/proc/self/mountinfo", *(audit.path_of(one.user.uid) for one in parties)]
        trees = [layout.AGENTS_DIR, layout.OWNERS_RUN_DIR, *(one.user.home for one in parties)]
        alive = [one.process.poll() for one in parties]
        return [Path(path).read_bytes() for path in files], [*map(snapshot, trees)], alive

    def check(operation, *fds, says="the monitor refuses"):
        before = world()
        with pytest.raises(Error, match=says):
            if isinstance(operation, bytes):
                monitor.channel.sock.sendall(len(operation).to_bytes(4) + operation)
                monitor.channel.receive(wire.Message)
            else:
                monitor.ask(operation, *fds)
        assert world() == before and not monitor.channel.fds
        assert monitor.ask(op.CountUids()).room

    return check


def strangers(mine, theirs):
    """Root, a system account, the owners, their services, a gateway, another's agent, and nobody yet."""
    known = (mine.user.uid, theirs.user.uid, mine.service, theirs.service, mine.agent + 1, theirs.agent)
    return 0, 1, -1, *known, theirs.agent + 1000, mine.agent + (1 << 32)


def session_files(monitor, owner):
    """A lock and a folder, as the service makes them."""
    folder = Path(Places(owner.user.uid).run, "hostile")
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "files").mkdir(parents=True)
    (folder / "lock").touch()
    for name in ("lock", "files"):
        os.chown(folder / name, owner.service, 0)
    return [monitor.fd(folder / name, os.O_RDONLY) for name in ("lock", "files")]


def start(monitor, mine, **flags):
    monitor.ask(op.PrepareSession())
    asked = op.StartSession(mine.agent, **{"bare": False, "nested": False, "read_all": False, **flags})
    for fd in monitor.open(asked, *session_files(monitor, mine)):
        monitor.keep(fd)
    return [monitor.keep(fd) for fd in monitor.ask_for_fds(op.AwaitSession())[1]]


def test_no_operation_takes_a_uid_that_is_not_one_of_the_owners_agents(monitor, refused, mine, theirs):
    monitor.ask(op.PrepareSession())
    with_uid = {
        op.AddAccount: (["name"], []),
        op.RemoveAccount: ([], []),
        op.EmptyHome: ([], []),
        op.EndProcesses: ([], []),
        op.ViewProcesses: ([], []),
        op.GiveFile: ([], [monitor.fd(mine.folder / "owners")]),
        op.StartSession: ([False] * 3, session_files(monitor, mine)),
    }
    assert set(with_uid) == {kind for kind in OPERATIONS if "agent" in kind.FIELDS}
    for kind, (rest, fds) in with_uid.items():
        for uid in strangers(mine, theirs):
            refused(kind(uid, *rest), *fds)


def test_the_same_operations_work_on_the_owners_own_agent(monitor, refused, mine):
    uid = monitor.ask(op.ReserveUid()).value
    for name in ("../x", "a:b", "x\n", "", "x" * 65):
        refused(op.AddAccount(uid, name))
    home = Path(layout.home_of(monitor.ask(op.AddAccount(uid, "second")).value))
    refused(op.AddAccount(uid, "again"))
    (home / "file").touch()
    process = subprocess.Popen(["sleep", "600"], user=uid)
    view = monitor.keep(monitor.open(op.ViewProcesses(uid))[0])
    assert sorted(os.listdir(f"/proc/self/fd/{view}")) == [str(process.pid), "stat"]
    assert monitor.ask(op.EndProcesses(uid)).value == 1 and process.wait() == -9
    assert monitor.ask(op.EmptyHome(uid)).value == 1 and not os.listdir(home)
    given = mine.user.write("given", "")
    monitor.ask(op.GiveFile(uid), monitor.fd(given))
    assert given.stat().st_uid == uid
    monitor.ask(op.RemoveAccount(uid))
    assert not home.parent.exists()
    refused(op.AddAccount(uid, "reused"))


def test_host_policy_on_what_root_does_binds_the_service(host_policy, parties, mine):
    host_policy("max_agents = 1\nallow_bare = false\nallow_nested = false")
    with contextlib.closing(Hostile(mine.user)) as monitor:
        with pytest.raises(Error, match="at most 1 agents"):
            monitor.ask(op.AddAccount(monitor.ask(op.ReserveUid()).value, "second"))
        monitor.ask(op.PrepareSession())
        files = session_files(monitor, mine)
        for index, says in enumerate(("--bare", "--nested", "only root's own agents")):
            with pytest.raises(Error, match=says):
                monitor.ask(op.StartSession(mine.agent, *(index == flag for flag in range(3))), *files)
        for fd in monitor.open(op.StartSession(mine.agent, False, False, False), *files):
            monitor.keep(fd)
        assert monitor.ask(op.AwaitSession()).value == 1


def changes(*wanted):
    return op.ChangeInodes([(one, 1) for one in wanted])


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
            refused(op.ChangeInodes([(change, 2)]), own, fd)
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
    for counts in ([2], [0], [1 << 60], [1 << 60, 1 - (1 << 60)]):
        refused(op.ChangeInodes([(op.InodeChange(0o700), count) for count in counts]), fd)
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
    for path in ("/etc/passwd", theirs.folder / "owners", mine.folder, mine.user.home / "linked"):
        refused(op.GiveFile(mine.agent), monitor.fd(path))


def test_only_an_agents_memory_map_is_opened(monitor, refused, mine, theirs):
    for path in ("/proc/1", f"/proc/{theirs.process.pid}", "/proc", mine.folder / "agents"):
        refused(op.OpenMemoryMap(), monitor.fd(path))
    (fd,) = monitor.open(op.OpenMemoryMap(), monitor.fd(f"/proc/{mine.process.pid}"))
    assert b"Pss:" in os.read(monitor.keep(fd), 4096)


def test_a_session_takes_only_the_services_own_files_and_only_in_order(monitor, refused, mine, theirs):
    asked, (lock, files) = op.StartSession(mine.agent, False, False, False), session_files(monitor, mine)
    early = op.AwaitSession(), op.StartGateway(), op.SetRedirects([], True), op.ChangeMounts("unpin")
    refused(asked, lock, files)
    monitor.ask(op.PrepareSession())
    for operation in (op.PrepareSession(), *early):
        refused(operation)
    state = monitor.fd(os.path.dirname(Places(mine.user.uid).state), os.O_RDONLY)
    others = session_files(monitor, theirs)
    for fds in (
        (files, lock),
        (lock, monitor.fd("/etc", os.O_RDONLY)),
        others,
        (lock, others[1]),
        (lock, state),
    ):
        if state not in fds or os.fstat(state).st_dev != os.fstat(lock).st_dev:
            refused(asked, *fds)
    for fd in monitor.open(asked, lock, files):
        monitor.keep(fd)
    refused(asked, lock, files)
    monitor.keep(monitor.open(op.StartGateway())[0])
    refused(op.StartGateway())
    for wrong in ((0x0A000001, 32, 80), (0x7F000001, 0, 80), (0x7F000001, 32, 0), (-1, 32, 80)):
        refused(op.SetRedirects([wrong], True))
    monitor.ask(op.SetRedirects([(0x7F000001, 32, 80)], True))


def test_a_session_that_has_ended_cannot_be_changed_or_started_again(monitor, refused, mine):
    start(monitor, mine)
    refused(op.AwaitSession())
    assert monitor.ask(op.ChangeMounts("unpin")).value == 0
    assert monitor.ask(op.EndSession(wait=True)).value == 1
    for operation in (op.PrepareSession(), op.AwaitSession(), op.ChangeMounts("unpin")):
        refused(operation, says="when the session has ended")
    refused(op.StartSession(mine.agent, False, False, False), *session_files(monitor, mine))


def test_mounts_show_only_what_the_owner_could_grant_and_only_in_its_session(monitor, refused, mine, theirs):
    _, root = start(monitor, mine)

    def step(name, *fds, read_only=False, entry=""):
        code, given = monitor.ask_for_fds(op.ChangeMounts(name, read_only, entry), *fds)
        return [*map(monitor.keep, given)] if not code.value else code.value

    def inside(path):
        return monitor.fd(path, dir_fd=root)

    (place,) = step("folder", root, entry="shown")
    own, system = monitor.fd(mine.folder), monitor.fd("/usr/share")
    for path in (
        theirs.folder,
        "/root",
        "/proc",
        f"/proc/{mine.process.pid}",
        "/dev/null",
        Places(theirs.user.uid).run,
    ):
        refused(op.ChangeMounts("bind", True), monitor.fd(path), place)
        refused(op.ChangeMounts("map"), monitor.fd(path), place)
    for path in ("/usr/share", Places(mine.user.uid).run):
        refused(op.ChangeMounts("bind"), monitor.fd(path), place)
        refused(op.ChangeMounts("map", True), monitor.fd(path), place)
    refused(op.ChangeMounts("bind"), monitor.fd("/usr"), inside("usr"))
    for name in ("..", "a/b", "", "."):
        refused(op.ChangeMounts("folder", name=name), root)
        refused(op.ChangeMounts("detach", name=name), root)
    for folder in (own, monitor.fd("/etc"), inside("etc")):
        refused(op.ChangeMounts("file", name="made"), folder)
    refused(op.ChangeMounts("bind"), own)

    # What is the host's, or the session's from its start, is not the service's to change.
    before = Path("/proc/self/mountinfo").read_text(), sorted(os.listdir(f"/proc/self/fd/{root}/usr"))
    assert step("bind", own, monitor.fd("/etc")) == step("cover", monitor.fd("/etc")) == errno.EINVAL
    for name in ("park", "copy", "pin"):
        assert step(name, inside("usr")) == step(name, monitor.fd("/home")) == errno.EINVAL
    assert (
        step("flag", inside("usr"), monitor.fd("/usr")) == step("move", inside("usr"), place) == errno.EINVAL
    )
    assert step("detach", root, entry="usr") == step("unmount", monitor.fd("/"), entry="home") == errno.EINVAL
    assert (
        Path("/proc/self/mountinfo").read_text(),
        sorted(os.listdir(f"/proc/self/fd/{root}/usr")),
    ) == before

    assert step("bind", system, place, read_only=True) == []
    refused(op.ChangeMounts("flag"), inside("shown"), system)
    refused(op.ChangeMounts("flag"), inside("shown"), own)
    assert os.fstatvfs(inside("shown")).f_flag & os.ST_RDONLY
    assert step("detach", root, entry="shown") == []
    assert step("bind", own, *step("folder", root, entry="shown")) == []
    assert os.path.sameopenfile(inside("shown"), own)


def test_a_node_is_made_only_for_a_listed_device_that_the_owner_can_open(host_policy, parties, mine):
    host_policy('device_paths = ["/dev/listed/*"]')
    os.mkdir("/dev/listed")
    nodes = {
        "/dev/listed/open": stat.S_IFCHR | 0o666,
        "/dev/listed/readable": stat.S_IFCHR | 0o644,
        "/dev/listed/closed": stat.S_IFCHR | 0o600,
        "/dev/listed/block": stat.S_IFBLK | 0o666,
        "/dev/listed/file": stat.S_IFREG | 0o666,
    }
    for path, mode in nodes.items():
        os.mknod(path, mode, os.makedev(240, 5) if stat.S_ISBLK(mode) else os.makedev(1, 5))
        os.chmod(path, stat.S_IMODE(mode))
    with contextlib.closing(Hostile(mine.user)) as monitor:
        _, root = start(monitor, mine)
        place = monitor.keep(monitor.open(op.ChangeMounts("file", name="node"), root)[0])
        hidden = monitor.fd("/dev/listed/open")
        subprocess.run(["mount", "-t", "tmpfs", "over", "/dev/listed"], check=True)
        Path("/dev/listed/open").touch(0o666)
        with pytest.raises(Error, match="the monitor refuses"):  # its name is listed, but is another file's
            monitor.ask(op.ChangeMounts("device", True), hidden, place)
        subprocess.run(["umount", "/dev/listed"], check=True)
        wrong = [(path, True) for path in ("/dev/zero", "/dev/listed", *list(nodes)[2:])]
        for path, read_only in (*wrong, ("/dev/listed/readable", False)):
            with pytest.raises(Error, match="the monitor refuses"):
                monitor.ask(op.ChangeMounts("device", read_only), monitor.fd(path), place)
        source = monitor.fd("/dev/listed/readable")
        assert monitor.ask(op.ChangeMounts("device", True), source, monitor.fd("/etc/hosts")).value
        assert monitor.ask(op.ChangeMounts("device", True), source, place).value == 0
        made = os.stat("node", dir_fd=root)
        assert (made.st_mode, made.st_uid, made.st_gid) == (stat.S_IFCHR | 0o640, 0, mine.agent)
        assert made.st_rdev == os.makedev(1, 5)
    shutil.rmtree("/dev/listed")


def test_a_service_gets_one_group_of_change_events_and_can_mark_only_what_it_may_read(monitor, refused):
    refused(op.OpenChangeEvents())
    monitor.ask(op.PrepareSession())
    group = monitor.keep(monitor.open(op.OpenChangeEvents())[0])
    refused(op.OpenChangeEvents())

    def mark(flags, events, path):
        def as_service():
            credentials.become(65534, 65534)
            fanotify.mark(group, flags, events, path)

        return process.attempt(as_service)

    moves = fanotify.FAN_MOVE_SELF
    assert mark(0, moves, "/home") == 0
    assert mark(0, moves, layout.AUDIT_DIR) and mark(fanotify.FAN_MARK_FILESYSTEM, moves, "/home")
    assert mark(0, fanotify.FAN_OPEN_PERM, "/home")


def test_containers_need_host_policy_and_an_ordinary_session(host_policy, parties, mine):
    for text, flags, says in (
        ("allow_containers = false", (False, False, False), "--containers"),
        ("allow_nested = false", (False, False, False), "--containers"),
        (f"uid_range = [65536, {layout.CONTAINER_IDS.start}]", (False, False, False), "uid_range"),
        ("", (True, False, False), "bare"),
    ):
        host_policy(text)
        with contextlib.closing(Hostile(mine.user)) as monitor:
            monitor.ask(op.PrepareSession())
            with pytest.raises(Error, match=says):
                monitor.ask(
                    op.StartSession(mine.agent, *flags, containers=True), *session_files(monitor, mine)
                )


def test_an_engine_is_the_agent_and_no_mount_lets_its_users_own_a_file(monitor, mine):
    _, root = start(monitor, mine, containers=True)

    def engines_ids():
        found = (one for one in psutil.process_iter(["name"]) if one.info["name"] == "agentuser-dock")
        return next(({*one.uids(), *one.gids()} for one in found if one.uids().real), None)

    assert wait_for(engines_ids) == {mine.agent}
    mine.user.sh("mkdir -m 777 anyones")
    source = monitor.fd(mine.user.home / "anyones")
    for name, read_only in (("writable", False), ("read-only", True)):
        place = monitor.keep(monitor.open(op.ChangeMounts("folder", name=name), root)[0])
        assert monitor.ask(op.ChangeMounts("bind", read_only), source, place).value == 0
    assert (
        monitor.ask(op.ChangeMounts("flag"), monitor.fd("read-only", dir_fd=root), source).value
        == errno.EINVAL
    )

    def make_as(uid):
        def make():
            credentials.become(uid, uid)
            os.mkdir(f"writable/{uid}", dir_fd=root)

        return process.attempt(make)

    assert (make_as(mine.agent), make_as(layout.CONTAINER_IDS[1000])) == (0, errno.EOVERFLOW)


def test_a_service_never_gets_the_group_that_reads_what_others_open(monitor, refused, mine):
    refused(op.ReachOpenChecker())
    monitor.ask(op.PrepareSession())
    asked = op.StartSession(mine.agent, False, False, False)
    given = [*monitor.open(asked, *session_files(monitor, mine)), *monitor.open(op.ReachOpenChecker())]
    assert monitor.open(op.ReachOpenChecker()) == []
    given += monitor.ask_for_fds(op.AwaitSession())[1]
    groups = [fd for fd in map(monitor.keep, given) if "fanotify" in os.readlink(f"/proc/self/fd/{fd}")]
    flags = [re.search(r"fanotify flags:(\w+)", Path(f"/proc/self/fdinfo/{fd}").read_text()) for fd in groups]
    # Such a group reports handles, and so no descriptors, and cannot have permission events.
    wanted = fanotify.FAN_REPORT_FID | fanotify.FAN_CLASS_CONTENT
    assert [int(found[1], 16) & wanted for found in flags] == [fanotify.FAN_REPORT_FID]
    refused(op.ReachOpenChecker())


@pytest.mark.parametrize("filtered", [True, False])
def test_a_checker_that_is_taken_over_can_only_ask_for_fewer_events(installed, filtered):
    group, (left, _) = fanotify.group(fanotify.FAN_CLASS_CONTENT), Channel.pair()
    syscalls, target = seccomp.for_checker(), "/etc/hosts"

    def attempt(act):
        def as_checker():
            credentials.become(60000, 60000)
            if filtered:
                process.load_seccomp(syscalls)
            act()

        return process.attempt(as_checker)

    def mark(flags, events=fanotify.FAN_OPEN_PERM):
        return attempt(lambda: fanotify.mark(group, flags, events, target))

    try:
        assert mark(fanotify.FAN_MARK_IGNORED_MASK) == 0
        for flags in (0, fanotify.FAN_MARK_IGNORED_MASK | 0x40):  # a mark that outlasts writes, too
            assert mark(flags, 0x1) == (errno.EPERM if filtered else 0)
        assert attempt(lambda: left.send(wire.Done(), [group])) == (errno.EPERM if filtered else 0)
    finally:
        os.close(group)


def test_the_audit_log_is_the_owners_own_and_cannot_be_forged_for_another(monitor, refused, mine, theirs):
    refused(op.Record("worker", "grant", "x" * 40_000, "ok"))
    others = Path(audit.path_of(theirs.user.uid)).read_bytes()
    monitor.ask(op.Record("worker", 'x"}\n{"actor": "forged', "{}", "ok"))
    (fd,) = monitor.open(op.OpenAuditLog())
    with open(fd) as lines:
        assert os.path.samestat(os.fstat(fd), os.stat(audit.path_of(mine.user.uid)))
        assert {json.loads(line)["actor"] for line in lines} == {"root"}
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.write(fd, b"x")
    assert Path(audit.path_of(theirs.user.uid)).read_bytes() == others


@pytest.mark.parametrize("kind", OPERATIONS)
def test_each_operation_is_refused_when_it_is_malformed(monitor, refused, mine, kind):
    name, spare = kind.__name__, monitor.fd(mine.folder / "agents")
    refused(
        json.dumps({"type": name, **dict.fromkeys(kind.FIELDS, 1.5), "more": 1}).encode(), says="bad field"
    )
    for field in kind.FIELDS:
        refused(
            json.dumps({"type": name, **dict.fromkeys(kind.FIELDS, 1.5), field: {}}).encode(),
            says="bad field",
        )
    values = {
        "agent": mine.agent,
        "changes": [],
        "loopback": [],
        "step": "unpin",
        "check": "pam",
        "finishes": 1,
    }
    plain = {int: 0, bool: False}
    whole = kind(*(values.get(field, plain.get(of, "x")) for field, of in kind.FIELDS.items()))
    refused(whole, *[spare] * 3)


def test_what_is_no_operation_is_refused(monitor, refused):
    for body in (b"", b"[]", b"\xff", b"[" * 100_000, b'{"type": "Create", "agent": "x"}', b'{"type": 1}'):
        refused(body or b" ", says="not a JSON object|of no kind")
    refused(b'{"type": "Operation"}', says="of no kind")


@pytest.mark.parametrize("how", ["bytes", "descriptors"])
def test_an_oversize_message_ends_the_channel_and_the_session(monitor, mine, how):
    first, _ = start(monitor, mine)
    if how == "bytes":
        monitor.channel.sock.sendall((1 << 30).to_bytes(4))
    else:
        monitor.channel.send(
            changes(*[op.InodeChange(0o777)] * 65), [monitor.fd(mine.folder / "agents")] * 65
        )
    with pytest.raises(Error, match=r"over the limit|more than 64"):
        monitor.channel.receive(wire.Message)
    assert monitor.channel.receive(wire.Message) is None
    assert select.select([first], [], [], 60)[0] and (mine.folder / "agents").stat().st_mode & 0o777 != 0o777


def test_channels_are_limited(monitor, refused):
    more = [Monitor(Channel.on(monitor.open(op.Connect())[0])) for _ in range(7)]
    refused(op.Connect())
    for other in more:
        assert other.ask(op.CountUids()).room
        other.channel.close()
