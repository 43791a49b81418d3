"""Taking credentials, and what works only outside, from the settings of package managers."""

import re
from typing import Any

from agentuser.errors import Error
from agentuser.model import credentials
from agentuser.model.toolchains import LeftOutCredential

NPMRC, NETRC = ".npmrc", ".netrc"

# Parts of a setting's name, in lower case and without - and _.
_CREDENTIAL = (
    "token",
    "passw",
    "secret",
    "authident",
    "apikey",
    "credential",
    "keyring",
    "clientcert",
    "sslcert",
)
_CREDENTIAL_NAMES = ("auth", "username", "key", "keyfile", "certfile", "otp", "sslkey")
_AUTHORITY_NAMES = ("cafile", "cert", "ca", "ca[]", "cainfo", "httpscafilepath", "sslverify", "sslcacert")
_OUTSIDE_NAMES = ("prefix", "userconfig", "globalconfig", "rustcwrapper")
_PLACES = ("cache", "store", "dirs", "tmp", "log", "target", "global", "gopath", "gobin")
_NPM_REGISTRY = "registry.npmjs.org"
_CONDA_TOKEN = r"://[^/\s]+/t/[\w-]+/"
_ASSIGNMENT = r"""[ \t]*(?:-[ \t]+)?["']?((?:[^\s="']*[^\s=:"'])?)["']?[ \t]*[=: \t][ \t]*(.*)"""


class SettingsCleaner:
    """Gathers, over all that it cleans, the credentials left out and the authorities named."""

    def __init__(self, home: str) -> None:
        self._home = home
        self.left_out: list[LeftOutCredential] = []
        self.authorities: list[str] = []  # each a path, or PEM

    def value(self, source: str, text: str, for_npm: bool = False) -> str:
        """Without the logins in its URLs."""
        cleaned = credentials.without_logins(text)
        for url in re.findall(r"https?://[^\s\"',]+", text) if cleaned != text else ():
            if (bare := credentials.without_logins(url)) != url:
                place = bare.partition("://")[2]
                if for_npm:
                    self._npm_login(source, f"//{place.rstrip('/')}/", "basic")
                else:
                    host = place.partition("/")[0]
                    line = f"machine {re.sub(r':[0-9]+$', '', host)} login token password {{}}"
                    self.left_out.append(LeftOutCredential(source, host, "basic", NETRC, line))
        return cleaned

    def lines(self, source: str, text: str, for_npm: bool = False) -> str:
        """For ini, YAML and the like. What is indented beneath a setting goes with it."""
        kept, dropped_at = [], None
        for line in text.removeprefix("\ufeff").splitlines():
            indent, bare = len(line) - len(line.lstrip()), line.strip()
            if (
                not bare
                or bare[0] in "#;"
                or (dropped_at is not None and indent > dropped_at and not for_npm)
            ):
                continue
            name, value = _split(line)
            if for_npm and _word(name) in ("authtoken", "auth", "password"):
                place = name.rpartition(":")[0] or f"//{_npm_registry(text)}/"
                self._npm_login(source, place, "bearer" if _word(name) == "authtoken" else "basic")
            line = self.value(source, line, for_npm)
            stays = self._stays(name, value) and not _holds_one(line)
            dropped_at = None if stays else indent
            kept += [line + "\n"] * stays
        return "".join(kept)

    def toml(self, source: str, text: str, only: tuple[str, ...] = ()) -> str:
        """Most files have nothing to take out, and are then not parsed."""
        plain = "".join(f"{line}\n" for line in text.splitlines() if line.strip()[:1] not in ("", "#"))
        if not only and "{" not in plain and SettingsCleaner(self._home).lines(source, text) == plain:
            return plain
        from agentuser.model import tomlfile

        try:
            table = tomlfile.parse(text.encode(errors="replace"), source)
        except Error:
            return ""
        return tomlfile.render(
            self._cleaned(source, {k: v for k, v in table.items() if k in only or not only})
        )

    def _cleaned(self, source: str, item: Any) -> Any:
        if isinstance(item, dict):
            inner = {
                k: self._cleaned(source, v)
                for k, v in item.items()
                if self._stays(k, str(v), type(v) is dict)
            }
            return {key: value for key, value in inner.items() if value is not None}
        if isinstance(item, list):
            return [value for value in (self._cleaned(source, one) for one in item) if value is not None]
        if isinstance(item, str):
            return None if credentials.found_in(item := self.value(source, item)) else item
        return item

    def _stays(self, name: str, value: str, is_table: bool = False) -> bool:
        word = _word(name)
        if word in _CREDENTIAL_NAMES or any(part in word for part in _CREDENTIAL):
            return False
        if is_table:
            return "proxy" not in word
        if word in _AUTHORITY_NAMES and (
            value.strip("\"'").startswith(("/", "~", "-----")) or word == "ca[]"
        ):
            self.authorities.append(value.strip("\"'").replace("\\n", "\n"))
            return False
        is_place = any(part in word for part in _PLACES) and (self._home in value or value.startswith("/"))
        return not (is_place or word in _OUTSIDE_NAMES or ("proxy" in word and word != "goproxy"))

    def _npm_login(self, source: str, place: str, header: str) -> None:
        """The gateway sends the secret in its own header, however the token came."""
        host = place.removeprefix("//").partition("/")[0]
        self.left_out.append(LeftOutCredential(source, host, header, NPMRC, f"{place}:_authToken={{}}"))


def certificates(text: str) -> list[str]:
    """Those of a PEM file, without any key that lies beside them."""
    begin, end = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
    bodies = (part.partition(end) for part in text.split(begin)[1:])
    return [
        begin + body.replace("\r", "") + end + "\n" for body, ended, _ in bodies if ended and "-" not in body
    ]


def _split(line: str) -> tuple[str, str]:
    match = re.match(_ASSIGNMENT, line + " ")
    return (match[1], match[2].strip()) if match else ("", line.strip())


def _word(name: str) -> str:
    """The last part of a name such as //host/:_authToken or registry.token. A URL or a heading has none."""
    if name.startswith("[") or ("://" in name and not name.startswith("//")):
        return ""
    return re.split(r"[:.]", name)[-1].lower().replace("-", "").replace("_", "")


def _npm_registry(text: str) -> str:
    named = [value for name, value in map(_split, text.splitlines()) if name == "registry"]
    place = credentials.without_logins(named[-1]).strip("\"'").partition("://")[2] if named else ""
    return place.rstrip("/") or _NPM_REGISTRY


def _holds_one(line: str) -> bool:
    return credentials.found_in(line) or ("/t/" in line and bool(re.search(_CONDA_TOKEN, line)))


# Where systems keep the certificates that they trust.


# Debian and Arch, Fedora, SUSE, Alpine.
CA_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
