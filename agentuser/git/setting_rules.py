"""Which of the owner's git settings an agent gets, and which of the agent's may go back."""

import os
import posixpath
import re

from agentuser.git import config_format
from agentuser.git.config_format import Settings, Values
from agentuser.model import credentials

# What holds a credential or leads to one, and what needs the owner's keys or network.
_PRIVATE_SECTIONS = ("credential", "gpg", "sendemail", "imap")
_PRIVATE_KEYS = (
    *("extraheader", "cookiefile", "savecookies", "askpass", "sshcommand", "proxy", "gitproxy"),
    *("sslcert", "sslkey", "sslcainfo", "sslcapath", "proxysslcert", "proxysslkey", "proxysslcainfo"),
    *("gpgsign", "forcesignannotated", "signingkey"),
)
_PRIVATE_ENDS = ("token", "password", "passwd", "passphrase", "secret", "apikey", "api-key")
_TRACKING = ("remote", "merge", "pushremote", "rebase")
_SPARSE = ("core.sparsecheckout", "core.sparsecheckoutcone", "index.sparse", "extensions.worktreeconfig")
_REF = r"refs/(?!.*\.\.)[^\0- ~^:?*\[\\\x7f]+"
_MAX_TEXT = 2000  # of one change, which the owner is to read
_OUTSIDE_ONLY = ("include", "includeif", "safe", "maintenance")  # sections
_NAME_A_PROGRAM = ("core.pager", "core.editor", "sequence.editor", "interactive.difffilter", "diff.external")
_ALSO_FROM_REPOSITORY = (
    *("user.name", "user.email", "user.signingkey"),
    *("gpg.format", "core.excludesfile", "http.sslcainfo"),
)
_SYSTEM = ("/usr/", "/bin/", "/etc/", "/opt/")

# The settings that name a file: the name of the session's copy, and where git looks in ~/.config by default.
FILES = {
    "core.excludesfile": ("gitignore", "git/ignore"),
    "core.attributesfile": ("gitattributes", "git/attributes"),
    "commit.template": ("gitmessage", ""),
}


def counts_from_repository(name: str) -> bool:
    """Whether a launch reads this setting from the current repository too, and not only the global one."""
    return name in _ALSO_FROM_REPOSITORY or _is_remotes_url(name)


def works_in_session(name: str, value: str) -> bool:
    """Whether one of the owner's global settings is of use where their files and keys are out of sight."""
    section, subsection, _ = config_format.split(name)
    if section in _OUTSIDE_ONLY or name in (*FILES, "core.fsmonitor") or _is_remotes_url(name):
        return False
    if section == "url":  # the agent has tokens for HTTPS, and no key for ssh
        return subsection.startswith("http") or not value.startswith("http")
    if name == "init.templatedir":
        return value.startswith(_SYSTEM)
    if name in _NAME_A_PROGRAM or section == "pager":
        program = "".join(value.split()[:1]).strip("\"'")
        places = (os.path.join(folder, program) for folder in ("/usr/local/bin", "/usr/bin"))
        return any(os.path.isfile(path) and os.path.realpath(path).startswith(_SYSTEM) for path in places)
    return True


def _is_remotes_url(name: str) -> bool:
    """A launch reads these only to tell the owner of a password in one, which the session will lack."""
    return name.startswith("remote.") and name.endswith((".url", ".pushurl"))


def for_agent(settings: Settings) -> Settings:
    """Without credentials, and without signing, for which the agent has no key."""
    kept: Settings = {}
    for name, given in settings.items():
        section, _, key = config_format.split(name)
        if section in _PRIVATE_SECTIONS or key in _PRIVATE_KEYS or key.endswith(_PRIVATE_ENDS):
            continue
        if name == "core.excludesfile" and (given[-1] or "").startswith(("~", "/")):
            continue  # it would hide the session's copy of that file
        name = credentials.without_logins(name)
        cleaned = (value and credentials.without_logins(value) for value in given)
        # A branch or a remote may have any name, such as sk-1234-the-ticket-that-it-fixes.
        left = [
            value
            for value in cleaned
            if section in ("branch", "submodule")
            or key in ("fetch", "push")
            or not credentials.found_in(value or "")
        ]
        if left and not (section in ("url", "http", "lfs") and credentials.found_in(name)):
            kept.setdefault(name, []).extend(left)
    return kept


def may_go_back(name: str, given: Values) -> bool:
    """Whether it can be accepted: tracking, a remote, a submodule or a sparse checkout, with no program."""
    if name in _SPARSE:
        return given in ([], ["true"], ["false"])
    section, subsection, key = config_format.split(name)
    text = name + "".join(map(str, given))
    if not subsection or len(text) > _MAX_TEXT or not text.isprintable():
        return False
    if section == "branch" and key == "merge":
        return all(re.fullmatch(_REF, value or "") for value in given)
    if section == "branch":
        return key in _TRACKING and config_format.is_harmless(f"branch.{key}", given)
    return section in ("remote", "submodule") and config_format.is_harmless(name, given)


def moves_a_submodule(config: str, name: str, given: Values) -> bool:
    """Whether it moves a submodule within its project, as `git mv` does. `config` is the file's path."""
    project, is_submodule, _ = config.partition("/.git/modules/")
    if not (
        is_submodule
        and name == "core.worktree"
        and len(given) == 1
        and config_format.is_harmless(name, given)
    ):
        return False
    place = posixpath.normpath(posixpath.join(posixpath.dirname(config), given[0] or ""))
    return place.startswith(f"{project}/") and len(given[0] or "") <= _MAX_TEXT


def needs_no_approval(real: Settings, changes: Settings) -> Settings:
    """The changes that only say which branch tracks which existing remote.

    git would take the name of a remote that does not exist for a URL.
    """
    remotes = {
        config_format.split(name)[1] for name in real if config_format.split(name)[::2] == ("remote", "url")
    }
    remotes.add(".")
    result = {}
    for name, given in changes.items():
        section, branch, _ = config_format.split(name)
        named = (changes.get(f"branch.{branch}.{key}", []) for key in ("remote", "pushremote"))
        if section == "branch" and all(remotes.issuperset(some) for some in named):
            result[name] = given
    return result
