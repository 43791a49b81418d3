"""The network methods of `agentuser.api.Client`."""

from agentuser.client.profile_methods import ProfileMethods
from agentuser.model import hosts, ports, units
from agentuser.model.names import DEFAULT_AGENT
from agentuser.model.traffic import FORBIDDEN
from agentuser.protocol import requests, results


class NetMethods(ProfileMethods):
    """Hosts are parsed here as well as in the service, so that a pasted URL's password is never logged."""

    def net_allow(
        self,
        host: str,
        *,
        agent: str = DEFAULT_AGENT,
        ttl: units.Duration | None = None,
        local: bool = False,
        accept_exposure: bool = False,
        dry_run: bool = False,
    ) -> results.NetAllowResult:
        """Let the agent connect to `host`, in running sessions too.

        `host` is a name (ports 80 and 443), `name:port`, `*.domain`, an address or CIDR block with a
        port, `localhost:port`, `*` or a URL. With `local`, a name may lead to a private, link-local or
        loopback address. Repeating a call changes nothing, and does not extend its `ttl`.

        Returns `changed`, `agent`, `host` (in canonical form), `local`, `ttl` (seconds) and `expires`.
        """
        return self._ask(
            requests.NetAllow(
                agent=agent,
                host=hosts.parse(host, local).text,
                ttl=None if ttl is None else units.parse_duration(ttl),
                local=local,
                accept_exposure=accept_exposure,
                dry_run=dry_run,
            )
        )

    def net_revoke(
        self, host: str, *, agent: str = DEFAULT_AGENT, dry_run: bool = False
    ) -> results.NetRevokeResult:
        """Drop a host grant, and close the connections that no other grant covers.

        Returns `changed`, `agent`, `host`, and the grants (`remaining`) and `tokens` that still reach it.
        """
        return self._ask(requests.NetRevoke(agent=agent, host=hosts.parse(host).text, dry_run=dry_run))

    def publish(
        self,
        port: ports.Port,
        *,
        agent: str = DEFAULT_AGENT,
        accept_exposure: bool = False,
        dry_run: bool = False,
    ) -> results.PublishResult:
        """Make the agent's server on `port` reachable at that port of the host's loopback.

        "5174:5173" leads the host's 5174 to the session's 5173. Returns `changed`, `agent`, `port` and
        `session_port`.
        """
        return self._ask(requests.Publish(agent, ports.parse(port).written, accept_exposure, dry_run))

    def unpublish(
        self, port: ports.Port, *, agent: str = DEFAULT_AGENT, dry_run: bool = False
    ) -> results.UnpublishResult:
        """Close a published port and its connections. Returns `changed`, `agent` and `port`."""
        return self._ask(requests.Unpublish(agent=agent, port=ports.parse(port).host, dry_run=dry_run))

    def net_list(self, *, agent: str = DEFAULT_AGENT) -> results.NetListResult:
        """Its hosts (`net`), `published` ports and `tokens`, and what each run gets `from_profiles`."""
        found = self._ask(requests.NetList(agent))
        given = [item for item in self._from_profiles(found["profiles"]) if item["kind"] != "token"]
        return {**found, "from_profiles": given}

    def why_host(self, host: str, *, agent: str | None = DEFAULT_AGENT) -> results.WhyHostResult:
        """Whether the agent may connect to `HOST[:PORT]` (443 by default), and why.

        Returns `agent`, `host`, `port`, `allowed`, `reason`, `hint` (the command that would allow it),
        the `grant` or `token` that allows it, and `last`: the `time` and `result` of the latest attempt.
        """
        found = self._ask(requests.WhyHost(agent=agent, host=hosts.join(*hosts.parse_target(host))))
        is_open = not (found["allowed"] or found["reason"].endswith(FORBIDDEN))
        for item in self._from_profiles(found["profiles"]) if is_open else ():
            if item["kind"] == "host" and hosts.parse(item["name"]).covers(found["host"], found["port"]):
                reason = f"the profile {item['profile']} gives {item['name']} to every run"
                return {**found, "allowed": True, "hint": "", "reason": reason}
        return found
