"""Learning which versions of protected files the owner's branches hold.

An agent writes refs and objects as it likes, so git is believed only about commits that appeared while no
agent could write the repository. Those that are there when a session has ended are set aside for good.
"""

import os
from collections.abc import Callable, Iterator

from agentuser.store import versions
from agentuser.store.database import Store
from agentuser.store.versions import RepositoryRow

MAX_COMMITS = 500  # the latest, of those that are new
MAX_VERSIONS = 20_000  # from one look

# `accept` puts a draft's commits on agent/NAME, whatever they change.
_OWNERS_REFS = ("--exclude=agent/*", "--branches", "--exclude=*/agent/*", "--remotes", "HEAD")
_MAX_TIPS = 20_000
_MAX_REF_BYTES = 16 << 20


def expose(store: Store, identity: str) -> None:
    row = versions.repository(store, identity)
    if not (row and row.exposed):
        versions.set_repository(store, (row or RepositoryRow(identity, "", "", True))._replace(exposed=True))


def learn(store: Store, folder: str, identity: str, is_protected: Callable[[str], bool]) -> bool:
    """While no agent can write the git folder. Whether anything may be new."""
    row, stamp = versions.repository(store, identity), _stamp(folder)
    if row and row.stamp == stamp:
        if row.exposed:
            versions.set_repository(store, row._replace(exposed=False))
        return False
    from agentuser.git.program import ask  # most launches find the refs as they were

    tips = ask(folder, "rev-list", "--no-walk", "--ignore-missing", "--all", "--reflog", most=65 * _MAX_TIPS)
    if tips is None:
        return False
    names = (ask(folder, "ls-files", "-z") or b"").split(b"\0")
    found = [(os.fsdecode(name), versions.TRACKED) for name in names]
    if not (row and row.exposed):
        found += _blobs(folder, row.tips.split() if row else None)
    wanted = [version for version in dict.fromkeys(found) if is_protected(version[0])]
    with store:
        versions.add(store, identity, wanted[:MAX_VERSIONS])
        versions.set_repository(store, RepositoryRow(identity, stamp, tips.decode(), False))
    return True


def _blobs(folder: str, known: list[str] | None) -> Iterator[tuple[str, str]]:
    """What new commits bring in. At the first look, all that each branch holds too."""
    from agentuser.git.program import ask

    listing = "rev-list", "--ignore-missing", f"--max-count={MAX_COMMITS}", *_OWNERS_REFS
    commits = ask(folder, *listing, "--stdin", given="".join(f"^{tip}\n" for tip in known or ()).encode())
    if commits and known is None:
        branches = (ask(folder, *listing, "--no-walk") or b"").split()
        base = commits.split()[0]
        commits += b"".join(b"%s %s\n" % (tip, base) for tip in branches if tip != base)
        for line in (ask(folder, "ls-tree", "-rz", base.decode()) or b"").split(b"\0")[:-1]:
            facts, _, path = line.partition(b"\t")
            if facts.startswith(b"100"):
                yield os.fsdecode(path), facts.split()[2].decode()
    if not commits:
        return
    options = "--stdin", "-r", "-c", "-z", "--raw", "--no-renames", "--no-commit-id", "--no-abbrev"
    fields = (ask(folder, "diff-tree", *options, *["--root"] * (not known), given=commits) or b"").split(
        b"\0"
    )
    for facts, path in zip(fields[::2], fields[1::2], strict=False):
        parents, words = facts.count(b":"), facts.split()  # the modes, then the names; the result's are last
        if len(words) == 2 * parents + 3 and words[parents].startswith(b"100"):
            yield os.fsdecode(path), words[-2].decode()


def _stamp(folder: str) -> str:
    """Of all that names a commit. Times would not do: every grant and revoke moves them."""
    import hashlib

    digest, room = hashlib.blake2b(digest_size=16), _MAX_REF_BYTES
    pending = [f"{folder}/{name}" for name in ("HEAD", "packed-refs", "refs", "reftable/tables.list")]
    while pending and room > 0:
        try:
            fd = os.open(path := pending.pop(), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return os.urandom(16).hex()
        try:
            content = os.read(fd, min(os.fstat(fd).st_size, room))
            digest.update(b"%s\0%d\0%s" % (os.fsencode(path[len(folder) :]), len(content), content))
            room -= len(content) + 1000
        except IsADirectoryError:
            pending += sorted(f"{path}/{name}" for name in os.listdir(fd))
            room -= 1000
        except OSError:
            room = 0
        finally:
            os.close(fd)
    return digest.hexdigest() if room > 0 else os.urandom(16).hex()
