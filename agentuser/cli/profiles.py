"""`profile list` and `profile show`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from agentuser import layout
from agentuser.api import ProfileInfo
from agentuser.cli import output
from agentuser.cli.options import Json, OwnerName
from agentuser.quoting import quote


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="See the profiles that `run --profile` takes.", no_args_is_help=True)
    group.command("list")(list_profiles)
    group.command()(show)
    app.add_typer(group, name="profile")


def list_profiles(owner: OwnerName = None, as_json: Json = False) -> None:
    """List the built-in profiles, the host's and your own."""
    found = output.client(owner).profiles()
    rows = [(one["name"], _origin(one["source"]), one["error"] or one["description"]) for one in found]
    output.emit({"profiles": found}, as_json, lambda _: output.table(("name", "from", "description"), rows))


def show(
    name: Annotated[str, typer.Argument(metavar="NAME", show_default=False)],
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Show all that a profile gives, with what it includes."""
    output.emit(output.client(owner).profile(name), as_json, _print)


def _origin(source: str) -> str:
    if source.startswith(layout.DATA_DIR + "/"):
        return "built in"
    return "host" if source.startswith(layout.CONFIG_DIR + "/") else "yours" if source else "(broken)"


def _print(found: ProfileInfo) -> None:
    def joined(items: Sequence[object]) -> list[str]:
        return [" ".join(map(str, items))] if items else []

    sections = {
        "file": [found["source"]],
        "includes": joined(found["include"]),
        "command": joined([quote(word) for word in found["command"]]),
        "hosts": found["hosts"],
        "publishes": joined(found["publish"])
        + [f"{port}, until it has a key or ~/{name}" for name, port in found["login_ports"].items()],
        "tokens": [f"for {' or '.join(key['env'])}, at {', '.join(key['hosts'])}" for key in found["keys"]],
        "programs": joined(found["programs"]),
        "may grant rx": list(found["folders"])
        + [
            f"{p}, with {key}" for key, more in found["companions"].items() for p in more.values() if p != key
        ],
        "sets": [f"{name}={value}" for name, value in found["env"].items()],
        "writes": [f"~/{name}" for name in found["files"]],
        "copies": [f"~/{name}" for name in found["copy"]]
        + [f"~/{name}: only {', '.join(keys)}" for name, keys in found["settings"].items()]
        + [f"~/{name}: its MCP servers, without keys" for name in found["mcp"]],
        "enforces": [f"~/{name}: {', '.join(keys)}" for name, keys in found["enforce"].items()],
        "may go to": joined([endpoint["name"] for endpoint in found["endpoints"]])
        + [f"the providers in ~/{name}" for name in found["providers"]],
        "passes on": joined(found["pass_env"]),
        "speaks ACP as": found["acp"],
        "briefs it in": [f"~/{name}" for name in found["instructions"]],
        "allows": ["nested sandboxes"] * found["nested"]
        + ["the GPUs"] * found["gpu"]
        + ["containers"] * found["containers"]
        + ["signing commits"] * found["sign"]
        + ["reading every file"] * found["read_all"],
    }
    output.line(": ".join(filter(None, (found["name"], found["description"]))))
    for title, lines in sections.items():
        for number, text in enumerate(lines):
            output.line(f"  {'' if number else title:14}{text}")
