"""Options that several commands share."""

from typing import Annotated

import typer

AgentName = Annotated[
    str,
    typer.Option(
        "--agent",
        "-a",
        envvar="AGENTUSER_AGENT",
        metavar="NAME",
        help="The agent to act on; . is this folder's.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
OwnerName = Annotated[
    str | None, typer.Option("--owner", metavar="USER", help="Act for this user (root only).")
]
Ttl = Annotated[
    str | None, typer.Option("--ttl", metavar="D", help="Expire after this long: 15m, 1h30m, 7d.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")]
AcceptExposure = Annotated[
    bool,
    typer.Option("--accept-exposure", help="Allow an agent both sensitive files and a way to send them."),
]
AnyAgent = Annotated[
    str | None,
    typer.Option(
        "--agent", "-a", envvar="AGENTUSER_AGENT", metavar="NAME", help="Only this agent.", show_default=False
    ),
]
NameArgument = Annotated[
    str | None, typer.Argument(metavar="[NAME]", help="The agent, in place of -a.", show_default=False)
]
