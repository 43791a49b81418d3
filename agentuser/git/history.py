"""Learning which versions of protected files the owner's branches hold.

An agent writes refs and objects as it likes, so git is believed only about commits that appeared while no
agent could write the repository. The commits that a session leaves behind are never believed.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from agentuser.git import refs
from agentuser.git.repository import Repository
from agentuser.store import versions
from agentuser.store.database import Store
from agentuser.store.versions import RepositoryRow

MAX_COMMITS = 500  # the latest, of those that are new
MAX_VERSIONS = 20_000  # from one look

# `accept` puts a draft's commits on agent/NAME, whatever they change.
_OWNERS_REFS = ("--exclude=agent/*", "--branches", "--exclude=*/agent/*", "--remotes", "HEAD")
_MAX_TIPS = 20_000


def expose(store: Store, identities: Iterable[str]) -> None:
    """Note that an agent can write these from now on, so that their next commits are not believed."""
    rows = (versions.repository(store, one) or RepositoryRow(one, "", "", False) for one in identities)
    versions.set_repositories(store, [row._replace(exposed=True) for row in rows if not row.exposed])


def learn(store: Store, folders: Mapping[str, str], is_protected: Callable[[str, str], bool]) -> bool:
    """Record the protected files that git tracks, and their versions. Returns whether any may be new.

    `folders` has each git folder's path and identity, and no agent may be able to write one meanwhile.
    `is_protected` gets a git folder, and a path in one of its commits.
    """
    unchanged, is_news = [], False
    for folder, identity in folders.items():
        row, stamp = versions.repository(store, identity), refs.fingerprint(folder)
        if row is None or row.stamp != stamp:
            is_news |= _read_commits(store, folder, identity, stamp, partial(is_protected, folder))
        elif row.exposed:
            unchanged.append(row._replace(exposed=False))
    versions.set_repositories(store, unchanged)
    return is_news


def _read_commits(
    store: Store, folder: str, identity: str, stamp: str, is_protected: Callable[[str], bool]
) -> bool:
    row = versions.repository(store, identity)
    git = Repository(folder)
    tips = git.ask("rev-list", "--no-walk", "--ignore-missing", "--all", "--reflog", most=65 * _MAX_TIPS)
    if tips is None:
        return False
    found = [(path, versions.TRACKED) for path in _tracked_paths(git)]
    if not (row and row.exposed):
        found += _blobs(git, row.tips.split() if row else None)
    wanted = [version for version in dict.fromkeys(found) if is_protected(version[0])]
    with store:
        versions.add(store, identity, wanted[:MAX_VERSIONS])
        versions.set_repositories(store, [RepositoryRow(identity, stamp, tips.decode(), False)])
    return True


def _tracked_paths(git: Repository) -> list[str]:
    from agentuser.git.index import Index  # most launches find the refs as they were

    try:
        return [os.fsdecode(entry.path) for entry in Index.of(git).entries()]
    except (OSError, ValueError):
        return []


def _blobs(git: Repository, known: list[str] | None) -> Iterator[tuple[str, str]]:
    """The path and id of each file that the commits after `known` bring in.

    At the first look, when nothing is known, also those of all the files that each branch holds.
    """
    listing = "rev-list", "--ignore-missing", f"--max-count={MAX_COMMITS}", *_OWNERS_REFS
    commits = git.ask(*listing, "--stdin", given="".join(f"^{tip}\n" for tip in known or ()).encode())
    if commits and known is None:
        branches = (git.ask(*listing, "--no-walk") or b"").split()
        base = commits.split()[0]
        commits += b"".join(b"%s %s\n" % (tip, base) for tip in branches if tip != base)
        for line in (git.ask("ls-tree", "-rz", base.decode()) or b"").split(b"\0")[:-1]:
            facts, _, path = line.partition(b"\t")
            if facts.startswith(b"100"):
                yield os.fsdecode(path), facts.split()[2].decode()
    if not commits:
        return
    options = "--stdin", "-r", "-c", "-z", "--raw", "--no-renames", "--no-commit-id", "--no-abbrev"
    changed = git.ask("diff-tree", *options, *["--root"] * (not known), given=commits) or b""
    fields = changed.split(b"\0")
    for facts, path in zip(fields[::2], fields[1::2], strict=False):
        parents, words = facts.count(b":"), facts.split()  # the modes, then the names; the result's are last
        if len(words) == 2 * parents + 3 and words[parents].startswith(b"100"):
            yield os.fsdecode(path), words[-2].decode()
