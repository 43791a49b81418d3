"""list, show, ps and log."""

import json
from collections.abc import Sequence
from typing import Annotated

import typer

from agentuser.cli import output
from agentuser.cli.options import AgentName, AnyAgent, Json, NameArgument, OwnerName
from agentuser.model import hosts, units
from agentuser.model.names import DEFAULT_AGENT
from agentuser.model.ports import PortPair
from agentuser.protocol import results


def register(app: typer.Typer) -> None:
    app.command("list")(list_agents)
    for command in (show, ps, log):
        app.command()(command)


def list_agents(owner: OwnerName = None, as_json: Json = False) -> None:
    """List your agents; for root, everyone's."""
    agents = output.client(owner).agents()
    header = ("name", "owner", "user", "grants", "hosts", "tokens", "sessions", "expires")
    rows = [
        (
            a["name"],
            a["owner"],
            a["user"],
            len(a["grants"]),
            len(a["net"]),
            len(a["tokens"]),
            len(a["sessions"]),
            output.time_left(a["expires"]),
        )
        for a in agents
    ]
    output.emit({"agents": agents}, as_json, lambda _: output.table(header, rows, "no agents yet"))


def show(
    name: NameArgument = None,
    agent: AgentName = DEFAULT_AGENT,
    toml: Annotated[bool, typer.Option("--toml", help="Print it as a file for `agentuser apply`.")] = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Show an agent and all that it can reach."""
    result = output.client(owner).show(name or agent)
    if toml:
        from agentuser.model import fleet  # slow to load

        print(fleet.to_toml([result]), end="")
    else:
        output.emit(result, as_json, _print_agent)


def _print_agent(agent: results.ShowResult) -> None:
    def given(kind: str) -> list[tuple[str, str]]:
        items = (item for item in agent.get("from_profiles", []) if item["kind"] == kind)
        return [(item["name"], f"from the profile {item['profile']}") for item in items]

    facts = [
        ("agent", agent["name"]),
        ("owner", agent["owner"]),
        ("user", f"{agent['user']} (uid {agent['uid']})"),
    ]
    facts += [("home", agent["home"]), ("expires", output.time_left(agent["expires"]))]
    output.table((), facts + [("profiles", ", ".join(agent["profiles"]))] * bool(agent["profiles"]))
    paths = [(g["path"], g["rights"], _path_remarks(g)) for g in agent["grants"]]
    _section("Paths", sorted(paths + [(deny["path"], "closed", " ") for deny in agent["denies"]]))
    _section(
        "Hosts",
        [
            (item["host"], _remarks(["local"] * item["local"], item["expires"], item["session"]))
            for item in agent["net"]
        ]
        + given("host"),
    )
    if agent["published"] or given("port"):
        _section(
            "Published ports",
            [
                (
                    str(PortPair(item["port"], item["session_port"]).written),
                    _remarks([], None, item["session"]),
                )
                for item in agent["published"]
            ]
            + given("port"),
        )
    if agent["tokens"]:
        from agentuser.cli import tokens  # slow to load

        output.line("Tokens:")
        tokens.table(agent["tokens"], "  ")
    if given("token"):
        _section("Tokens, when you have the key", given("token"))
    if agent["sessions"]:
        _section(
            "Sessions", [(s["id"], output.local_time(s["started"]), s["command"]) for s in agent["sessions"]]
        )
    if agent["pending"]:
        _section("Pending", [(text,) for item in agent["pending"] for text in (item["reason"], item["hint"])])


def _section(title: str, rows: Sequence[Sequence[object]]) -> None:
    output.line(f"{title}:" if rows else f"{title}: none")
    output.table((), rows, indent="  ")


def _path_remarks(grant: results.GrantInfo) -> str:
    flags = {
        "include-private": grant["include_private"],
        "traverse": grant["traverse"],
        "inherit": grant["inherit"],
        "sensitive": grant["sensitive"],
    }
    options = [flag for flag, is_set in flags.items() if is_set]
    options += [f"unprotect {path}" for path in grant["unprotect"]]
    return _remarks(options, grant["expires"], grant["session"], grant["stale"])


def _remarks(options: list[str], expires: str | None, session: int | None, stale: bool = False) -> str:
    remarks = options + [f"expires {output.time_left(expires)}"] * bool(expires)
    remarks += [f"for session {session}"] * bool(session)
    remarks += ["moved, deleted or replaced"] * stale
    return ", ".join(remarks) or " "


def ps(agent: AnyAgent = None, owner: OwnerName = None, as_json: Json = False) -> None:
    """Show each agent's processes, with their CPU and memory."""
    agents = output.client(owner).ps(agent)
    rows = [
        (
            one["name"],
            one["owner"],
            p["pid"],
            f"{p['cpu_percent']}%",
            units.show_size(p["memory"]),
            "  " * depth + _command(p),
        )
        for one in agents
        for depth, p in _tree(one["processes"])
    ]
    header = ("agent", "owner", "pid", "cpu", "memory", "command")

    def show(_: object) -> None:
        output.table(header, rows, "no agent is running")
        for one in agents:
            for session in (session for session in one["sessions"] if session["output"]):
                output.line(f"session {session['id']} of {one['name']} writes to {session['output']}")

    output.emit({"agents": agents}, as_json, show)


def _command(process: results.Process) -> str:
    is_ours = process["name"] == "agentuser-init"
    return "(session)" if is_ours else " ".join(process["command"])[:200] or process["name"]


def _tree(processes: list[results.Process]) -> list[tuple[int, results.Process]]:
    children: dict[int | None, list[results.Process]] = {}
    pids = {process["pid"] for process in processes}
    for process in reversed(processes):
        children.setdefault(process["ppid"] if process["ppid"] in pids else None, []).append(process)
    ordered, stack = [], [(0, process) for process in children.get(None, [])]
    while stack:
        ordered.append(entry := stack.pop())
        stack += [(min(entry[0] + 1, 20), child) for child in children.get(entry[1]["pid"], [])]
    return ordered


def log(
    agent: AnyAgent = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", metavar="N", min=1, help="How many of the latest records.")
    ] = 100,
    denied: Annotated[bool, typer.Option("--denied", help="Only what was refused.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing; with --json, a record a line.")
    ] = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Show changes, sessions and connections, oldest first."""
    client = output.client(owner)
    if follow:
        for record in client.follow_log(agent, limit=limit, denied=denied):
            output.line(json.dumps(record) if as_json else "  ".join(_columns(record)))
        return
    records = client.log(agent, limit=limit, denied=denied)
    header = ("time", "who", "agent", "action", "what", "result")
    output.emit(
        {"records": records},
        as_json,
        lambda _: output.table(header, map(_columns, records), "the log is empty"),
    )


def _columns(record: results.LogRecord) -> tuple[str, ...]:
    if record["kind"] == "change":
        who, result = record["actor"], record["result"]
        what = " ".join(key if value is True else f"{key}={value}" for key, value in record["detail"].items())
    else:
        who, result = (
            record["owner"],
            record["result"] + (f" ({record['count']} times)" if record["count"] > 1 else ""),
        )
        what = hosts.join(record["host"], record["port"]) + f" {record['detail']}".rstrip()
        if record["sent"] or record["received"]:
            what += f" sent {units.show_size(record['sent'])}, received {units.show_size(record['received'])}"
    return output.local_time(record["time"]), who, record["agent"], record["action"], what, result
