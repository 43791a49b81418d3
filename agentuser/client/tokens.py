"""The methods of `agentuser.api.Client` for secrets, tokens and exposure."""

from collections.abc import Mapping, Sequence

from agentuser.client.profile_methods import ProfileMethods
from agentuser.model import issuers, secrets, units
from agentuser.protocol import requests, results


class TokenMethods(ProfileMethods):
    def secret_add(
        self,
        name: str,
        value: str = "",
        *,
        hosts: Sequence[str] = (),
        local: bool = False,
        env: str | None = None,
        header: str = "bearer",
        username: str | None = None,
        issuer: str | None = None,
        settings: Mapping[str, str | Sequence[str]] | None = None,
        dry_run: bool = False,
    ) -> results.SecretAddResult:
        """Store a secret for `hosts`, or replace the one of that name. Returns `changed` and `secret`.

        `header` is `bearer`, `basic` or a header's name. `env` is the variable in which an agent finds
        its token. `issuer` is `fixed`, `command`, `oauth-client`, `oauth-refresh`, `github-app` or `ssh`;
        without it, a `command` setting means `command` and anything else `fixed`. docs/tokens.md lists
        each issuer's `settings`.
        """
        issuer = issuer or ("command" if (settings or {}).get("command") else secrets.FIXED)
        header = secrets.check_header(header)
        flat = {key: " ".join(_listed(words)) for key, words in (settings or {}).items()}
        # The service checks these again, but only after logging them, and a slip can put a key in one.
        return self._ask(
            requests.SecretAdd(
                name=name,
                value=secrets.check_value(value, issuer, header),
                hosts=secrets.check_hosts(_listed(hosts), issuer),
                local=local,
                variable=secrets.check_variable(env) if env else "",
                header=header,
                username=secrets.check_username(username or "", header),
                issuer=issuer,
                settings=issuers.check_settings(issuer, flat),
                dry_run=dry_run,
            )
        )

    def secret_list(self) -> results.SecretListResult:
        """The owner's `secrets`, without their values."""
        return self._ask(requests.SecretList())

    def secret_remove(self, name: str, *, dry_run: bool = False) -> results.SecretRemoveResult:
        """Erase a secret and revoke its tokens. Returns `changed`, and their agents as `revoked`."""
        return self._ask(requests.SecretRemove(name=name, dry_run=dry_run))

    def token_issue(
        self,
        secret: str,
        *,
        agent: str = "default",
        ttl: units.Duration | None = None,
        allow: Sequence[str] = (),
        reveal: bool = False,
        renew: bool = False,
        accept_exposure: bool = False,
        dry_run: bool = False,
    ) -> results.TokenIssueResult:
        """Give the agent a token for a secret, for 15 minutes or `ttl`. Returns `changed` and `token`.

        `allow` holds rules such as `GET /repos/me/*`. A token that is still valid with the same rules
        and `ttl` is left as it is. `renew` restarts its lifetime, and keeps its rules if none are given.
        With `reveal` the agent gets the issuer's real credential.
        """
        return self._ask(
            requests.TokenIssue(
                agent=agent,
                secret=secret,
                ttl=None if ttl is None else units.parse_duration(ttl),
                allow=_listed(allow),
                reveal=reveal,
                renew=renew,
                accept_exposure=accept_exposure,
                dry_run=dry_run,
            )
        )

    def token_list(self, *, agent: str | None = None) -> results.TokenListResult:
        """The `tokens` in force: one agent's, or those of all the owner's agents."""
        return self._ask(requests.TokenList(agent=agent))

    def token_revoke(
        self, secret: str, *, agent: str = "default", dry_run: bool = False
    ) -> results.TokenRevokeResult:
        """End the agent's tokens for a secret, in running sessions too. Returns `changed`."""
        return self._ask(requests.TokenRevoke(agent=agent, secret=secret, dry_run=dry_run))

    def exposure(self, *, agent: str = "default", files: bool = False) -> results.ExposureResult:
        """Since the agent's last reset: its `reads`, `revealed` secrets, `outlets` and `shared` paths.

        With `files`, also the granted files that it really opened.
        """
        found = self._ask(requests.Exposure(agent, files))
        outlets = {(outlet["kind"], outlet["name"]): outlet for outlet in found["outlets"]}
        for kind, name in ((item["kind"], item["name"]) for item in self._from_profiles(found["profiles"])):
            if kind != "token":  # which it has only while the owner has the key
                new: results.Outlet = {"kind": kind, "name": name, "sent": 0, "granted": True}
                outlets.setdefault((kind, name), new)["granted"] = True
        return {**found, "outlets": [outlet for _, outlet in sorted(outlets.items())]}


def _listed(words: str | Sequence[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)
