"""Prepare a host for agentuser, and take that away again. Runs as root, outside the monitor."""

import contextlib
import fcntl
import grp
import os
import pwd
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from agentuser import layout
from agentuser.errors import Error, printable
from agentuser.install import environment, upgrade
from agentuser.monitor import ledger
from agentuser.monitor.accounts import delete
from agentuser.monitor.pam_file import PAM_HEADER, PAM_TEXT
from agentuser.monitor.programs import find, run

_HEADER = "# Written by `agentuser setup`, which replaces any edits.\n"
_LAUNCHER_TEXT = environment.script("agentuser.cli.main")
_GITCONFIG_TEXT = (
    "# Made by `agentuser setup`, since sessions mount their git settings here. Edit it freely.\n"
)
_LOCK = layout.RUN_DIR + "-setup.lock"

# The service talks to its caller over a socket on stdin. It needs no terminal, and an I/O log would hold
# secrets. The monitor opens a PAM session of its own. Without `!authenticate`, a later rule such as
# `alice ALL=(ALL) ALL` would outrank our NOPASSWD and ask for a password.
_SUDO_DEFAULTS = (
    "!requiretty",
    "!use_pty",
    "!log_input",
    "!log_output",
    "!pam_session",
    "!pam_setcred",
    "!authenticate",
)

# The rule names the script, never the interpreter: sudo matches by inode, and Python would take its
# packages from wherever the caller put a link to it. "" forbids arguments.
_SUDO_RULE = f'%{layout.GROUP} ALL = (root) NOPASSWD:NOSETENV: {layout.MONITOR} ""\n'
# sudo-rs has no `!authenticate`, so there the rule is repeated in a file that sorts last and so outranks all.
_LAST_SUDOERS = os.path.dirname(layout.SUDOERS) + "/zzz-agentuser"
_SUDO_RS_VISUDOS = ("visudo-rs", "/usr/lib/cargo/bin/visudo")

_CRON = "/etc/cron.d/agentuser"
_CRON_TEXT = f"""{_HEADER}\
@reboot root {layout.LAUNCHER} gc >/dev/null
*/5 * * * * root {layout.LAUNCHER} gc >/dev/null
"""
_TIMER = "agentuser-gc.timer"
_TIMER_LINK = f"/etc/systemd/system/timers.target.wants/{_TIMER}"
_UNITS = {
    "/etc/systemd/system/agentuser-gc.service": f"""{_HEADER}\
[Unit]
Description=Remove expired agentuser agents, grants and tokens
After=remote-fs.target nss-user-lookup.target

[Service]
Type=oneshot
ExecStart={layout.LAUNCHER} gc
""",
    f"/etc/systemd/system/{_TIMER}": f"""{_HEADER}\
[Unit]
Description=Run agentuser gc after boot and every five minutes

[Timer]
OnBootSec=30s
OnCalendar=*:0/5

[Install]
WantedBy=timers.target
""",
}


class SetupReport:
    """What was changed (in a dry run: what would be), and what the admin should know."""

    def __init__(self, dry_run: bool) -> None:
        self.dry_run = dry_run
        self.changes: list[str] = []
        self.notes: list[str] = []

    def run(self, change: str, *command: str) -> None:
        """Run a command, which the report describes as `change`."""
        if not self.dry_run:
            run(*command)
        self.changes.append(change)

    def write(self, name: str, text: str, mode: int = 0o644) -> bool:
        """Make a file of root's have this text and mode. Returns whether it differed."""
        path = Path(name)
        if os.path.lexists(path):
            status = path.lstat()
            if (status.st_uid, status.st_mode) == (
                0,
                stat.S_IFREG | mode,
            ) and path.read_bytes() == text.encode():
                return False
        if not self.dry_run:
            path.parent.mkdir(parents=True, exist_ok=True)
            # sudo and cron skip names with a dot, so they never read half a file.
            temporary = path.with_name(f".{path.name}.new")
            temporary.unlink(missing_ok=True)
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        self.changes.append(f"write {path}")
        return True

    def remove(self, name: str) -> bool:
        """Delete a file or a tree. Returns whether it was there."""
        if not os.path.lexists(name):
            return False
        if not self.dry_run:
            (delete if stat.S_ISDIR(os.lstat(name).st_mode) else os.unlink)(name)
        self.changes.append(f"remove {name}")
        return True


