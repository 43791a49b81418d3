"""The commands `secret`, `token` and `exposure`."""

import getpass
import os
import shlex
import shutil
import sys
from typing import Annotated, Any

import typer

from agentuser.cli import output
from agentuser.cli.options import AcceptExposure, AgentName, DryRun, Json, OwnerName, Ttl
from agentuser.errors import usage
from agentuser.model import issuers, names, secrets, units
from agentuser.protocol import results
from agentuser.quoting import quote

secret_app = typer.Typer(help="Store credentials that agents use and never see.", no_args_is_help=True)
token_app = typer.Typer(help="Let an agent use a secret for a short time.", no_args_is_help=True)

SecretName = Annotated[str, typer.Argument(metavar="SECRET", help="The secret's name.")]


def register(app: typer.Typer) -> None:
    app.add_typer(secret_app, name="secret")
    app.add_typer(token_app, name="token")
    app.command()(exposure)


def _setting(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text)


# Extra arguments are taken here because the parser's complaint would print them, and one may be the value.
@secret_app.command("add", context_settings={"allow_extra_args": True})
def add_secret(
    context: typer.Context,
    name: SecretName,
    hosts: Annotated[
        list[str] | None,
        typer.Option("--host", metavar="HOST[:PORT]", help="Where it may be sent; repeatable."),
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="The hosts may be on the local network.")] = False,
    env: Annotated[
        str | None, typer.Option(metavar="VAR", help="The variable for the agent's token.")
    ] = None,
    header: Annotated[
        str, typer.Option(metavar="H", help="bearer, basic, or a name such as x-api-key.")
    ] = "bearer",
    username: Annotated[
        str | None, typer.Option(metavar="NAME", help="The user, for --header basic.")
    ] = None,
    issuer: Annotated[str | None, _setting("--issuer", "KIND", ", ".join(issuers.KINDS) + ".")] = None,
    command: Annotated[str, _setting("--command", "CMD", "Run this as you; it prints the credential.")] = "",
    token_url: Annotated[str, _setting("--token-url", "URL", "OAuth: the token endpoint.")] = "",
    client_id: Annotated[str, _setting("--client-id", "ID", "OAuth: the client.")] = "",
    client_auth: Annotated[str, _setting("--client-auth", "HOW", "OAuth: basic (default) or post.")] = "",
    scope: Annotated[list[str] | None, _setting("--scope", "SCOPE", "OAuth: a scope; repeatable.")] = None,
    audience: Annotated[str, _setting("--audience", "API", "OAuth: the audience, if needed.")] = "",
    app_id: Annotated[str, _setting("--app-id", "ID", "GitHub App: its app or client ID.")] = "",
    repos: Annotated[list[str] | None, _setting("--repo", "OWNER/NAME", "GitHub App: repeatable.")] = None,
    permissions: Annotated[
        list[str] | None,
        _setting("--permission", "NAME=LEVEL", "GitHub App: like contents=write; repeatable."),
    ] = None,
    installation: Annotated[str, _setting("--installation", "ID", "GitHub App: looked up if left out.")] = "",
    api_url: Annotated[str, _setting("--api-url", "URL", "GitHub App: an Enterprise Server's API.")] = "",
    principals: Annotated[list[str] | None, _setting("--principal", "NAME", "SSH: repeatable.")] = None,
    lifetime: Annotated[str, _setting("--lifetime", "D", "Use each credential for at most this long.")] = "",
    timeout: Annotated[str, _setting("--timeout", "D", "How long the issuer may take (15s).")] = "",
    dry_run: DryRun = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Store a secret, or replace it. The value is read from stdin or a hidden prompt."""
    if context.args:
        raise usage("the value cannot be an argument, which other users can see", "pass it on stdin")
    issuer = issuer or ("command" if command else secrets.FIXED)
    settings = {
        "command": command if owner else _located(command),
        "token_url": token_url,
        "client_id": client_id,
        "client_auth": client_auth,
        "scope": " ".join(scope or ()),
        "audience": audience,
        "app_id": app_id,
        "repos": " ".join(repos or ()),
        "permissions": " ".join(permissions or ()),
        "installation": installation,
        "api_url": api_url,
        "principals": " ".join(principals or ()),
        "lifetime": lifetime,
        "timeout": timeout,
    }
    settings = issuers.check_settings(issuer, settings)  # before anyone types a value in vain
    hosts = secrets.check_hosts(hosts or [], issuer)
    wanted = issuers.KINDS[issuer].value
    value = _read_value(wanted, names.check_name(name, "secret")) if wanted else ""
    result = output.client(owner).secret_add(
        name,
        value,
        hosts=hosts,
        local=local,
        env=env,
        header=header,
        username=username,
        issuer=issuer,
        settings=settings,
        dry_run=dry_run,
    )
    where = f" for {', '.join(result['secret']['hosts'])}" if result["secret"]["hosts"] else ""
    _report(result, as_json, dry_run, ("stored", "store"), f"secret {name}{where}", "is already stored")


def _read_value(wanted: str, name: str) -> str:
    if sys.stdin is not None and not sys.stdin.isatty():
        return os.fsdecode(sys.stdin.buffer.read(secrets.MAX_VALUE + 3))
    if sys.stdin is None or wanted.endswith("key"):
        raise usage(f"the {wanted} is read from stdin", "add: < FILE")
    try:
        return getpass.getpass(f"{wanted.capitalize()} for {name} (hidden): ")
    except EOFError:
        return ""


def _located(command: str) -> str:
    """With the program's full path, since the issuer has neither this PATH nor this folder."""
    program, space, rest = command.strip().partition(" ")
    path = shutil.which(program) if program else None
    return shlex.quote(os.path.abspath(path)) + space + rest if path else command


