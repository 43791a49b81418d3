"""Recognising a credential in a tool's settings, whatever their format. Each search is linear."""

import re

# Kept as text, and so compiled only when there is something to search.
_ISSUED = (  # by the prefix that its issuer gives it
    r"(?<![\w-])(?:(?:gh[pousr]_|github_pat_|glpat-|npm_|pypi-|hf_|xox[abprs]-|AIza|sk-|[sr]k_live_|eyJ)"
    r"(?=[\w-]{0,40}[0-9A-Z])[\w-]{20,200}|A[KS]IA[0-9A-Z]{16}\b)|-----BEGIN [A-Z ]{0,20}PRIVATE KEY"
)
_WORDS = (
    "token|secret|passw(?:or)?d|passphrase|[_-]pass|[_-]pat|_auth|authident|authorization|cookie"
    "|(?:api|access|secret|private|license|master|encryption|signing)[_-]?key"
)
_VALUE = r"""(?:(?:bearer|basic|token) +)?([^\s"',;]{1,200})"""
# NAME=x, name: x, "name": "x" and XML's <password>x; then a flag and its argument in a JSON list.
_ASSIGNED = rf"""(?i)(?:{_WORDS})(?:["']?[ \t]{{0,40}}[=:][ \t]{{0,40}}["']?|>){_VALUE}"""
_FLAGGED = rf"""(?i)--[a-z-]{{0,20}}(?:{_WORDS})",\s{{0,40}}"{_VALUE}"""
_USERINFO = r"""://([^\s/:@"']{0,200})(?::([^\s/"']{0,400}))?@"""
_LOGIN = r"""([\w+]{0,12}://)([^\s/:@"]*+)([^\s/"]*)@"""
_STANDS_IN = (
    r"(?i)^(?:[$%<{\[(`~#]|\.{0,2}/[\w.-]{1,12}/|\w+://|env[:.(]|process\.env|os\.environ)"
    r"|\$[{(]|\{\{|\.\.\.|xxx|\*\*\*|0{8}|your|example|placeholder|change[_-]?(?:me|this)|replace|dummy"
    r"|redacted|todo|fake|[_-]here$|(?-i:^[A-Z]+(?:_[A-Z]+)+$)"
    r"|^(?:(?:my|dev|test|local)[_-]?)?(?:true|false|null|none|token|secret|pass(?:word)?|(?:api[_-]?)?key"
    r"|postgres|mysql|root|admin|guest|test(?:ing)?|dev(?:elopment)?|bearer|basic)$"
)
_SIGNS = (  # one of these is in every match
    *(
        "ghp_",
        "gho_",
        "ghu_",
        "ghs_",
        "ghr_",
        "pat-",
        "npm_",
        "pypi-",
        "hf_",
        "xox",
        "aiza",
        "sk-",
        "k_live_",
    ),
    *("eyj", "akia", "asia", "token", "secret", "pass", "_pat", "-pat", "auth", "cookie", "key"),
)
_MIN_LENGTH = 6
_MIN_BARE_TOKEN = 20  # in a URL, in the place of a user's name


def found_in(text: str) -> bool:
    """A reference such as ${TOKEN}, and a placeholder, are no credentials."""
    lower = text.lower()
    if not (any(sign in lower for sign in _SIGNS) or ("://" in text and "@" in text)):
        return False  # so that most launches compile no pattern
    if is_issued_in(text):
        return True
    for match in re.finditer(_USERINFO, text):
        if _is_real(match[2], 1) if match[2] else _is_real(match[1], _MIN_BARE_TOKEN):
            return True
    return any(_is_real(match[1]) for form in (_ASSIGNED, _FLAGGED) for match in re.finditer(form, text))


def is_issued_in(text: str) -> bool:
    """For prose, which speaks of tokens and passwords without holding any."""
    return any(_is_real(match[0]) for match in re.finditer(_ISSUED, text))


def without_logins(text: str) -> str:
    """A URL keeps its user only for ssh, or where it has no password and is too short for a token."""

    def cleaned(match: re.Match[str]) -> str:
        scheme, user, rest = match.groups()
        is_name = "ssh" in scheme.lower() or (not rest and len(user) < _MIN_BARE_TOKEN)
        return f"{scheme}{user}@" if is_name else scheme

    return re.sub(_LOGIN, cleaned, text) if "@" in text and "://" in text else text


def _is_real(value: str, min_length: int = _MIN_LENGTH) -> bool:
    value = value.partition("</")[0]
    return len(value) >= min_length and not re.search(_STANDS_IN, value)
