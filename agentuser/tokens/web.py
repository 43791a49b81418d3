"""One HTTPS request to an issuer's server. Redirects are not followed: they would take the secret along."""

import encodings.idna  # noqa: F401  (socket imports it late, when Python's own files may be out of reach)
import http.client
import json
import re
import urllib.request
from typing import Any
from urllib.parse import urlsplit

from agentuser import __version__
from agentuser.errors import Error

_MAX_REPLY = 8 << 20  # GitHub describes each repository in full


def call(
    method: str, url: str, headers: dict[str, str], body: bytes | None = None
) -> tuple[int, dict[str, Any]]:
    """The status, and the reply if that is a JSON object."""
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler(),
        urllib.request.HTTPHandler(),
        urllib.request.HTTPSHandler(),
    ):
        opener.add_handler(handler)
    headers = {"Accept": "application/json", "User-Agent": f"agentuser/{__version__}", **headers}
    try:
        with opener.open(urllib.request.Request(url, body, headers, method=method)) as response:
            status, raw = response.status, response.read(_MAX_REPLY)
    except (http.client.HTTPException, ValueError):
        raise Error(f"{host(url)} gave no complete HTTP reply", "check the issuer's URL") from None
    except OSError as error:
        reason = getattr(error, "reason", None) or error
        reason = getattr(reason, "verify_message", None) or getattr(reason, "strerror", None) or reason
        raise Error(f"cannot reach {host(url)}: {reason}", "check the issuer's URL and the network") from None
    try:
        reply = json.loads(raw)
    except (ValueError, RecursionError):
        reply = None
    return status, reply if isinstance(reply, dict) else {}


def host(url: str) -> str:
    return urlsplit(url).netloc


def refusal(url: str, status: int, reason: object, sent: list[str], hint: str) -> Error:
    """Quotes the server's reason, less anything secret that it was sent."""
    text = reason if isinstance(reason, str) else ""
    for secret in filter(None, sent):
        text = text.replace(secret, "***")
    return Error(f"{host(url)} answered {status}" + (f" ({text[:200]})" if text else ""), hint)


def token_in(reply: dict[str, Any], key: str) -> str:
    """The reply's token, or nothing if it has none that fits in a header."""
    value = reply.get(key)
    return value if isinstance(value, str) and re.fullmatch(r"[!-~]([ -~]*[!-~])?", value) else ""
