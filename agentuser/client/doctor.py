"""`doctor`: what any user can check, then the service's checks, then a real session."""

import errno
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

from agentuser import __version__, layout
from agentuser.client import causes, everyone, launch
from agentuser.client.caller import FrontEndUser
from agentuser.client.connection import Requester
from agentuser.client.results import DoctorResult
from agentuser.errors import Error
from agentuser.linux import inodes
from agentuser.linux.memory import memory_file
from agentuser.model import acl, filesystems, health
from agentuser.model.health import FAIL, OK, SETUP, SKIP, WARN, Caution
from agentuser.protocol.requests import Inspect
from agentuser.protocol.results import RunResult
from agentuser.quoting import quote

_PACKAGES = {"useradd": "passwd (shadow-utils on Fedora)", "userdel": "passwd", "nft": "nftables"}
_OLDEST_KERNEL = (5, 12)  # mount_setattr
_TRIAL = """
echo made > new || echo 'cannot write in its grant'
test "$(cat given)" = given || echo 'cannot read its grant'
! cat ../private 2>/dev/null || echo 'read a file outside its grant'
"""


def examine(client: Requester) -> DoctorResult:
    caller, ended = FrontEndUser(client.owner), list[RunResult]()
    checks = health.run(
        {
            "kernel": _kernel,
            "programs": _programs,
            "install": _install,
            "expiry": _schedule,
            "acls": lambda: _acls(caller),
            "drafts": _drafts,
        }
    )
    try:
        from_service = _inspect(client)
    except Error as error:
        checks.append(health.finding("helper", FAIL, error.message, error.hint))
        checks.append(health.finding("run", SKIP, "needs the service"))
    else:
        checks += [health.finding("helper", OK, f"version {__version__} answers"), *from_service]
        bare = any(check["name"] == "namespaces" and check["status"] == FAIL for check in from_service)
        checks += health.run({} if bare else {"network": lambda: _network(client)})
        trial = health.run({"run": lambda: _trial(client, caller, bare, ended)})
        checks += [*map(_limits, ended), *trial]
    return {"ok": all(check["status"] != FAIL for check in checks), "checks": checks}


def _inspect(client: Requester) -> list[health.Finding]:
    checks = client._ask(Inspect())["checks"]
    for check in checks:
        if check["name"] == "pam" and causes.uses_sssd():  # root, a local account, passes in any case
            check["fix" if check["fix"] else "detail"] += f"; {causes.SSSD_HINT}"
        elif check["name"] == "sudoers" and check["status"] == OK and (said := _sudos_complaint()):
            check.update(health.finding("sudoers", WARN, said, SETUP))
    if not everyone.is_visible(client):
        return checks
    return [everyone.leftovers(client, check) if check["name"] == "leftovers" else check for check in checks]


def _sudos_complaint() -> str:
    """visudo may be the classic one while sudo is sudo-rs, which knows fewer settings."""
    for name in ("sudo", "sudo-rs"):
        if program := shutil.which(name, path=layout.SYSTEM_PATH):
            done = subprocess.run([program, "-n", "-l"], stdin=subprocess.DEVNULL, capture_output=True)
            if layout.SUDOERS.encode() in done.stderr:
                return f"{name} does not understand all of {layout.SUDOERS}"
    return ""


def _kernel() -> str:
    release = os.uname().release
    if filesystems.kernel_version(release) < _OLDEST_KERNEL:
        raise Error(f"Linux {release} lacks the mount calls that sessions need", "upgrade to 5.12 or later")
    if "\nSeccomp:" not in Path("/proc/self/status").read_text(errors="replace"):
        raise Error(f"Linux {release} was built without seccomp", "use your distribution's kernel")
    return f"Linux {release}"


def _programs() -> str:
    for name, package in _PACKAGES.items():
        if not shutil.which(name, os.F_OK, layout.SYSTEM_PATH):
            raise Error(f"{name} is not installed", f"install the package {package}")
    return ", ".join(_PACKAGES)


def _install() -> str:
    """sudo runs this code as root, so whoever can change any of it is root."""
    if not os.path.exists(layout.MONITOR):
        if os.geteuid() == 0:
            raise Caution("this host is not set up, so only root can use agentuser", SETUP)
        raise Error(f"there is no {layout.MONITOR}", SETUP)
    top = Path(layout.INSTALL)
    python = (top / "bin/python").resolve()
    for path in (*top.parents, top, *top.rglob("*"), python, *python.parents):
        found = path.lstat()
        if found.st_uid or (found.st_mode & 0o022 and not path.is_symlink()):
            name = quote(str(path))
            fix = SETUP if path.is_relative_to(top) else f"sudo chown root {name} && sudo chmod go-w {name}"
            raise Error(f"{path} can be changed by others than root", fix)
    return f"only root can change {top}"


def _schedule() -> str:
    if os.path.lexists("/etc/systemd/system/timers.target.wants/agentuser-gc.timer"):
        return "a systemd timer runs gc"
    has_cron = any(shutil.which(name, os.F_OK, layout.SYSTEM_PATH) for name in ("cron", "crond"))
    if has_cron and (os.path.exists("/etc/cron.d/agentuser") or not os.access("/etc/cron.d", os.X_OK)):
        return "cron runs gc"
    raise Caution(
        "nothing runs gc, so what expires is removed only at the next command",
        SETUP if has_cron else f"install cron, then: {SETUP}",
    )


