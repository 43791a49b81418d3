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
# NAME VALUE on a line of its own, as curl and Java's properties allow.
_SPACED = r"(?m)^[ \t]{0,40}([\w.-]{1,100}+)[ \t]{1,40}([^\s=:]\S{0,200}+)[ \t\r]{0,40}$"
# Other ways to give a name a value, and how to rewrite each so that _ASSIGNED finds it.
_REWRITES = (
    (r"""(?i)\b(?:key|name)\s?=\s?["']([^"']{1,200})["']\s{1,40}value\s?=""", r"\1="),  # nuget.config
    (r"<name>([^<]{1,200})</name>\s{0,80}<value>", r" \1="),  # Maven's HTTP headers
    (
        r"(?<=\w>)\s{0,80}+(?:<!\[CDATA\[|(?<=\s)(?=\w))",
        "",
    ),  # an XML element's text, on a line of its own or as CDATA
    (r""""name"\s?:\s?("[^"]{1,200}"),\s{0,80}"value"(?=\s?:)""", r"\1"),  # VS Code's C++ debugger
    (r"=[ \t]?\{[ \t]?(?:redact ?= ?true, ?)?(?:value|default)[ \t]?=", "="),  # mise's variables
    (r"(?m)^(api-key:)[ \t]{0,40}\[", r"\1 "),  # aider's list of keys
    (r"\$\{\w{1,100}:[-=]([^${}]{1,200})\}", r"\1"),  # the default of a shell's variable
)
# Where only its place shows that a value is a credential: curl's user and client certificate, Bundler's hosts
# (gem.fury.io is one, and gem.test is a setting), and NuGet's API keys.
_BY_PLACE = (
    r"""(?im)(?:^[ \t]{0,40}(?:-[ue]|-{0,2}(?:proxy-)?(?:user|cert))[ \t=:]{1,40}"?[^\s:"]{0,100}:(?!//)"""
    r"""|^[ \t]{0,40}(?:-u|-{0,2}user)[ \t=:]{1,40}"?(?=[^\s:"]{1,200}:"?[ \t\r]{0,40}$)"""
    r"""|^BUNDLE_(?!(?:BUILD|LOCAL|MIRROR)__|GEM__[A-Z]{1,40}(?:_[A-Z]{1,40})?:)"""
    r"""\S{0,200}?__\S{1,200}:[ \t]{1,9}["']?"""
    r"""|<apikeys>[^>]{0,300}?value=")([^\s"']{1,200})"""
)
_URL = r"""[a-z][\w+]{0,12}://[^\s/"',<>]{1,300}+[^\s"',<>]{0,2000}+"""
# A setting holds a credential if a word of its name is in _TELLING, unless its last word is in _ABOUT_ONE:
# api_token holds one, and token_url does not.
_TELLING = (
    "keys?|apikeys|pass|pwd|pw|pat|auth|authident|authorization|bearer|cookie|creds?|dsn|sig|jwt"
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
    """Whether settings may hold a credential. In doubt they do, but ${TOKEN} or a placeholder is none."""
    if len(text) < 8:
        return False
    text = text.replace("\0", "")  # UTF-16, in which Windows tools save nuget.config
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
    for pattern, assignment in _REWRITES:
        text = re.sub(pattern, assignment, text)
    pairs = (match.groups() for form in (_ASSIGNED, _FLAGGED, _SPACED) for match in re.finditer(form, text))
    return any(_is_credential(name, value.partition("</")[0]) for name, value in pairs)


def is_named_as_one(name: str) -> bool:
    """Whether a variable, a flag or a setting of that name would hold a credential."""
    words = words_of(name)
    return any(re.fullmatch(_TELLING, word) for word in words) and not re.fullmatch(_ABOUT_ONE, words[-1])


def words_of(name: str) -> list[str]:
    """The words of a name such as npmAuthToken or API_KEY_2, in lower case and without numbers."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def looks_random(word: str, min_length: int = 12) -> bool:
    """Whether a word looks like a key: it often mixes letters and digits, or has stray capitals."""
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
    """Whether that part of a URL's path is a key: it looks random, or follows /t/ as conda's tokens do."""
    return looks_random(parts[index]) or (index == 1 and parts[0] == "t" and len(parts) > 2)


def _has_key_in_path(url: str) -> bool:
    """Whether a part of the URL's path looks like a key. A git commit's id does not count."""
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
    """Whether the text has a key with a known prefix, such as ghp_. Unlike `found_in`, it suits prose."""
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