def install(users: Sequence[str], dry_run: bool = False, end_sessions: bool = False) -> SetupReport:
    """Install the running code for all users, and make `users` members of the group.

    Running sessions that could not follow the upgrade make it fail, or are ended with `end_sessions`.
    """
    accounts = [_account(name) for name in users]
    with _changing_the_host(dry_run) as report:
        sudoers = _sudoers_text()
        report.changes += environment.update(dry_run, end_sessions)
        report.write(layout.LAUNCHER, _LAUNCHER_TEXT, 0o755)
        if os.path.exists(layout.FORMAT_1_STATE) and not os.path.exists(layout.LEDGER):
            report.changes.append(f"upgrade the state in {layout.STATE_DIR} to format {ledger.FORMAT}")
        if not dry_run:
            upgrade.upgrade()
        pam = Path(layout.PAM_FILE)
        if not pam.exists() or pam.read_bytes().startswith(PAM_HEADER.encode()):
            report.write(layout.PAM_FILE, PAM_TEXT)
        if not os.path.lexists(layout.GITCONFIG):
            report.write(layout.GITCONFIG, _GITCONFIG_TEXT)
        _add_members(report, accounts)
        report.write(layout.SUDOERS, sudoers, 0o440)
        if "!authenticate" in sudoers:
            report.remove(_LAST_SUDOERS)
        else:
            report.write(_LAST_SUDOERS, _HEADER + _SUDO_RULE, 0o440)
        _schedule_gc(report)
    return report


def remove(destroy_agents: Callable[[bool], list[str]], dry_run: bool, keep_data: bool) -> SetupReport:
    """Undo `install`. `destroy_agents(dry_run)` destroys or suspends every agent, and says what it did.

    With `keep_data` the members and the agents' homes stay too.
    """
    with _changing_the_host(dry_run) as report:
        # First, so that no member can make an agent that would be left behind.
        report.remove(layout.SUDOERS)
        report.remove(_LAST_SUDOERS)
        _remove_timer(report)
        report.remove(_CRON)
        if os.path.exists(layout.LEDGER) or os.path.exists(layout.FORMAT_1_STATE):
            report.changes += destroy_agents(dry_run)
        launcher = Path(layout.LAUNCHER)
        if launcher.is_file() and launcher.read_bytes() == _LAUNCHER_TEXT.encode():  # pip may own it
            report.remove(layout.LAUNCHER)
        gitconfig = Path(layout.GITCONFIG)
        if gitconfig.is_file() and gitconfig.read_bytes() == _GITCONFIG_TEXT.encode():
            report.remove(layout.GITCONFIG)
        report.remove(layout.PAM_FILE)
        if not dry_run:  # not a change: it holds only locks, and asking for the agents makes it
            shutil.rmtree(layout.RUN_DIR, ignore_errors=True)
        group = _group()
        if group and not keep_data and all(account.pw_gid != group.gr_gid for account in pwd.getpwall()):
            report.run(f"remove the group {layout.GROUP}", "groupdel", layout.GROUP)
        if not keep_data:
            report.remove(layout.AGENTS_DIR)
        report.remove(layout.INSTALL)  # last, since we run from there
        if os.path.exists(layout.LEDGER) and keep_data:
            report.notes.append(
                f"kept the members, and in {layout.STATE_DIR} all agents, secrets and checkpoints"
            )
        elif os.path.exists(layout.LEDGER):
            report.notes.append(
                f"kept {layout.STATE_DIR}: the logs, and the uids that must not be used again"
            )
        if os.path.exists(layout.CONFIG_DIR):
            report.notes.append(f"kept {layout.CONFIG_DIR}: this host's own settings")
    return report


@contextlib.contextmanager
def _changing_the_host(dry_run: bool) -> Iterator[SetupReport]:
    """Takes the setup lock, sets a known umask, and turns an OSError into an error for the admin."""
    mask = os.umask(0o022)
    try:
        with _setup_lock():
            yield SetupReport(dry_run)
    except OSError as failure:
        where = printable(str(failure.filename or "the host"))
        raise Error(f"cannot change {where}: {failure.strerror}", "mend that, then run setup again") from None
    finally:
        os.umask(mask)