def _acls(caller: FrontEndUser) -> str:
    places = [place for place in (caller.home, os.path.realpath("/proc/self/cwd")) if os.path.isdir(place)]
    for place in places:
        if filesystems.ignores_acls(kind := filesystems.kind_at(place, inodes.mount_table())):
            raise Caution(f"{place} is on {kind}, which ignores POSIX ACLs", filesystems.DRAFT_HINT)
        try:
            os.getxattr(place, acl.ACCESS)
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:
                raise Caution(
                    f"the filesystem of {place} has no POSIX ACLs, so nothing on it can be granted",
                    "keep projects on ext4, XFS, Btrfs or tmpfs; on ZFS, set acltype=posixacl",
                ) from None
    return "work in " + " and ".join(dict.fromkeys(places)) if places else "there is no home to check"


def _drafts() -> str:
    kind = filesystems.kind_at(os.path.realpath(layout.OWNERS_DIR), inodes.mount_table())
    if why := filesystems.why_no_drafts(kind, os.uname().release):
        raise Caution(why, filesystems.DRAFTS_HOME_HINT)
    return f"they are kept in {layout.STATE_DIR}, on {kind}"


def _session(client: Requester, run: launch.RunSettings) -> tuple[str, RunResult]:
    """What a throwaway agent's command printed, and how it ended. Raises unless it succeeds."""
    said: list[tuple[str, str]] = []
    quiet = Requester(client.owner, on_notice=lambda *notice: said.append(notice))
    with open(os.devnull) as nothing, open(memory_file("output"), "r+", errors="replace") as output:
        fds = (nothing.fileno(), output.fileno(), output.fileno())
        result = launch.launch(quiet, run._replace(rm=True, timeout="60s"), fds)
        output.seek(0)
        printed = "; ".join(output.read().splitlines())
    if code := result["code"]:
        message, hint = said[-1] if said else ("", "")
        raise Error(f"a trial session ended with {code}: {printed or message}", hint or "see `agentuser log`")
    return printed, result


def _limits(trial: RunResult) -> health.Finding:
    """Limits that are only watched, with no cgroup, are no fault: many hosts offer nothing better."""
    if trial["hard_limits"]:
        return health.finding("limits", OK, "hard: the kernel holds them, in a cgroup for each session")
    has_cgroups = os.path.exists("/sys/fs/cgroup/cgroup.controllers")
    why = (
        "this unit has limits of its own, or no cgroup can be made"
        if has_cgroups
        else "there is no cgroup v2"
    )
    return health.finding("limits", OK, f"soft, since {why}")


def _network(client: Requester) -> str:
    """Through nftables and the gateway, to a server of our own on loopback."""
    if not os.path.exists("/bin/bash"):
        raise Caution("not tried, since the trial needs /bin/bash", "install bash")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        threading.Thread(target=_greet, args=[server], daemon=True).start()
        command = ["/bin/bash", "-c", f'read -r line < /dev/tcp/127.0.0.1/{port} && test "$line" = hello']
        try:
            _session(client, launch.RunSettings(command, net=[f"localhost:{port}"], cwd="/"))
        except Error as error:
            if "host policy" in error.message:
                raise Caution(f"not tried: {error.message}", error.hint) from None
            raise
        finally:
            server.shutdown(socket.SHUT_RDWR)
    return "a session reached a granted port through its gateway"


def _greet(server: socket.socket) -> None:
    try:
        with server.accept()[0] as connection:
            connection.sendall(b"hello\n")
    except OSError:
        pass


def _trial(client: Requester, caller: FrontEndUser, bare: bool, ended: list[RunResult]) -> str:
    with caller:
        top = Path(tempfile.mkdtemp(prefix="agentuser-doctor-", dir=_scratch(caller)))
    try:
        with caller:
            project = top / "project"
            project.mkdir()
            (project / "given").write_text("given\n")
            (top / "private").touch(0o600)
        run = launch.RunSettings(["/bin/sh", "-c", _TRIAL], cwd=str(project), bare=bare)
        wrong, result = _session(client, run)
        ended.append(result)
        if wrong:
            raise Error(f"a trial agent {wrong}", "please report it, with this output")
        if (project / "new").stat().st_uid != top.stat().st_uid or acl.ACCESS in os.listxattr(project):
            raise Error("a trial agent's file was not handed back, or its grant stayed", "run `agentuser gc`")
    finally:
        with caller:
            shutil.rmtree(top, ignore_errors=True)
    return "a throwaway agent wrote in its grant, saw nothing beside it, and is gone" + " (--bare)" * bare


def _scratch(caller: FrontEndUser) -> str:
    for folder in ("/tmp", "/var/tmp", caller.home):
        try:
            os.getxattr(folder, acl.ACCESS)
        except OSError as error:
            if error.errno != errno.ENODATA:
                continue
        return folder
    return "/tmp"
