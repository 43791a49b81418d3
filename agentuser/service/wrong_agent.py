"""Saying so when a change goes to the default agent, in a folder that has an agent of its own."""

from agentuser.agents import folder
from agentuser.context import Context
from agentuser.model import names
from agentuser.quoting import quote
from agentuser.service.request_table import RequestTraits


def warn(ctx: Context, request: object, traits: RequestTraits) -> None:
    fields = dict(vars(request))
    if fields.pop("agent") != names.DEFAULT_AGENT:
        return
    command, *arguments = traits.command
    words = [quote(str(fields.pop(name))) for name in arguments]
    for name, value in fields.items():
        option = "--" + name.replace("_", "-")
        if name == "ttl" and value:
            words += [option, f"{value}s" if value % 60 else f"{value // 60}m"]
        elif isinstance(value, list):
            words += [word for item in value for word in (option, quote(item))]
        elif value != getattr(type(request), name) and name not in ("dry_run", "ahead"):
            words.append(option)
    found = folder.likeliest(ctx, folder.own(ctx))
    outcome = "is as it was" if traits.takes_away else "did not get this"
    for agent in found:
        ctx.notice(
            f"this was for the agent default; this folder's agent, {agent.name}, {outcome}",
            " ".join(
                ["for that one: agentuser", command, "-a", "." if len(found) == 1 else agent.name, *words]
            ),
        )
