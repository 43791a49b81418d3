"""OAuth 2 access tokens, from client credentials or a refresh token (RFC 6749, 4.4 and 6)."""

import json
import time
from base64 import b64encode
from urllib.parse import quote, urlencode

from agentuser.errors import Error, usage
from agentuser.model import secrets, units
from agentuser.tokens import web
from agentuser.tokens.order import Minted, MintOrder


def check(order: MintOrder) -> tuple[str, str]:
    """The client's secret and the refresh token; either may be empty."""
    pair = (order.value, "") if order.issuer == "oauth-client" else ("", order.value)
    if order.issuer == "oauth-refresh" and order.value.lstrip().startswith("{"):
        try:
            given = json.loads(order.value)
            pair = given.get("client_secret", ""), given["refresh_token"]
        except (ValueError, KeyError, RecursionError):
            pair = ("", "")
        if not (pair[1] and all(isinstance(part, str) for part in pair)):
            raise usage(
                "the value is JSON, but not the expected object",
                'write it as {"refresh_token": "...", "client_secret": "..."}',
            )
    for part in filter(None, pair):
        if fault := secrets.header_fault(part, secrets.BEARER):
            raise usage(f"the value {fault}", "give only the client secret or the refresh token")
    return pair


def mint(order: MintOrder) -> Minted:
    client_secret, refresh_token = check(order)
    refresh_token = refresh_token and (order.rotated or refresh_token)
    settings, url, headers = order.settings, order.settings["token_url"], {}
    form: dict[str, str] = {key: settings[key] for key in ("scope", "audience") if key in settings}
    form["grant_type"] = "refresh_token" if refresh_token else "client_credentials"
    form["refresh_token"] = refresh_token
    # A space becomes %20, which every server decodes; Authlib does not decode '+'.
    basic = b64encode(f"{quote(settings['client_id'], '')}:{quote(client_secret, '')}".encode()).decode()
    if client_secret and settings.get("client_auth") != "post":
        headers["Authorization"] = f"Basic {basic}"
    else:
        form |= {"client_id": settings["client_id"], "client_secret": client_secret}

    started = time.time()
    body = urlencode({key: text for key, text in form.items() if text}).encode()
    status, reply = web.call("POST", url, headers, body)
    if refresh_token:
        order.rotated = web.token_in(reply, "refresh_token") or order.rotated
    if status != 200 or "error" in reply:  # GitHub reports errors with 200
        stale = reply.get("error") == "invalid_grant" and refresh_token
        hint = "sign in again, and add the secret again with the new refresh token"
        hint = hint if stale else "check --token-url, --client-id, --client-auth, --scope and the secret"
        said = (reply.get(key) for key in ("error", "error_description"))
        reason = ": ".join(text for text in said if isinstance(text, str) and text)
        raise web.refusal(url, status, reason, [client_secret, refresh_token, basic], hint)
    token = web.token_in(reply, "access_token")
    seconds = str(reply.get("expires_in", order.lifetime)).partition(".")[0]  # some servers send a string
    if not (token and seconds.isascii() and seconds.isdigit() and len(seconds) < 20):
        raise Error(
            f"{web.host(url)} did not answer with an access token and its lifetime", "check --token-url"
        )
    longest = order.lifetime if "lifetime" in settings else units.LONGEST
    return Minted(token, started + min(int(seconds), longest))
