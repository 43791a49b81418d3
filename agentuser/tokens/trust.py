"""Making a session's programs trust its gateway, and find their tokens, with no set-up."""

import os

from agentuser.model import secrets
from agentuser.model.hosts import LOCALHOST
from agentuser.model.secrets import Secret, Token
from agentuser.model.tool_settings import CA_BUNDLES
from agentuser.running.files import SessionFiles

# For clients that bring their own roots: curl, uv and Go; requests and pip; the rest as named.
_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO")
_EXTRA_VARIABLES = ("NODE_EXTRA_CA_CERTS", "DENO_CERT")  # these add to the client's own roots
_BUNDLE, _EXTRA = "ca-bundle.pem", "ca.pem"


class Roots:
    """The system's roots, the owner's and the gateway's. In every session, since a token may come later."""

    def __init__(self, files: SessionFiles, environment: dict[str, str], owners: str) -> None:
        self._files, self._owners = files, owners.encode(errors="replace")
        self._environment, self._added = environment, ""
        self._system = next((os.path.realpath(p) for p in CA_BUNDLES if _has_content(p)), None)
        self._from_openssl = b"" if self._system else _openssls_roots()
        if self._system:
            files.overlay(self._system, _BUNDLE, b"")
        self._write()

    def add(self, certificates: str) -> None:
        if certificates != self._added:
            self._added = certificates
            self._write()

    def _write(self) -> None:
        system = _content(self._system) if self._system else self._from_openssl
        more = self._owners + self._added.encode(errors="replace")
        # Claude Code warns of an empty file, and one of the system's own changes nothing.
        self._files.write(_EXTRA, more or b"".join(system.partition(b"-----END CERTIFICATE-----\n")[:2]))
        self._files.write(_BUNDLE, system + b"\n" * bool(more) + more)
        if system or more:  # an empty bundle would take away the roots that a program brings along
            self._environment.update(dict.fromkeys(_EXTRA_VARIABLES, f"{self._files.inside}/{_EXTRA}"))
            self._environment.update(dict.fromkeys(_BUNDLE_VARIABLES, f"{self._files.inside}/{_BUNDLE}"))


def _has_content(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _openssls_roots() -> bytes:
    """Its own file, or else all in its folder, where each is named by its hash."""
    import ssl  # 16 ms, which few hosts need

    paths = ssl.get_default_verify_paths()
    if found := _content(paths.openssl_cafile):
        return found
    folder = paths.openssl_capath
    hashed = sorted(name for name in os.listdir(folder) if name[8:] == ".0") if os.path.isdir(folder) else []
    return b"\n".join(_content(f"{folder}/{name}") for name in hashed)


def git_config(held: list[tuple[Token, Secret]], folder: str) -> str:
    """git takes the first helper that answers, so tokens that are narrowed to a repository come first."""
    from agentuser.model import allow  # a launch without tokens does not need it

    narrow, wide = [], []
    for token, secret in sorted(
        held, key=lambda pair: (bool(pair[0].allow), pair[1].header != secrets.BASIC)
    ):
        repositories = [path for path in allow.folders(token.allow.splitlines()) if '"' not in path]
        for origin in _origins(secret):
            narrow += [_git_section(origin + path, token, secret, folder) for path in repositories]
            wide.append(_git_section(origin, token, secret, folder))
    return "".join(narrow + wide)


def _origins(secret: Secret) -> list[str]:
    found = []
    for rule in secrets.rules(secret):
        own = rule.host == LOCALHOST
        for host in (
            (LOCALHOST, "127.0.0.1", "[::1]")
            if own
            else [f"[{rule.host}]" if ":" in rule.host else rule.host]
        ):
            port = f":{rule.port}" if rule.port else ""
            found += [f"{scheme}://{host}{port}" for scheme in ("https", "http")[: 1 + own]]
    return found


def _git_section(url: str, token: Token, secret: Secret, folder: str) -> str:
    if secret.header == secrets.AUTO:  # a model's key
        return ""
    if secret.header not in (secrets.BEARER, secrets.BASIC):
        return "" if token.reveal else f'[http "{url}"]\n\textraHeader = {secret.header}: {token.value}\n'
    # The gateway puts in the real user name. A revealed password needs it here, and so is left to the agent.
    if token.reveal and secret.header == secrets.BASIC:
        return ""
    answer = f"echo username={secrets.GIT_USER}; echo password=$(cat {folder}/{secret.name})"
    return f'[credential "{url}"]\n\thelper = "!f() {{ if test $1 = get; then {answer}; fi; }}; f"\n'