@secret_app.command("list")
def list_secrets(owner: OwnerName = None, as_json: Json = False) -> None:
    """List secrets, without their values."""

    def show(result: results.SecretListResult) -> None:
        rows = [
            (secret["name"], secret["issuer"], secret["header"], secret["env"], ",".join(secret["hosts"]))
            for secret in result["secrets"]
        ]
        output.table(("secret", "issuer", "header", "variable", "hosts"), rows, "no secrets")

    output.emit(output.client(owner).secret_list(), as_json, show)


@secret_app.command("remove")
def remove_secret(
    name: SecretName, dry_run: DryRun = False, owner: OwnerName = None, as_json: Json = False
) -> None:
    """Erase a secret, and revoke its tokens."""
    result = output.client(owner).secret_remove(name, dry_run=dry_run)
    tokens = f" and the tokens of {', '.join(result['revoked'])}" if result["revoked"] else ""
    _report(result, as_json, dry_run, ("removed", "remove"), f"secret {name}{tokens}", "does not exist")


@token_app.command("issue")
def issue_token(
    secret: SecretName,
    agent: AgentName = names.DEFAULT_AGENT,
    ttl: Ttl = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="'METHOD /path/*'", help="Allow only such requests; repeatable."),
    ] = None,
    reveal: Annotated[
        bool, typer.Option("--reveal", help="Give the agent the issuer's real short-lived credential.")
    ] = False,
    renew: Annotated[
        bool, typer.Option("--renew", help="Restart a valid token's lifetime, keeping its rules.")
    ] = False,
    accept_exposure: AcceptExposure = False,
    dry_run: DryRun = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Give an agent a token for a secret, for 15 minutes unless --ttl says otherwise."""
    result = output.client(owner).token_issue(
        secret,
        agent=agent,
        ttl=ttl,
        allow=allow or (),
        reveal=reveal,
        renew=renew,
        accept_exposure=accept_exposure,
        dry_run=dry_run,
    )

    def show(result: results.TokenIssueResult) -> None:
        token = result["token"]
        name = result["token"]["agent"]
        expiry = f"it expires {output.time_left(token['expires'])}"
        if not result["changed"]:
            output.line(f"{name} already has this token for {secret}; {expiry} (--renew restarts that)")
            return
        output.line(f"{'would issue' if dry_run else 'issued'} a token for {secret} to {name}; {expiry}")
        hosts = ", ".join(token["hosts"])
        if token["issuer"] == secrets.SSH:
            output.line(f"  it allows logins at {hosts}; ssh finds it by itself")
            return
        if token["reveal"]:
            output.line("  it is the real credential, which the agent can copy")
        else:
            output.line(f"  it allows {', '.join(token['allow']) or 'any request'} at {hosts}")
        places = [f"${place}" for place in (token["env"], f"AGENTUSER_TOKENS/{secret}") if place]
        output.line(f"  a session finds it in {' and '.join(places)}")

    output.emit(result, as_json, show)


@token_app.command("list")
def list_tokens(
    agent: Annotated[
        str | None,
        typer.Option("--agent", "-a", envvar="AGENTUSER_AGENT", metavar="NAME", help="Only this agent's."),
    ] = None,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """List the tokens in force."""
    output.emit(output.client(owner).token_list(agent=agent), as_json, lambda result: table(result["tokens"]))


def table(tokens: list[results.TokenInfo], indent: str = "") -> None:
    rows = [
        (
            token["agent"],
            token["secret"],
            output.time_left(token["expires"]) if token["expires"] else "with its run",
            ",".join(token["hosts"]),
            "all (revealed)" if token["reveal"] else ", ".join(token["allow"]) or "all",
        )
        for token in tokens
    ]
    output.table(("agent", "secret", "expires", "hosts", "allows"), rows, "no tokens", indent)


@token_app.command("revoke")
def revoke_token(
    secret: SecretName,
    agent: AgentName = names.DEFAULT_AGENT,
    dry_run: DryRun = False,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """End an agent's token at once, in running sessions too."""
    result = output.client(owner).token_revoke(secret, agent=agent, dry_run=dry_run)
    _report(
        result,
        as_json,
        dry_run,
        ("revoked", "revoke"),
        f"{result['agent']}'s token for {secret}",
        "does not exist",
    )


