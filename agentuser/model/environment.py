"""What of the caller's and the host's environment comes into a session, and what stays out."""

from collections.abc import Mapping

HOSTS_FILES = ("/etc/environment", "/etc/security/pam_env.conf")  # which pam_env reads

_DESCRIBING = ("TERM", "COLORTERM", "TERM_PROGRAM", "NO_COLOR", "LANG", "LANGUAGE", "TZ")


def describing_terminal(given: Mapping[str, str]) -> dict[str, str]:
    """The variables that describe the terminal and the language, and hold no secret."""
    return {k: v for k, v in given.items() if k in _DESCRIBING or (k.startswith("LC_") and k.isidentifier())}


def stays_out(name: str, value: str) -> bool:
    """Whether a variable stays out of a session: a proxy is of no use there, and a URL may hold a login."""
    places = [part.partition("/")[0] for part in value.split("://")[1:]]
    has_login = any(":" in place.rpartition("@")[0] for place in places)
    return has_login or name.lower().endswith("_proxy") or ("proxy" in value.lower() and "@" in value)


def cleaned(text: str) -> str:
    """One of HOSTS_FILES without its logins, in comments too."""
    return "".join(line for line in text.splitlines(keepends=True) if not stays_out("", line))
