"""`agentuser net`."""

from typing import Annotated

import typer

from agentuser.cli import output
from agentuser.cli.options import AcceptExposure, AgentName, DryRun, Json, OwnerName, Ttl
from agentuser.model.names import DEFAULT_AGENT, agent_option
from agentuser.model.ports import PortPair
from agentuser.protocol import results
from agentuser.quoting import quote

Host = Annotated[str, typer.Argument(metavar="HOST[:PORT]", help="A host, a pattern or a URL.")]
Port = Annotated[
    str,
    typer.Argument(metavar="[HOST_PORT:]PORT", help="The agent's server's port, and yours if that differs."),
]
Local = Annotated[bool, typer.Option("--local", help="Let the name lead to a private or loopback address.")]

commands = typer.Typer(
    help="Grant hosts and publish ports. A new agent has no network.", no_args_is_help=True
)


def register(app: typer.Typer) -> None:
    app.add_typer(commands, name="net")


@commands.command()
def allow(
    host: Host,
    ttl: Ttl = None,
    local: Local = False,
    accept_exposure: AcceptExposure = False,
    dry_run: DryRun = False,
    agent: AgentName = DEFAULT_AGENT,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Let the agent connect to a host.

    Give a name (for ports 80 and 443), name:port, '*.domain', address:port, CIDR:port, localhost:port,
    a URL, or '*' for the whole public internet.
    """
    result = output.client(owner).net_allow(
        host, agent=agent, ttl=ttl, local=local, accept_exposure=accept_exposure, dry_run=dry_run
    )
    reach = "the whole public internet" if result["host"] == "*" else result["host"]
    reach += " on ports 80 and 443" if ":" not in result["host"] and result["host"] != "*" else ""
    reach += ", at local addresses too" if result["local"] else ""
    verb = "can already" if not result["changed"] else "would be able to" if dry_run else "can now"
    output.emit(
        result, as_json, lambda _: output.line(f"{result['agent']} {verb} reach {reach}{_expiry(result)}")
    )


@commands.command()
def revoke(
    host: Host,
    dry_run: DryRun = False,
    agent: AgentName = DEFAULT_AGENT,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Drop a host grant and close its connections."""
    result = output.client(owner).net_revoke(host, agent=agent, dry_run=dry_run)
    done = f"{'would revoke' if dry_run else 'revoked'} {result['host']} from {result['agent']}"
    text = done if result["changed"] else f"{result['agent']} has no grant for {result['host']}"
    output.emit(result, as_json, lambda _: output.line(text))
    option = agent_option(agent)
    for secret in result["tokens"] if not as_json else ():
        output.say(
            f"{result['agent']} still reaches it with the token {secret}",
            f"agentuser token revoke{option} {secret}",
        )
    if result["remaining"] and not as_json:
        output.say(
            f"{result['agent']} still has {', '.join(result['remaining'])}",
            f"agentuser net revoke{option} {quote(result['remaining'][0])}",
        )


@commands.command()
def publish(
    port: Port,
    accept_exposure: AcceptExposure = False,
    dry_run: DryRun = False,
    agent: AgentName = DEFAULT_AGENT,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Make the agent's server reachable on this machine's loopback."""
    result = output.client(owner).publish(port, agent=agent, accept_exposure=accept_exposure, dry_run=dry_run)
    verb = "is already" if not result["changed"] else "would be" if dry_run else "is now"
    text = f"port {result['session_port']} of {result['agent']} {verb} at http://localhost:{result['port']}"
    text += " while a session runs"
    output.emit(result, as_json, lambda _: output.line(text))


@commands.command()
def unpublish(
    port: Port,
    dry_run: DryRun = False,
    agent: AgentName = DEFAULT_AGENT,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Close a published port and its connections."""
    result = output.client(owner).unpublish(port, agent=agent, dry_run=dry_run)
    state = "was not published" if not result["changed"] else "would be closed" if dry_run else "is closed"
    output.emit(result, as_json, lambda _: output.line(f"port {result['port']} of {result['agent']} {state}"))


@commands.command("list")
def list_hosts(agent: AgentName = DEFAULT_AGENT, owner: OwnerName = None, as_json: Json = False) -> None:
    """List the hosts that the agent may reach, and its published ports."""
    result = output.client(owner).net_list(agent=agent)
    rows = [(item["host"], "granted" + ", local" * item["local"] + _expiry(item)) for item in result["net"]]
    rows += [
        (f"port {PortPair(item['port'], item['session_port']).written}", "published")
        for item in result["published"]
    ]
    rows += [(host, f"token {token['secret']}") for token in result["tokens"] for host in token["hosts"]]
    rows += [
        ("port " * (item["kind"] == "port") + item["name"], f"profile {item['profile']}")
        for item in result["from_profiles"]
    ]
    output.emit(
        result, as_json, lambda _: output.table(("host", "how"), rows, f"{result['agent']} has no network")
    )


def print_why(result: results.WhyHostResult) -> None:
    expiry = _expiry(result["grant"]) if result["grant"] else ""
    output.line(f"{'allowed' if result['allowed'] else 'refused'}: {result['reason']}{expiry}")
    if last := result["last"]:
        output.line(f"last attempt: {output.local_time(last['time'])}, {last['result']}")
    if result["hint"]:
        output.line(f"to allow it: {result['hint']}")


def _expiry(grant: results.NetGrantInfo) -> str:
    return f" (expires {output.time_left(grant['expires'])})" if grant["expires"] else ""
