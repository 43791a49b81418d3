"""The owner's tool settings, as a session gets them: in the agent's home, and without credentials."""

import os
import re
from collections.abc import Iterator

from agentuser.client import dotfiles
from agentuser.client.caller import FrontEndUser
from agentuser.git import config_format
from agentuser.git.config_format import Settings
from agentuser.model import credentials, tool_settings
from agentuser.model.tool_settings import CA_BUNDLES, NPMRC, SettingsCleaner
from agentuser.model.toolchains import LeftOutCredential, NeededAccess
from agentuser.protocol.requests import Run

# Each file, with the variable that may name another.
_FILES = {
    ".config/pip/pip.conf": "PIP_CONFIG_FILE",
    ".pip/pip.conf": "",
    ".config/uv/uv.toml": "UV_CONFIG_FILE",
    ".config/pnpm/rc": "",
    ".config/pnpm/config.yaml": "",
    ".config/pnpm/auth.ini": "",
    ".yarnrc": "",
    ".yarnrc.yml": "",
    ".bunfig.toml": "",
    ".config/.bunfig.toml": "",
    ".cargo/config.toml": "",
    ".cargo/config": "",
    ".config/pypoetry/config.toml": "",
    ".config/pdm/config.toml": "",
    ".config/go/env": "GOENV",
    ".condarc": "CONDARC",
    ".config/conda/.condarc": "",
    ".conda/.condarc": "",
    ".mambarc": "MAMBARC",
    ".m2/settings.xml": "",
    ".nuget/NuGet/NuGet.Config": "",
    ".config/NuGet/NuGet.Config": "",
    ".gemrc": "",
    ".config/gem/gemrc": "",
    ".config/composer/config.json": "",
    ".composer/config.json": "",
    ".config/mise/config.toml": "MISE_GLOBAL_CONFIG_FILE",
    ".config/jj/config.toml": "JJ_CONFIG",
    ".jjconfig.toml": "",
}
# The tables that come along. mise's [env] may hold anything, and the agent has no key for jj's [signing].
_ONLY = {
    ".config/mise/config.toml": ("tools", "settings"),
    **dict.fromkeys((".config/jj/config.toml", ".jjconfig.toml"), ("user",)),
    **dict.fromkeys((".config/composer/config.json", ".composer/config.json"), ("repositories",)),
}
_LIKE_NPMRC = (".config/pnpm/rc", ".config/pnpm/auth.ini")
_AS_THEY_ARE = (".ssh/known_hosts", ".tool-versions")
# In capitals, the variables that name a registry, or that restrict what is installed and run.
_VARIABLES = r"""(?x)
    (PIP|UV|P?NPM_CONFIG|YARN|BUN_CONFIG|COREPACK|CARGO) (_[A-Z0-9]+)*? _
    ( INDEX(_URL|_STRATEGY)? | TRUSTED_HOST | REGISTRY(_SERVER|_DEFAULT)? | SCRIPTS | RELEASE_AGE | AGE_GATE
    | BEFORE | EXCLUDE_NEWER | UPLOADED_PRIOR_TO | REQUIRE_(HASHES|VIRTUALENV) | ONLY_BINARY | NO_BUILD
    | OFFLINE | ALLOW_GIT | TRUST_POLICY )
    | GO(PROXY|PRIVATE|NOSUMDB|NOPROXY|SUMDB|FLAGS|VCS|TOOLCHAIN) | JJ_(USER|EMAIL)
"""
_STARTS = ("PIP_", "UV_", "NPM_", "PNPM_", "YARN_", "BUN_", "COREPACK_", "CARGO_", "GO", "JJ_")
# These take the place of the system's roots, so one that names the system's own bundle changes nothing.
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO"),
    *("CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "CODEX_CA_CERTIFICATE"),
)
# Node and Deno bring their own roots, and know nothing of the system's unless one of these names them.
_EXTRA_VARIABLES = (
    *("NODE_EXTRA_CA_CERTS", "DENO_CERT", "NPM_CONFIG_CAFILE", "npm_config_cafile", "pnpm_config_cafile"),
    "YARN_HTTPS_CA_FILE_PATH",
)
_MAX_NAMED = 8
_SYSTEM = ("/usr/", "/etc/", "/lib/")


