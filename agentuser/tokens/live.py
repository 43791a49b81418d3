"""A running session's tokens: its files and variables, its gateway's settings, and renewals on time."""

import os
import time
from functools import partial
from typing import TYPE_CHECKING

from agentuser.agents import exposure
from agentuser.model import secrets
from agentuser.model.hosts import Rule
from agentuser.model.secrets import Credential, Secret, Token
from agentuser.network.live import Network
from agentuser.protocol.gateway import OpenHosts, SshKey, SwappedToken, SwapSettings
from agentuser.running.live import LiveSession
from agentuser.store import tokens, traffic
from agentuser.tokens import trust
from agentuser.tokens.requests import RunKeys

if TYPE_CHECKING:
    from agentuser.tokens.renewals import Renewals

Held = tuple[Token, Secret, Credential | None]

_FOLDER = "tokens"
_SSH_SOCKET = "ssh-agent"
_REMEMBERED = 32  # ended tokens whose hosts still answer, to say why
_CA_CHECK = 3600  # the gateway renews its CA when it is configured


class Tokens:
    def __init__(
        self, session: LiveSession, network: Network | None, run_keys: RunKeys, authorities: str
    ) -> None:
        self._session, self._network, self._run_keys = session, network, run_keys
        self._started = False
        self._swapped: dict[int, tuple[Token, Secret]] = {}  # by the token's id, ended ones too
        self._held: list[Held] = []
        self._files: dict[str, str] = {}
        self._renewals: Renewals | None = None  # None for as long as the session has had no token
        self._ssh_served = False
        files = session.files
        files.make_folder(_FOLDER)
        session.environment["AGENTUSER_TOKENS"] = f"{files.inside}/{_FOLDER}"
        if network:
            self._roots = trust.Roots(files, session.environment, authorities)
            session.environment["SSH_AUTH_SOCK"] = f"{files.inside}/{_SSH_SOCKET}"

    def refresh(self) -> None:
        session, starting = self._session, not self._started
        self._started = True
        pairs = self._usable(starting)
        if self._renewals is None:
            if not pairs:
                return
            from agentuser.tokens.renewals import Renewals  # a launch without tokens does not need it

            self._renewals = Renewals(session, self.refresh)
        held = self._with_credentials(pairs)
        wake = self._renewals.update(held)
        if starting:  # nothing runs yet, and the gateway cannot hold back a client that reads a file
            self._renewals.wait(
                [token for token, secret, has in held if not (has or secrets.is_swapped(token, secret))]
            )
            held = self._with_credentials(pairs)
            wake = self._renewals.update(held)
        if self._network and self._network.alive:
            self._configure(self._network, self._renewals, held)
        self._held = held
        for name in self._files.keys() - {secret.name for _, secret, _ in held}:
            self._remove_file(name)
        self._write_when_applied()
        ends = [token.expires for token, _, _ in held] + [has.expires for _, _, has in held if has]
        session.loop.call_at(min(filter(None, [*ends, wake, time.time() + _CA_CHECK])), self.refresh)

    def close(self) -> None:
        self._session.loop.call_at(None, self.refresh)
        self._held = []  # an answer that the gateway still owes must reveal nothing
        if self._renewals:
            self._renewals.close()

    def _usable(self, starting: bool) -> list[tuple[Token, Secret]]:
        session = self._session
        pairs = [
            (token, secret)
            for token, secret in tokens.session_tokens(
                session.ctx.store, session.agent.uid, session.record.id
            )
            if not session.has_lost("secret", secret.name)
            and (secret.session or not session.has_lost("stored secret", secret.name))
        ]
        if self._network:
            return pairs
        if starting and (lost := [secret.name for token, secret in pairs if not token.reveal]):
            session.ctx.notice(
                f"a --bare session has no gateway, so it cannot use the token for {', '.join(lost)}"
            )
        return [(token, secret) for token, secret in pairs if token.reveal]

    def _with_credentials(self, pairs: list[tuple[Token, Secret]]) -> list[Held]:
        store = self._session.ctx.store
        pairs = [(token, s._replace(value=self._run_keys.get(s.id, s.value))) for token, s in pairs]
        return [(token, secret, tokens.credential(store, token, secret)) for token, secret in pairs]

    def _remove_file(self, name: str) -> None:
        self._session.files.remove(f"{_FOLDER}/{name}")
        del self._files[name]

    def _write_when_applied(self) -> None:
        """A token's file appears only once the gateway knows the token."""
        self._session.network_applied.then(self._write_files)

    def _write_files(self) -> None:
        """Where a secret has two tokens, the one for this run comes last, and wins."""
        session, held, contents = self._session, self._held, {}
        starting = not session.is_supervised
        if self._network and self._network.alive:
            self._roots.add(self._network.certificates)
        for token, secret, credential in held:
            if secret.issuer == secrets.SSH:
                contents[secret.name] = session.environment["SSH_AUTH_SOCK"]
            elif not token.reveal:
                contents[secret.name] = token.value
            elif credential:
                record = partial(exposure.record_reveal, session.ctx.store, session.agent, secret.name)
                if session.try_write(record, retry=self._write_when_applied):
                    contents[secret.name] = credential.value
            if starting and secret.env and secret.name in contents:
                session.environment[secret.env] = contents[secret.name]
        for name in self._files.keys() - contents.keys():
            self._remove_file(name)
        for name, text in contents.items() - self._files.items():
            session.files.write(f"{_FOLDER}/{name}", os.fsencode(text))
        self._files = contents
        for_git = {secret.name: (token, secret) for token, secret, _ in held if secret.issuer != secrets.SSH}
        text = trust.git_config(list(for_git.values()), session.environment["AGENTUSER_TOKENS"])
        session.files.write_part("gitconfig", "tokens", text)

    def _configure(self, network: Network, renewals: "Renewals", held: list[Held]) -> None:
        outlets = [
            (rule, secrets.outlet(secret.name)) for _, secret, _ in held for rule in secrets.rules(secret)
        ]
        unchecked = self._unchecked(held)
        permits, keys = [], []
        for token, secret, credential in held:
            if secrets.is_swapped(token, secret):
                self._swapped[token.id] = token, secret
                permits.append(
                    _permit(
                        token, secret, credential, secrets.rules(secret), renewals.patience(token, secret)
                    )
                )
            elif credential and secret.issuer == secrets.SSH:
                expires = min(credential.expires, token.expires or credential.expires)
                keys.append(SshKey(secret.name, credential.value, expires))
        # An ended token's hosts lead only to the gateway, which says why. They never get in a grant's way.
        live = {permit.token for permit in permits}
        for token, secret in list(self._swapped.values())[-_REMEMBERED:]:
            if token.value not in live:
                rules = [
                    r
                    for r in secrets.rules(secret)
                    if not any(_overlap(r, other) for other, _, _ in unchecked)
                ]
                others = [rule for rule, _ in outlets]
                outlets += [
                    (Rule(r.host, r.port), secrets.outlet(secret.name))
                    for r in rules
                    if not any(_within(r, o) for o in others)
                ]
                revoked = token.expires is None or token.expires > time.time()
                permits.insert(0, _permit(token, secret, None, rules, 0, revoked))
        settings = SwapSettings(permits, keys, unchecked)
        listeners = [self._session.files.listen(_SSH_SOCKET)] if keys and not self._ssh_served else []
        self._ssh_served |= bool(keys)
        try:
            network.intercept(outlets, settings, [listener.fileno() for listener in listeners])
        finally:
            for listener in listeners:
                listener.close()

    def _unchecked(self, held: list[Held]) -> OpenHosts:
        """Where the agent may send anything, without a token."""
        session = self._session
        found = [
            (grant.rule, traffic.host_outlet(grant.rule), grant.expires)
            for grant in traffic.net_grants(session.ctx.store, session.agent.uid)
            if grant.session in (None, session.record.id) and not session.has_lost("host", grant.rule.text)
        ]
        for token, secret, _ in held:
            if not secrets.is_swapped(token, secret):
                found += [
                    (rule, secrets.outlet(secret.name), token.expires) for rule in secrets.rules(secret)
                ]
        return found


def _permit(
    token: Token,
    secret: Secret,
    credential: Credential | None,
    rules: list[Rule],
    patience: int,
    revoked: bool = False,
) -> SwappedToken:
    return SwappedToken(
        name=secret.name,
        token=token.value,
        hosts=rules,
        allow=token.allow.splitlines(),
        header=secret.header,
        username=secret.username,
        expires=token.expires,
        revoked=revoked,
        credential=credential.value if credential else "",
        good_until=credential.good_until if credential else 0,
        patience=patience,
    )


def _overlap(one: Rule, other: Rule) -> bool:
    return (one.matches(other.host) or other.matches(one.host)) and any(
        port in other.ports for port in one.ports
    )


def _within(one: Rule, other: Rule) -> bool:
    return all(other.covers(one.host, port) for port in one.ports)
