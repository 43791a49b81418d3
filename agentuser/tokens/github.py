"""GitHub App installation tokens, narrowed to repositories and permissions."""

import json
import time
from base64 import urlsafe_b64encode
from datetime import datetime
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from agentuser.errors import Error, usage
from agentuser.tokens import web
from agentuser.tokens.order import Minted, MintOrder

_LIFETIME = 3600  # of every installation token
_HINTS = {
    401: "check --app-id, the private key and this machine's clock",
    404: "install the app on these repositories, and check --installation",
    422: "the app's installation must have each --repo and each --permission",
}


def check(order: MintOrder) -> rsa.RSAPrivateKey:
    try:
        key = serialization.load_pem_private_key(order.value.encode(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, rsa.RSAPrivateKey):
        raise usage("the value is not an RSA private key", "give the .pem file from the app's settings page")
    return key


def mint(order: MintOrder) -> Minted:
    settings, started, jwt = order.settings, time.time(), _jwt(order)
    repos = settings["repos"].split()
    installation = settings.get("installation")
    installation = installation or _call(order, jwt, "GET", f"/repos/{repos[0]}/installation").get("id")
    if not str(installation).isdigit():
        raise Error(f"{web.host(_api(order))} did not name an installation", "check --api-url")
    body = {
        "repositories": [repo.partition("/")[2] for repo in repos],
        "permissions": dict(pair.split("=") for pair in settings["permissions"].split()),
    }
    reply = _call(order, jwt, "POST", f"/app/installations/{installation}/access_tokens", body)
    try:
        expires = datetime.fromisoformat(reply["expires_at"]).timestamp()
    except (KeyError, ValueError, TypeError):
        expires = None
    if expires is None or not (token := web.token_in(reply, "token")):
        raise Error(f"{web.host(_api(order))} did not answer with a token and its expiry", "check --api-url")
    return Minted(token, min(expires, started + _LIFETIME))


def revoke(order: MintOrder) -> None:
    _call(order, order.value, "DELETE", "/installation/token")


def _api(order: MintOrder) -> str:
    return order.settings.get("api_url", "https://api.github.com").rstrip("/")


def _call(order: MintOrder, bearer: str, method: str, path: str, body: object = None) -> dict[str, Any]:
    headers = {
        "Authorization": f"Bearer {bearer}",
        "Accept": "application/vnd.github+json",
        "Content-Type": "application/json",
        "X-GitHub-Api-Version": "2022-11-28",
    }
    url = _api(order) + path
    status, reply = web.call(method, url, headers, json.dumps(body).encode() if body else None)
    already_revoked = (method, status) == ("DELETE", 401)
    if status // 100 != 2 and not already_revoked:
        raise web.refusal(url, status, reply.get("message"), [bearer], _HINTS.get(status, "try again"))
    return reply


def _jwt(order: MintOrder) -> str:
    """GitHub takes at most ten minutes, and asks for a minute's allowance for clock drift."""
    now, app = int(time.time()), order.settings["app_id"]
    claims = {"iat": now - 60, "exp": now + 300, "iss": app}
    signed = b".".join(
        _encode(json.dumps(part).encode()) for part in ({"alg": "RS256", "typ": "JWT"}, claims)
    )
    signature = check(order).sign(signed, padding.PKCS1v15(), hashes.SHA256())
    return (signed + b"." + _encode(signature)).decode()


def _encode(raw: bytes) -> bytes:
    return urlsafe_b64encode(raw).rstrip(b"=")