def _report(
    result: results.Changed, as_json: bool, dry_run: bool, verb: tuple[str, str], what: str, same: str
) -> None:
    done = f"would {verb[1]}" if dry_run else verb[0]
    text = f"{done} {what}" if result["changed"] else f"{what} {same}"
    output.emit(result, as_json, lambda _: output.line(text))


def exposure(
    files: Annotated[
        bool, typer.Option("--files", help="List the granted files that it really opened.")
    ] = False,
    agent: AgentName = names.DEFAULT_AGENT,
    owner: OwnerName = None,
    as_json: Json = False,
) -> None:
    """Show all that an agent could read, and everywhere it could send, since its last reset."""
    output.emit(
        output.client(owner).exposure(agent=agent, files=files),
        as_json,
        _show_opened if files else _show_exposure,
    )


_GAPS = {
    "unchecked": "not all were checked: under --bare, --nested, --traverse or read-all, or without fanotify",
    "earlier": "it had sessions of which there is no record",
    "full": "the record reached its limit of 8 MiB, or its disk was full",
}


def _show_opened(result: results.ExposureResult) -> None:
    opened = result["files"]
    output.line(f"{result['agent']} opened these granted files since its last reset:")
    empty = "none" if opened["complete"] else "none on record"
    output.table((), [(path,) for path in opened["paths"]], empty, "  ")
    for gap in opened["gaps"]:
        output.line(f"It may have opened others, since {_GAPS[gap]}.")


def _show_exposure(result: results.ExposureResult) -> None:
    def granted(item: results.ExposedPath | results.RevealedSecret | results.Outlet) -> str:
        return "granted" if item["granted"] else "no longer granted"

    def status(item: results.ExposedPath | results.RevealedSecret) -> str:
        if item["since"] is None:
            return "granted, no session yet"
        return f"{granted(item)}, first {output.local_time(item['since'])}"

    def sent(outlet: results.Outlet) -> str:
        return "not counted" if outlet["sent"] is None else f"{units.show_size(outlet['sent'])} sent"

    agent = result["agent"]
    reads = [
        (read["path"], ("sensitive, " if read["sensitive"] else "") + status(read))
        for read in result["reads"]
    ]
    reads += [(f"the credential of {item['secret']}", status(item)) for item in result["revealed"]]
    outlets = [
        (outlet["kind"], outlet["name"], sent(outlet), granted(outlet)) for outlet in result["outlets"]
    ]
    shared = [
        (item["path"], item["agent"], "written by " + " and ".join(item["writers"]))
        for item in result["shared"]
    ]
    for title, rows, empty in (
        (f"{result['agent']} could read, besides its home and the system folders:", reads, "nothing"),
        ("It could send to:", outlets, "nowhere"),
        ("It shares with other agents:", shared, "nothing"),
    ):
        output.line(title)
        output.table((), rows, empty, "  ")
    if result["sensitive"]:
        output.line(f"It may know sensitive data. To make it forget: agentuser reset -a {quote(agent)}")
