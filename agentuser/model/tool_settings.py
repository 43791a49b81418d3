"""Copying the settings of package managers: only what is known to be harmless, and works in a session."""

import re
from typing import TYPE_CHECKING, Any

from agentuser.model import credentials
from agentuser.model.toolchains import LeftOutCredential

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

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
# A setting comes along if its value is a switch, a small number or an address, or if its name has one of
# these words. Any other may be a key under a name that we do not know.
_PLAIN = r"""(?i)true|false|yes|no|on|off|auto|never|always|null|\{\}|\[\]|[|>]|\d{1,3}|[\w+]+://\S*|direct"""
_HARMLESS = """
    access after age allow approved args audit author before binary build builds channel channels color
    concurrency constraint default dependencies dependency depth deprecation directory editor engine exclude
    extra features flags format gates global goflags goinsecure gonoproxy gonosumcheck gonosumdb goos goarch
    goprivate goproxy gosumdb gotoolchain govcs hoist host hosts ignore include index jobs level license
    linker links lockfile loglevel maxtimeout mintimeout mirror mode name newer omit package packages
    pattern platform policy preference prefix prerelease priority progress protocol python registry replace
    resolution retries retry runner rustdocflags rustflags save scope scopes script scripts shell sockets
    solver source strategy tag target timeout trusted type upgrade url urls version
"""
_FREE_TABLES = ("alias", "profile", "tools", "user")  # of cargo, mise and jj, whose text the owner makes up
# The elements that say where packages come from: Maven's, and on the last line NuGet's.
_ELEMENTS = """
    settings offline pluginGroups pluginGroup activeProfiles activeProfile mirrors mirror id name url layout
    mirrorOf mirrorOfLayouts blocked profiles profile activation activeByDefault jdk os family arch property
    value file exists missing repositories repository pluginRepositories pluginRepository releases snapshots
    enabled updatePolicy checksumPolicy
    configuration packageSources disabledPackageSources packageSourceMapping packageSource package add clear
"""
_ELEMENTS_FOR_OUTSIDE = ("localRepository", "proxies", "interactiveMode")  # left out without a word
_ASSIGNMENT = r"""[ \t]*(?:-[ \t]+)?["']?((?:[^\s="']*[^\s=:"'])?)["']?[ \t]*[=: \t][ \t]*(.*)"""


class SettingsCleaner:
    """Cleans one file after another, and gathers the credentials that it left out and the CA files named."""

    def __init__(self, home: str) -> None:
        self._home = home
        self.left_out: list[LeftOutCredential] = []
        self.authorities: list[str] = []  # each a path, or PEM
        self.unread: list[tuple[str, str]] = []  # each file that could not be parsed, and why
        self.unknown: dict[str, list[str]] = {}  # by source, the settings that may be keys and were left out

    def value(self, source: str, text: str, for_npm: bool = False) -> str:
        """A setting's value, without the logins and keys in its URLs."""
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
        if (bare := credentials.without_keys_in_urls(cleaned)) != cleaned:
            self.unknown.setdefault(source, []).append("a key in a URL")
        return bare

    def lines(self, source: str, text: str, for_npm: bool = False) -> str:
        """Clean an ini, YAML or similar file. What is indented beneath a setting stays or goes with it."""
        kept, dropped_at, above = [], None, ""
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
            # An item of a list, or a value's further line, belongs to the setting above.
            is_item = bool(above) and (
                bare.startswith("- ") or (indent and not re.search(r"=|:(\s|$)", bare))
            )
            above = above if is_item else name
            stays = self._stays(name, value) and not credentials.found_in(line)
            stays = stays and (bare[0] == "[" or self._is_known(source, above, bare if is_item else value))
            dropped_at = None if stays else indent
            kept += [line + "\n"] * stays
        return "".join(kept)

    def table(self, source: str, raw: bytes, ending: str, only: tuple[str, ...] = ()) -> str:
        """Clean a .toml or a .json file. With `only`, keep just those of its tables."""
        from agentuser.model import settings_files  # most owners have no such file

        try:
            table = settings_files.parse(ending, raw)
        except ValueError as error:
            self.unread.append((source, str(error)))
            return ""
        wanted = {key: value for key, value in table.items() if key in only or not only}
        return settings_files.render(ending, self._cleaned(source, wanted))

    def xml(self, source: str, raw: bytes) -> str:
        from xml.etree import ElementTree  # most owners have no such file

        try:
            root = ElementTree.fromstring(raw)
            self._clean_element(source, root)
        except (ElementTree.ParseError, ValueError, LookupError, RecursionError):
            self.unread.append((source, "it is not valid XML"))
            return ""
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode") + "\n"

    def _clean_element(self, source: str, element: "Element") -> bool:
        """Whether it stays. It loses its namespace, which Maven does not need."""
        tag = element.tag = element.tag.rpartition("}")[2]
        element.text, element.tail = self.value(source, (element.text or "").strip()), None
        element.attrib = {k: self.value(source, v) for k, v in element.attrib.items() if "}" not in k}
        is_clean = not any(map(credentials.found_in, (element.text, *element.attrib.values())))
        if is_clean and tag in _ELEMENTS.split():
            element[:] = [inner for inner in element if self._clean_element(source, inner)]
            return True
        if (element.text or len(element) or element.attrib) and tag not in _ELEMENTS_FOR_OUTSIDE:
            self.unknown.setdefault(source, []).append(tag)
        element.clear()
        return False

    def _cleaned(self, source: str, item: Any, name: str = "", is_free: bool = False) -> Any:
        if isinstance(item, dict):
            inner = {
                k: self._cleaned(source, v, f"{name}.{k}".lstrip("."), is_free or k in _FREE_TABLES)
                for k, v in item.items()
                if self._stays(k, str(v), type(v) is dict)
            }
            return {key: value for key, value in inner.items() if value not in (None, {}) or item[key] == {}}
        if isinstance(item, list):
            return [
                value
                for value in (self._cleaned(source, one, name, is_free) for one in item)
                if value is not None
            ]
        if isinstance(item, str) and credentials.found_in(item := self.value(source, item)):
            return None
        if name.startswith("env."):  # cargo gives these to every build, under any name
            self.unknown.setdefault(source, []).append(name)
            return None
        return item if is_free or self._is_known(source, name, str(item)) else None

    def _is_known(self, source: str, name: str, value: str) -> bool:
        values = [one for one in re.split(r"""[\s,"']+""", value.removeprefix("- ")) if one]
        last = re.split(r"[:.]", name)[-1]
        is_listed = any(word in _HARMLESS.split() for word in credentials.words_of(last))
        is_known = is_listed and not credentials.is_named_as_one(last)
        if all(
            re.fullmatch(_PLAIN, one) or (is_known and not credentials.looks_random(one)) for one in values
        ):
            return True
        self.unknown.setdefault(source, []).append(name)
        return False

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
    """The certificates in a PEM file, without any private key that lies beside them."""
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


# Where systems keep the certificates that they trust: Debian and Arch, Fedora, SUSE, Alpine.
CA_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
