"""Agents' accounts and homes. Every name and path here is the monitor's own making."""

import errno
import fcntl
import grp
import os
import pwd
import re

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import walker
from agentuser.monitor import ledger, programs
from agentuser.monitor.call import Call, require
from agentuser.monitor.ledger import known
from agentuser.protocol import operations as op
from agentuser.protocol.wire import Done

_MAX_USER_NAME = 32


def reserve(call: Call, _: op.ReserveUid) -> op.Number:
    with ledger.changing() as book:
        entry = book.owners[str(call.owner.uid)]
        entry.reserved = book.fresh_uid(call.policy)
        entry.add(entry.reserved)
    return op.Number(entry.reserved)


def count(call: Call, _: op.CountUids) -> op.Uids:
    book = ledger.read()
    lowest, first, last = book.next_uid(call.policy)
    others = (entry for owner, entry in book.owners.items() if owner != str(call.owner.uid))
    users = [user for entry in others for user in entry.accounts.values()]
    return op.Uids(first, last, max(last + 1 - lowest, 0) // 2, users)


def add(call: Call, asked: op.AddAccount) -> op.Text:
    uid, name, owner = asked.agent, asked.name, _slug(call.owner.name)
    require(re.fullmatch(r"[A-Za-z0-9._-]{1,64}", name), "such a name")
    with ledger.locked("accounts"):  # useradd's own lock gives up after 15 tries, a second apart
        with ledger.changing() as book:
            entry = book.owners[str(call.owner.uid)]
            require(uid and uid == entry.reserved, "a uid that was not reserved just now")
            if len(entry.accounts) >= call.policy.max_agents:
                raise call.policy.too_many_agents(call.owner.name)
            user = f"au-{owner}-{_slug(name)}"
            taken = any(user in other.accounts.values() for other in book.owners.values())
            if taken or len(user) > _MAX_USER_NAME or _exists(user) or os.path.lexists(_folder(user)):
                user = f"{user[: _MAX_USER_NAME - 9]}_{uid:x}"
            entry.reserved, entry.accounts[str(uid)] = 0, user
        os.makedirs(layout.AGENTS_DIR, 0o711, exist_ok=True)
        os.mkdir(_folder(user), 0o710)
        os.chown(_folder(user), 0, uid)
        _make_home(uid, user)
        _useradd(uid, user, f"agentuser {name} of {owner}")
    if pwd.getpwnam(user).pw_gid != uid:
        raise Error(f"useradd gave {user} another group than {uid}", "check /etc/login.defs")
    return op.Text(user)


def remove(call: Call, asked: op.RemoveAccount) -> Done:
    """An account of that name with another id is not ours, and stays."""
    empty_home(call, op.EmptyHome(uid := asked.agent))  # before the lock, since it can take long
    with ledger.locked("accounts"):
        # The monitor of a service that was killed may have been adding it, or be about to.
        with ledger.changing() as book:
            entry = book.owners[str(call.owner.uid)]
            entry.reserved = 0 if entry.reserved == uid else entry.reserved
        if not (user := entry.accounts.get(str(uid))):
            return Done()
        delete(layout.home_of(user))
        delete(_folder(user))
        if os.path.exists("/etc/.pwd.lock"):
            with open("/etc/.pwd.lock", "a") as shadows_lock:  # a useradd may have outlived its monitor
                fcntl.lockf(shadows_lock, fcntl.LOCK_EX)
        if (account := known(pwd.getpwnam, user)) and account.pw_uid == uid:
            programs.run("userdel", user)
        if (group := known(grp.getgrnam, user)) and group.gr_gid == uid:
            programs.run("groupdel", user)
        if not _exists(user) and _in_shadow(user):
            # A userdel that was killed between its files. It finishes only for a whole account.
            _useradd(uid, user, "")
            programs.run("userdel", user)
        with ledger.changing() as book:
            book.owners[str(call.owner.uid)].accounts.pop(str(uid), None)
    return Done()


def empty_home(call: Call, asked: op.EmptyHome) -> op.Number:
    if not ((user := call.user_of(asked.agent)) and os.path.isdir(_folder(user))):
        return op.Number(0)
    delete(layout.home_of(user) + ".git")
    had_files = delete(layout.home_of(user))
    _make_home(asked.agent, user)
    return op.Number(int(had_files))


def delete(folder: str) -> bool:
    """Whether it had anything in it. What is mounted there is somebody else's, and stays whole."""
    try:
        os.rmdir(folder)
        return False
    except FileNotFoundError:
        return False
    except OSError:
        parent = os.open(os.path.dirname(folder), os.O_PATH)
    try:
        walker.delete(parent, os.path.basename(folder))
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EBUSY):
            raise
        hint = f"have an admin unmount it (`findmnt | grep {folder}` finds it), and try again"
        raise Error(f"cannot delete {folder}: something is mounted there", hint) from None
    finally:
        os.close(parent)
    return True


def _folder(user: str) -> str:
    return os.path.dirname(layout.home_of(user))


def _slug(text: str) -> str:
    return re.sub("[^a-z0-9]", "-", text.lower())


def _make_home(uid: int, user: str) -> None:
    os.mkdir(layout.home_of(user), 0o700)
    os.chown(layout.home_of(user), uid, uid)


def _useradd(uid: int, user: str, comment: str) -> None:
    # Without these keys useradd warns about the uid, and picks a gid from the system's range.
    keys = [f"--key=SYS_{kind}_{end}={uid}" for kind in ("UID", "GID") for end in ("MIN", "MAX")]
    programs.run(
        "useradd",
        *("--system", "--user-group", "--no-create-home", "--no-log-init", f"--uid={uid}", *keys),
        *(f"--home-dir={layout.home_of(user)}", f"--shell={programs.find('nologin') or '/bin/false'}"),
        *(f"--comment={comment}", user),
    )


def _exists(name: str) -> bool:
    return bool(known(pwd.getpwnam, name) or known(grp.getgrnam, name))


def _in_shadow(name: str) -> bool:
    for path in filter(os.path.exists, ("/etc/shadow", "/etc/gshadow")):
        with open(path, "rb") as lines:
            if any(line.startswith(f"{name}:".encode()) for line in lines):
                return True
    return False
