"""Recognising a credential in a tool's settings, whatever their format. Each search is linear."""

import re

# Kept as text, and so compiled only when there is something to search.
_ISSUED = (  # by the prefix that its issuer gives it
    r"(?<![\w-])(?:(?:gh[pousr]_|github_pat_|glpat-|npm_|pypi-|hf_|xox[abprs]-|AIza|sk-|[sr]k_live_|eyJ)"
    r"(?=[\w-]{0,40}[0-9A-Z])[\w-]{20,200}|A[KS]IA[0-9A-Z]{16}\b)|-----BEGIN [A-Z ]{0,20}PRIVATE KEY"
)
_VALUE = r"""(?:(?:bearer|basic|token) +)?([^\s"',;&]{1,200})"""
_NAME = r"(?<![\w.-])([\w.-]{1,100}+)"
# NAME=x, name: x, "name": "x", XML's <name>x, yarn's "name" "x", and a YAML list that has one item.
_GETS = r"""(?:["']?[ \t]{0,40}[=:](?:\s{0,40}- )?[ \t]{0,40}["']?|>|"?[ \t]{1,40}")"""
_ASSIGNED = rf"(?i){_NAME}(?={_GETS}{_VALUE})"
_FLAGGED = rf"""(?i)--([\w-]{{1,40}})(?:",\s{{0,40}}"|[ \t]{{1,40}}){_VALUE}"""  # a flag, and its argument
_XML_PAIR = r"""(?i)\b(?:key|name)\s?=\s?"([^"]{1,200})"\s{1,40}value\s?="""  # as in nuget.config
# Where only its place shows that a value is a credential: curl's user, Bundler's hosts and NuGet's API keys.
_BY_PLACE = (
    r"""(?im)(?:^[ \t]{0,40}(?:-u|-{0,2}(?:proxy-)?user)[ \t=:]{1,40}"?[^\s:"]{0,100}:"""
    r"""|^BUNDLE_(?!(?:BUILD|LOCAL|MIRROR|GEM)__)\S{0,200}?__\S{1,200}:[ \t]{1,9}["']?"""
    r"""|<apikeys>[^>]{0,300}?value=")([^\s"']{1,200})"""
)
_URL = r"""[a-z][\w+]{0,12}://[^\s/"',<>]{1,300}+[^\s"',<>]{0,2000}+"""
# The words of a setting's name. A telling one makes it a credential's, unless the last is only about one.
_TELLING = (
    "keys?|apikeys|pass|pwd|pw|pat|auth|authident|authorization|cookie|creds?|dsn|sig|jwt"
    "|.*(?:token|secrets?|password|passwd|passphrase|apikey|accesskey|credentials?)"
)
_ABOUT_ONE = (
    "files?|path|dir|url|uri|endpoint|host|name|id|type|provider|helper|command|cmd|env|vars?|variable|mode"
    "|methods?|scheme|source|strategy|limit|size|length|count|timeout|ttl|header|prefix|alias|format|store"
    "|enabled|user|username|email"
)
_DIGEST = "sha|hash|rev|ref|commit|checksum|digest|integrity|uuid|guid"
_USERINFO = r"""://([^\s/:@"']{0,200})(?::([^\s/"']{0,400}))?@"""
_LOGIN = r"""([\w+]{0,12}://)([^\s/:@"]*+)([^\s/"]*)@"""
_STANDS_IN = (
    r"(?i)^(?:[$%<{\[(`~#]|\.{0,2}/[\w.-]{1,12}/|\w+://|env[:.(]|process\.env|os\.environ)"
    r"|\$[{(]|\{\{|\.\.\.|xxx|\*\*\*|0{8}|your|example|placeholder|change[_-]?(?:me|this)|replace|dummy"
    r"|redacted|todo|fake|[_-]here$|(?-i:^[A-Z]+(?:_[A-Z]+)+$)"
    r"|^(?:(?:my|dev|test|local)[_-]?)?(?:true|false|null|none|auto|oauth2?|ident|token|secret|pass(?:word)?|(?:api[_-]?)?key"
    r"|postgres|mysql|root|admin|guest|test(?:ing)?|dev(?:elopment)?|bearer|basic)$"
)
_MIN_LENGTH, _MIN_RANDOM = 4, 24
_MIN_BARE_TOKEN = 20  # in a URL, in the place of a user's name

LEFT_OUT = "KEY-LEFT-OUT"


def found_in(text: str) -> bool:
    """It errs towards yes. But a reference such as ${TOKEN}, and a placeholder, are no credentials."""
    if len(text) < 8:
        return False
    if is_issued_in(text):
        return True
    if "://" in text:
        for match in re.finditer(_USERINFO, text):
            if _is_real(match[2], 1) if match[2] else _is_real(match[1], _MIN_BARE_TOKEN):
                return True
        if any(_has_key_in_path(url) for url in re.findall(_URL, text)):
            return True
    if any(_is_real(match[1]) for match in re.finditer(_BY_PLACE, text)):
        return True
    text = re.sub(_XML_PAIR, r"\1=", text) if "<" in text else text
    pairs = (match.groups() for form in (_ASSIGNED, _FLAGGED) for match in re.finditer(form, text))
    return any(_is_credential(name, value.partition("</")[0]) for name, value in pairs)


def is_named_as_one(name: str) -> bool:
    """Whether a variable, a flag or a setting of that name would hold a credential."""
    words = words_of(name)
    return any(re.fullmatch(_TELLING, word) for word in words) and not re.fullmatch(_ABOUT_ONE, words[-1])


def words_of(name: str) -> list[str]:
    """In lower case, and without numbers."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def looks_random(word: str, min_length: int = 12) -> bool:
    """Names have few places where letters and digits, or capitals that start no word, follow each other."""
    if len(word) < min_length or not re.fullmatch(r"[\w+=-]+", word):
        return False
    changes = re.findall(r"(?=[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z](?![a-z]{2}))", word)
    return len(changes) >= 3 or (len(word) >= 16 and word.isdigit())


def without_keys_in_urls(text: str) -> str:
    """Some registries make the key a part of the URL. LEFT_OUT takes its place, and the host stays."""

    def cleaned(match: re.Match[str]) -> str:
        scheme, _, rest = match[0].partition("://")
        place, has_query, _ = rest.partition("?")
        host, *parts = place.split("/")
        kept = [LEFT_OUT if _is_key(parts, index) else part for index, part in enumerate(parts)]
        return f"{scheme}://{'/'.join([host, *kept])}" + f"?{LEFT_OUT}" * bool(has_query)

    return re.sub(_URL, cleaned, text) if "://" in text else text


def _is_key(parts: list[str], index: int) -> bool:
    """conda puts its token after /t/."""
    return looks_random(parts[index]) or (index == 1 and parts[0] == "t" and len(parts) > 2)


def _has_key_in_path(url: str) -> bool:
    """A commit's name is no key."""
    parts = url.partition("?")[0].split("/")[3:]
    keys = (part for index, part in enumerate(parts) if _is_key(parts, index))
    return any(key != LEFT_OUT and _is_real(key) and not re.fullmatch(r"[0-9a-f]{40}", key) for key in keys)


def _is_credential(name: str, value: str) -> bool:
    if is_named_as_one(name):
        return _is_real(value)
    words = words_of(name)
    if not words or re.fullmatch(_ABOUT_ONE, words[-1]) or any(re.fullmatch(_DIGEST, word) for word in words):
        return False
    plain = value.replace("/", "+") if value.endswith("=") else value  # base64
    return looks_random(plain, _MIN_RANDOM) and _is_real(value)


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
    return len(value) >= min_length and not re.search(_STANDS_IN, value)
