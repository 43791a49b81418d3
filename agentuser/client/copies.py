"""The methods of `agentuser.api.Client` that show what a session did, put it back, or take it."""

import os
from collections.abc import Sequence

from agentuser.client.connection import Requester
from agentuser.client.paths import absolute
from agentuser.model import units
from agentuser.protocol import copies, requests

StrPath = str | os.PathLike[str]


class CopyMethods(Requester):
    """Without `session`, each takes the latest session that changed `paths`, or else the folder `cwd`."""

    def diff(
        self,
        paths: StrPath | Sequence[StrPath] = (),
        *,
        agent: str | None = None,
        session: int | None = None,
        steps: int | None = None,
        since: units.Duration | None = None,
        everyones: bool = False,
        stat: bool = False,
        cwd: StrPath | None = None,
    ) -> copies.DiffResult:
        """What a session changed: `files`, each with its `patch` unless `stat`, and `branches`."""
        return self._ask(
            requests.Diff(agent, session, *_places(paths, cwd), steps, _seconds(since), everyones, stat=stat)
        )

    def undo(
        self,
        paths: StrPath | Sequence[StrPath] = (),
        *,
        agent: str | None = None,
        session: int | None = None,
        steps: int | None = None,
        since: units.Duration | None = None,
        everyones: bool = False,
        dry_run: bool = False,
        cwd: StrPath | None = None,
    ) -> copies.UndoResult:
        """Put back what a session changed, or drop a draft. Undoing the session `undo` takes that back.

        What is `skipped` raises nothing.
        """
        return self._ask(
            requests.Undo(
                agent, session, *_places(paths, cwd), steps, _seconds(since), everyones, dry_run=dry_run
            )
        )

    def accept(
        self,
        paths: StrPath | Sequence[StrPath] = (),
        *,
        agent: str | None = None,
        session: int | None = None,
        remotes: Sequence[str] = (),
        ours: StrPath | Sequence[StrPath] = (),
        theirs: StrPath | Sequence[StrPath] = (),
        markers: bool = False,
        dry_run: bool = False,
        cwd: StrPath | None = None,
    ) -> copies.AcceptResult:
        """Take a draft's work, or a withheld file or remote by name. `conflicts` raise nothing.

        `ours`, `theirs` and `markers` settle them. `complete` is false if any work stays behind.
        """
        request = requests.Accept(
            agent,
            session,
            *_places(paths, cwd),
            remotes=list(remotes),
            ours=_places(ours, cwd)[1],
            theirs=_places(theirs, cwd)[1],
            markers=markers,
            dry_run=dry_run,
        )
        return self._ask(request)

    def review(
        self, agent: str | None = None, *, session: int | None = None, cwd: StrPath | None = None
    ) -> copies.ReviewResult:
        """What a session made, changed and deleted, with the `risks` among it."""
        return self._ask(requests.Review(agent, session, *_places((), cwd)))

    def checkpoints(
        self, agent: str | None = None, *, cwd: StrPath | None = None
    ) -> list[copies.CheckpointInfo]:
        """The sessions that `diff` and `undo` can name, and the drafts, oldest first. Those of `cwd` lead."""
        return self._ask(requests.Checkpoints(agent, None, _places((), cwd)[0] if cwd else ""))["checkpoints"]

    def steps(self, session: int, *, agent: str | None = None) -> copies.CheckpointsResult:
        """A session's `checkpoints`, and its `steps`, oldest first."""
        return self._ask(requests.Checkpoints(agent, session))


def _seconds(since: units.Duration | None) -> int | None:
    return None if since is None else units.parse_duration(since)


def _places(paths: StrPath | Sequence[StrPath], cwd: StrPath | None) -> tuple[str, list[str]]:
    """Relative paths start at `cwd`."""
    here = os.path.realpath(absolute(cwd or "."))
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    return here, [absolute(path and os.path.join(here, os.path.expanduser(path))) for path in given]
