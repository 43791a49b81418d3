"""Saying so when a change goes to the default agent, in a folder that has an agent of its own."""

from agentuser.agents import folder
from agentuser.context import Context
from agentuser.model import names
from agentuser.protocol import requests
from agentuser.quoting import quote

# The command, and the fields that are its arguments.
_GIVING = {
    requests.GrantPath: ("grant", "path", "rights"),
    requests.NetAllow: ("net allow", "host"),
    requests.Publish: ("net publish", "port"),
    requests.TokenIssue: ("token issue", "secret"),
}
_TAKING = {
    requests.Deny: ("deny", "path"),
    requests.Revoke: ("revoke", "path"),
    requests.NetRevoke: ("net revoke", "host"),
    requests.Unpublish: ("net unpublish", "port"),
    requests.TokenRevoke: ("token revoke", "secret"),
    requests.Stop: ("stop",),
    requests.Reset: ("reset",),
}


def warn(ctx: Context, request: object) -> None:
    fields = dict(vars(request))
    form = next((words for kind, words in (_GIVING | _TAKING).items() if isinstance(request, kind)), None)
    if form is None or fields.pop("agent") != names.DEFAULT_AGENT:
        return
    command, *arguments = form
    words = [quote(str(fields.pop(name))) for name in arguments]
    for name, value in fields.items():
        option = "--no-inherit" if name == "inherit" else "--" + name.replace("_", "-")
        if name == "ttl" and value:
            words += [option, f"{value}s" if value % 60 else f"{value // 60}m"]
        elif isinstance(value, list):
            words += [word for item in value for word in (option, quote(item))]
        elif value != getattr(type(request), name) and name not in ("dry_run", "ahead"):
            words.append(option)
    found = folder.likeliest(ctx, folder.own(ctx))
    outcome = "did not get this" if type(request) in _GIVING else "is as it was"
    for agent in found:
        ctx.notice(
            f"this was for the agent default; this folder's agent, {agent.name}, {outcome}",
            " ".join(
                ["for that one: agentuser", command, "-a", "." if len(found) == 1 else agent.name, *words]
            ),
        )
