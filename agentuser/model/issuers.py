"""The kinds of issuer, and the settings that each takes."""

import re
from typing import NamedTuple

from agentuser.errors import usage
from agentuser.model import tomlfile, units


class Kind(NamedTuple):
    value: str  # what the owner hands over; empty if nothing
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    shared: bool = True  # one credential serves all tokens of the secret
    revocable: bool = False
    revealable: bool = True


_OAUTH = ("token_url", "client_id"), ("scope", "audience", "client_auth", "lifetime", "timeout")

KINDS = {
    "fixed": Kind("value", revealable=False),
    "command": Kind("", ("command",), ("lifetime", "timeout")),
    # Shared, because many servers withdraw the previous access token at each refresh.
    "oauth-client": Kind("client secret", *_OAUTH),
    "oauth-refresh": Kind("refresh token", *_OAUTH),
    "github-app": Kind(
        "private key",
        ("app_id", "repos", "permissions"),
        ("installation", "api_url", "timeout"),
        shared=False,
        revocable=True,
    ),
    "ssh": Kind("CA's private key", ("principals",), ("timeout",), shared=False, revealable=False),
}

_MAX_TIMEOUT = 300
_WORD = r"[A-Za-z0-9_.-]+"
# setting: (the form of each of its words, an example)
_FORMS = {
    "app_id": (_WORD, "123456"),
    "installation": ("[0-9]+", "7654321"),
    "repos": (rf"[A-Za-z0-9_-]+/(?!\.+$){_WORD}", "my-org/my-repo"),
    "permissions": ("[a-z_]+=(read|write|admin)", "contents=write"),
    "principals": (r"[^\s,*?]+", "deploy"),
    "client_auth": ("basic|post", "post"),
}
_LISTS = ("repos", "permissions", "principals")


def flag(setting: str) -> str:
    return "--" + (setting.removesuffix("s") if setting in _LISTS else setting).replace("_", "-")


def kind_of(issuer: str) -> Kind:
    if issuer not in KINDS:
        raise usage(f"unknown issuer '{issuer[:60]}'", tomlfile.nearest(issuer, KINDS))
    return KINDS[issuer]


def check_settings(issuer: str, given: dict[str, str]) -> dict[str, str]:
    """The settings in the one form in which they are stored and compared."""
    kind = kind_of(issuer)
    settings = {key: text.strip() for key, text in sorted(given.items()) if text.strip()}
    for key in settings:
        if key not in kind.required + kind.optional:
            takers = [name for name, other in KINDS.items() if key in other.required + other.optional]
            known = {setting for other in KINDS.values() for setting in other.required + other.optional}
            hint = "it goes with --issuer " + " or ".join(takers) if takers else tomlfile.nearest(key, known)
            raise usage(f"the issuer {issuer} does not take {flag(key[:60])}", hint)
    if missing := [flag(key) for key in kind.required if key not in settings]:
        raise usage(f"the issuer {issuer} needs {' and '.join(missing)}", "see `agentuser secret add --help`")
    return {key: _check(key, text) for key, text in settings.items()}


def _check(key: str, text: str) -> str:
    if len(text) > 8192:
        raise usage(f"{flag(key)} is longer than 8 KiB")
    if key in ("lifetime", "timeout"):
        seconds = units.parse_duration(text)
        if key == "timeout" and seconds > _MAX_TIMEOUT:
            raise usage(
                f"an issuer gets at most {units.show_duration(_MAX_TIMEOUT)}", "use a shorter --timeout"
            )
        return units.show_duration(seconds)
    if key.endswith("_url"):
        return _check_url(key, text)
    if key not in _FORMS:
        return text
    form, example = _FORMS[key]
    words = sorted(set(text.replace(",", " ").split())) if key in _LISTS else [text]
    for word in words or [text]:
        if not (re.fullmatch(form, word) and word.isprintable()):
            raise usage(f"'{word[:80]}' does not fit {flag(key)}", f"for example: {flag(key)} {example}")
    if key == "repos" and len({word.partition("/")[0].lower() for word in words}) > 1:
        raise usage("an installation is for the repositories of one account", "add a secret for each account")
    return " ".join(words)


def _check_url(key: str, text: str) -> str:
    origin = r"(https://[^\s/?#@]+|http://(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?)"
    if not (re.fullmatch(origin + r"(/[^\s#]*)?", text) and text.isascii() and text.isprintable()):
        raise usage(
            f"{flag(key)} must be an https:// URL with no password in it",
            "plain http:// is allowed only for this machine's loopback",
        )
    return text