@contextlib.contextmanager
def _setup_lock() -> Iterator[None]:
    """The lock file is deleted after use, so that neither a dry run nor a removal leaves it behind."""
    while True:
        with open(os.open(_LOCK, os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if os.fstat(lock.fileno()).st_nlink:
                try:
                    yield
                finally:
                    os.unlink(_LOCK)
                return


def _account(name: str) -> pwd.struct_passwd:
    try:
        account = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise Error(
            f"there is no user '{printable(name)}'; nothing was changed", "give one login name to each --user"
        ) from None
    if account.pw_dir.startswith(layout.STATE_DIR + "/"):
        raise Error(
            f"{name} is an agent, which cannot own agents; nothing was changed", "name its owner instead"
        )
    return account


def _group() -> grp.struct_group | None:
    try:
        return grp.getgrnam(layout.GROUP)
    except KeyError:
        return None


def _add_members(report: SetupReport, accounts: Sequence[pwd.struct_passwd]) -> None:
    group = _group()
    if group is None:
        report.run(f"add the group {layout.GROUP}", "groupadd", "--system", layout.GROUP)
    for name in dict.fromkeys(account.pw_name for account in accounts if account.pw_uid):
        if group is None or name not in group.gr_mem:
            # Unlike usermod, gpasswd also takes accounts that come from a directory service.
            report.run(f"add {name} to the group {layout.GROUP}", "gpasswd", "--add", name, layout.GROUP)
            report.notes.append(f"{name} must log in again, or run `newgrp {layout.GROUP}`, to use agentuser")


def _sudoers_text() -> str:
    """The drop-in, with those of the settings that this host's sudo knows (sudo-rs knows few)."""
    if not find("visudo"):
        raise Error("sudo is not installed; nothing was changed", "apt install sudo, or dnf install sudo")
    folder = os.path.dirname(layout.SUDOERS)
    main = Path("/etc/sudoers")
    if main.exists() and not re.search(
        rf'(?m)^\s*[@#]includedir\s+"?({folder}|sudoers.d)\b', main.read_text("latin-1")
    ):
        raise Error(
            f"{main} does not read {folder}; nothing was changed",
            f"run visudo and add the line: @includedir {folder}",
        )

    def validated_text(visudo: str, settings: Sequence[str]) -> str:
        text = (
            _HEADER + "".join(f"Defaults!{layout.MONITOR} {setting}\n" for setting in settings) + _SUDO_RULE
        )
        with tempfile.NamedTemporaryFile("w") as temporary:
            temporary.write(text)
            temporary.flush()
            run(visudo, "-c", "-f", temporary.name, hint="upgrade sudo; nothing was changed")
        return text

    def accepted_settings(visudo: str, settings: Sequence[str]) -> Sequence[str]:
        try:
            validated_text(visudo, settings)
        except Error:
            return [one for one in settings if len(settings) > 1 and accepted_settings(visudo, [one])]
        return settings

    settings = accepted_settings("visudo", _SUDO_DEFAULTS)
    for other in filter(find, _SUDO_RS_VISUDOS):
        # With sudo-rs installed beside the classic sudo, use only settings that both know. The exception is
        # a host that turns on requiretty or I/O logging: it must be using the classic, and needs them undone.
        files = [main, *(path for path in Path(folder).glob("*") if str(path) != layout.SUDOERS)]
        host_rules = "".join(path.read_text("latin-1") for path in files if path.is_file())
        needs_undoing = re.search(r"(?m)^Defaults[^#\n]*[ \t,](requiretty|log_input|log_output)", host_rules)
        settings = settings if needs_undoing else accepted_settings(other, settings)
    return validated_text("visudo", settings)


def _systemd_runs() -> bool:
    return os.path.isdir("/run/systemd/system")


def _schedule_gc(report: SetupReport) -> None:
    """Have `agentuser gc` run regularly: by a timer under systemd, and otherwise by cron."""
    if _systemd_runs():
        report.remove(_CRON)
        written = [report.write(path, text) for path, text in _UNITS.items()]
        if any(written) or not os.path.lexists(_TIMER_LINK):
            report.run(f"start {_TIMER}", "systemctl", "enable", "--now", _TIMER)
    else:
        _remove_timer(report)
        if report.write(_CRON, _CRON_TEXT) and not (find("cron") or find("crond")):
            report.notes.append(
                "this host runs neither systemd nor cron, so what expires is removed at the next "
                "agentuser command; install cron to have that done every five minutes"
            )


def _remove_timer(report: SetupReport) -> None:
    if _systemd_runs() and os.path.lexists(_TIMER_LINK):
        report.run(f"stop {_TIMER}", "systemctl", "disable", "--now", _TIMER)
    removed = [report.remove(path) for path in (_TIMER_LINK, *_UNITS)]
    if any(removed) and _systemd_runs():
        report.run("reload systemd", "systemctl", "daemon-reload")
