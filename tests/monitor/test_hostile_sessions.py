"""A service that has been taken over gets no session, mount or device that its owner could not have."""

import contextlib
import errno
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import psutil
import pytest

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import credentials, fanotify, process
from agentuser.monitor import seccomp
from agentuser.protocol import operations as op
from agentuser.protocol import wire
from agentuser.protocol.wire import Channel
from agentuser.store.places import Places
from support import wait_for
from support.hostile import (  # noqa: F401
    Hostile,
    mine_fixture,
    monitor_fixture,
    parties_fixture,
    refused_fixture,
    session_files,
    start,
    theirs_fixture,
)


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