def add_to(request: Run, caller: FrontEndUser, git: Settings) -> None:
    """Add the owner's tool settings to a run, after its profiles. A variable that is set already stays."""
    cleaner, request.store = SettingsCleaner(caller.home), _pnpm_store(request, caller)
    found = {
        NPMRC: "".join(
            cleaner.lines(path, dotfiles.text(caller, path), True) for path in _npmrcs(request, caller)
        )
    }
    scopes = (
        name for name in os.environ if name.lower().startswith("npm_config_@") and name.endswith(":registry")
    )
    for name in scopes:  # no shell keeps such a variable
        found[NPMRC] += cleaner.lines(f"${name}", f"{name[11:]}={dotfiles.variable(caller, name)}", True)
    moved = {".config": dotfiles.config_home(caller), ".cargo": dotfiles.variable(caller, "CARGO_HOME")}
    for name, variable in _FILES.items():
        top, slash, rest = name.partition("/")
        path = (
            dotfiles.variable(caller, variable) or (moved.get(top) or f"{caller.home}/{top}") + slash + rest
        )
        if raw := dotfiles.read(caller, path):
            found[name] = _cleaned(cleaner, name, path, raw)
    cleaner.unread += [(path, "it is a program, and may hold a key") for path in _gradle_scripts(caller)]
    found |= {name: dotfiles.text(caller, f"~/{name}") for name in _AS_THEY_ARE}
    found |= _terminfo(request.env.get("TERM", ""), caller)
    if request.store:
        found[".config/pnpm/rc"] = found.get(".config/pnpm/rc", "") + f"store-dir={request.store}\n"
        request.env = {"pnpm_config_store_dir": request.store, **request.env}  # from pnpm 11 on
    request.settings = {name: text for name, text in found.items() if text} | dict(request.settings)
    env: dict[str, str] = {}
    for name in filter(_comes_along, os.environ):
        value = cleaner.value(f"${name}", dotfiles.variable(caller, name), "npm" in name.lower())
        env |= {name: value} if value and not credentials.found_in(value) else {}
    request.env = env | dict(request.env)
    request.authorities = _authorities([request.authorities, *cleaner.authorities], git, caller)
    unread = [*caller.unread, *(dotfiles.unread(*pair) for pair in cleaner.unread)]
    request.wants = [*request.wants, *dict.fromkeys(unread)]
    for source, names in cleaner.unknown.items():
        listed = ", ".join(list(dict.fromkeys(names))[:_MAX_NAMED])
        text = f"the session's copy of {source} lacks what may be secret: {listed[:300]}"
        request.wants = [*request.wants, NeededAccess(text)]
    request.left_out = list(dict.fromkeys([*cleaner.left_out, *_git_logins(git)]))


def _cleaned(cleaner: SettingsCleaner, name: str, path: str, raw: bytes) -> str:
    ending = ".toml" if name == ".cargo/config" else os.path.splitext(name)[1]
    if ending in (".toml", ".json"):
        return cleaner.table(path, raw, ending, _ONLY.get(name, ()))
    if ending in (".xml", ".Config"):
        return cleaner.xml(path, raw)
    if b"\0" in raw:
        cleaner.unread.append((path, "it is not text in UTF-8"))
        return ""
    return cleaner.lines(path, os.fsdecode(raw), name in _LIKE_NPMRC)


def _gradle_scripts(caller: FrontEndUser) -> list[str]:
    """Those that can send Gradle to a company's repositories."""
    folder = dotfiles.variable(caller, "GRADLE_USER_HOME") or f"{caller.home}/.gradle"
    with caller:
        paths = (f"{folder}/{name}" for name in ("init.gradle", "init.gradle.kts", "init.d"))
        return list(filter(os.path.exists, paths))


