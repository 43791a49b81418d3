"""Renewing a running session's credentials, and revoking spent ones, without ever waiting for an issuer."""

import functools
import time
from collections.abc import Callable

from agentuser.errors import Error
from agentuser.linux import loop
from agentuser.model import secrets
from agentuser.model.secrets import Credential, Secret, Token
from agentuser.protocol.wire import Done
from agentuser.running.live import LiveSession
from agentuser.store import tokens
from agentuser.tokens import renewer
from agentuser.tokens.jobs import BackgroundJob

_LONGEST_PAUSE = 60  # seconds between tries, which start at 2 and double
_REVOKING = 0  # in place of a token's id


class Renewals:
    def __init__(self, session: LiveSession, changed: Callable[[], None]) -> None:
        self._session, self._changed = session, changed
        self._jobs: dict[int, BackgroundJob[Done]] = {}  # by the token's id
        self._secrets: dict[int, Secret] = {}
        self._failures: dict[int, tuple[int, float]] = {}  # how many in a row, and when to try again
        self._has_spent = False  # a token has ended, and its credential is yet to be dropped
        self._must_revoke = False  # and to be revoked at its source first

    def update(self, held: list[tuple[Token, Secret, Credential | None]]) -> float | None:
        """Start what is due. Returns the wall-clock time of the next renewal, for the caller to wake at."""
        ctx, now, renewals, timers = self._session.ctx, loop.now(), [], []
        for token, secret, credential in held:
            due = secrets.renewal(token, credential)
            if self._secrets.get(token.id, secret)._replace(rotated="") != secret._replace(rotated=""):
                self._failures.pop(token.id, None)  # the owner has stored it anew
            self._secrets[token.id] = secret
            if job := self._jobs.get(token.id):
                if job.deadline > now:
                    timers.append(job.deadline)
                elif token.id not in self._failures:
                    self._fail(token.id, job.late())
            elif due is None or due > time.time():
                self._failures.pop(token.id, None)
                renewals += [due] if due else []
            elif (retry := self._failures.get(token.id, (0, 0))[1]) > now:
                timers.append(retry)
            else:
                self._watch(token.id, job := renewer.start_renewal(ctx, token, secret))
                timers.append(job.deadline)
        if timers:
            self._session.loop.call_in(min(timers) - now, self._wake)
        if _REVOKING not in self._jobs:
            self._has_spent |= self._has_ended(held)
            if self._has_spent and self._session.try_write(self._drop_spent, retry=self._wake):
                self._has_spent = False
                if self._must_revoke:
                    self._watch(_REVOKING, renewer.start_revoking(ctx))
        return min(renewals, default=None)

    def _drop_spent(self) -> None:
        self._must_revoke = bool(tokens.drop_spent(self._session.ctx.store))

    def _wake(self) -> None:
        """A timer of its own: the loop keeps one time for each callback, and `_changed` has one already."""
        self._changed()

    def patience(self, token: Token, secret: Secret) -> int:
        """How long a request should wait for a credential that is missing."""
        return 0 if token.id in self._failures else secret.timeout + 1

    def wait(self, awaited: list[Token]) -> None:
        for token in awaited:
            if (job := self._jobs.get(token.id)) and job.answered():
                self._collect(token.id)

    def close(self) -> None:
        """The jobs go on alone, so that a refresh token on its way is still stored."""
        for job in self._jobs.values():
            self._session.loop.unwatch(job.channel.fileno())
            job.channel.close()

    def _has_ended(self, held: list[tuple[Token, Secret, Credential | None]]) -> bool:
        ended = self._secrets.keys() - {token.id for token, _, _ in held} - self._jobs.keys()
        for token in ended:
            del self._secrets[token]
        return bool(ended)

    def _watch(self, key: int, job: BackgroundJob[Done]) -> None:
        self._jobs[key] = job
        self._session.loop.watch(job.channel.fileno(), functools.partial(self._answered, key))

    def _answered(self, key: int) -> None:
        self._collect(key)
        self._changed()

    def _collect(self, key: int) -> None:
        job = self._jobs.pop(key)
        self._session.loop.unwatch(job.channel.fileno())
        try:
            job.result()
            self._failures.pop(key, None)
        except Error as error:
            if key == _REVOKING:
                self._session.ctx.notice(*renewer.not_revoked(error))
            else:
                self._fail(key, error)

    def _fail(self, token: int, error: Error) -> None:
        session, secret = self._session, self._secrets[token]
        count = self._failures.get(token, (0, 0))[0] + 1
        self._failures[token] = count, loop.now() + min(2**count, _LONGEST_PAUSE)
        if count == 1:
            error = renewer.failed(secret, error)
            session.ctx.notice(f"{error.message}; it is tried again", error.hint)
            session.ctx.record(session.agent.name, "token.renew", {"secret": secret.name}, error.message)
