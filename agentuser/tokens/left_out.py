"""The credentials that were taken from the owner's tool settings: a token takes the place of each."""

from agentuser.errors import Error
from agentuser.model import hosts, names, secrets
from agentuser.model.hosts import Rule
from agentuser.model.secrets import Secret
from agentuser.protocol.requests import Run
from agentuser.quoting import quote
from agentuser.running.live import LiveSession
from agentuser.store import notices_shown, tokens

_MAX_LEFT_OUT = 100


def settings_with_tokens(session: LiveSession, request: Run) -> dict[str, str]:
    """The owner hears once of each credential for which the session has no token."""
    ctx, agent, settings = session.ctx, session.agent, dict(request.settings)
    held = tokens.session_tokens(ctx.store, agent.uid, session.record.id) if request.left_out else []
    usable = [(token, secret) for token, secret in held if secrets.is_swapped(token, secret)]
    for item in request.left_out[:_MAX_LEFT_OUT]:
        try:
            rule = hosts.parse(item.host)
        except Error:
            continue
        token = next((token for token, secret in usable[::-1] if _serves(secret, rule)), None)
        if token and item.file and not session.record.bare:
            settings[item.file] = f"{settings.get(item.file, '')}{item.line.replace('{}', token.value)}\n"
        elif not token and notices_shown.is_news(ctx.store, f"left out: {rule.text}"):
            name = names.slug(rule.host)[:40].strip("-")
            options = " --header basic --username USER" * (item.header == secrets.BASIC)
            ctx.notice(
                f"your settings come along, but not the credential for {rule.text} in {item.source}",
                f"to lend it: agentuser secret add {name} --host {quote(rule.text)}{options}, "
                f"then run with --token {name}",
            )
    return settings


def _serves(secret: Secret, wanted: Rule) -> bool:
    return any(rule.covers(wanted.host, wanted.port or 443) for rule in secrets.rules(secret))