def _comes_along(variable: str) -> bool:
    """Most launches have none that starts so, and are spared compiling the pattern."""
    return variable.upper().startswith(_STARTS) and bool(re.fullmatch(_VARIABLES, variable.upper()))


def _npmrcs(request: Run, caller: FrontEndUser) -> Iterator[str]:
    """npm looks for the system's file under its prefix, which a profile moves into the agent's home."""
    node = next((f"{top}/node" for top in request.path if os.path.isfile(f"{top}/node")), "")
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(node))) if node else ""
    if chosen := _npm_variable(caller, "globalconfig"):
        yield chosen
    elif prefix and ("NPM_CONFIG_PREFIX" in request.env or not f"{prefix}/".startswith(_SYSTEM)):
        yield f"{_npm_variable(caller, 'prefix') or prefix}/etc/npmrc"
    yield _npm_variable(caller, "userconfig") or f"{caller.home}/{NPMRC}"


def _npm_variable(caller: FrontEndUser, key: str) -> str:
    name = f"npm_config_{key}"
    return dotfiles.variable(caller, name) or dotfiles.variable(caller, name.upper())


def _pnpm_store(request: Run, caller: FrontEndUser) -> str:
    """node_modules records the store's path, and pnpm refuses to work on one that names another."""
    data = dotfiles.variable(caller, "XDG_DATA_HOME") or f"{caller.named_home}/.local/share"
    store = f"{dotfiles.variable(caller, 'PNPM_HOME') or data + '/pnpm'}/store"
    return store if os.path.isdir(store) and not (request.read_all or request.bare) else ""


def _terminfo(term: str, caller: FrontEndUser) -> dict[str, str]:
    folders = [os.environ.get("TERMINFO", ""), "~/.terminfo", *os.environ.get("TERMINFO_DIRS", "").split(":")]
    for folder in folders if term and "/" not in term and term[0] != "." else ():
        raw = dotfiles.read(caller, f"{folder}/{term[0]}/{term}") if folder else b""
        if raw[:2] in (b"\x1a\x01", b"\x1e\x02"):  # the magic numbers of term(5)
            return {f".terminfo/{term[0]}/{term}": os.fsdecode(raw)}
    return {}


def _authorities(named: list[str], git: Settings, caller: FrontEndUser) -> str:
    """The certificates that the owner's programs trust beside their own. `named` has paths, or PEM."""
    bundles = [dotfiles.variable(caller, name) for name in _BUNDLE_VARIABLES]
    bundles += [given[-1] or "" for name, given in git.items() if config_format.split(name)[2] == "sslcainfo"]
    named = [*named, *(dotfiles.variable(caller, name) for name in _EXTRA_VARIABLES)]
    options = dotfiles.variable(caller, "NODE_OPTIONS")
    uses_systems = dotfiles.variable(caller, "NODE_USE_SYSTEM_CA") == "1" or any(
        flag in options for flag in ("--use-system-ca", "--use-openssl-ca")
    )
    if uses_systems or any(bundles):
        systems = [os.path.realpath(path) for path in CA_BUNDLES if os.path.exists(path)]
        named += systems[:1] * uses_systems + [
            one for one in bundles if one and os.path.realpath(one) not in systems
        ]
    texts = [
        one if "-----BEGIN" in one else dotfiles.text(caller, one) for one in dict.fromkeys(named) if one
    ]
    for folder in dotfiles.variable(caller, "SSL_CERT_DIR").split(":"):
        if folder.startswith("/") and not folder.startswith(_SYSTEM):
            texts += [text for _, text in dotfiles.texts_in(caller, folder)]
    return "".join(dict.fromkeys(pem for text in texts for pem in tool_settings.certificates(text)))


def _git_logins(git: Settings) -> Iterator[LeftOutCredential]:
    """git finds a token for its host by itself."""
    for name, given in git.items():
        section, subsection, key = config_format.split(name)
        for url in (subsection,) if section == "url" else given if key in ("url", "pushurl") else ():
            if url and url.startswith("http") and (bare := credentials.without_logins(url)) != url:
                yield LeftOutCredential("git's config", bare.partition("://")[2].partition("/")[0], "basic")
