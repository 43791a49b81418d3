"""Which of the owner's git settings an agent gets, and which of the agent's may go back."""

import posixpath
import re

from agentuser.git import gitconfig
from agentuser.git.gitconfig import Settings, Values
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
_SPARSE = ("core.sparsecheckout", "core.sparsecheckoutcone", "extensions.worktreeconfig")
_REF = r"refs/(?!.*\.\.)[^\0- ~^:?*\[\\\x7f]+"
_MAX_TEXT = 2000  # of one change, which the owner is to read


def for_agent(settings: Settings) -> Settings:
    """Without credentials, and without signing, for which the agent has no key."""
    kept: Settings = {}
    for name, given in settings.items():
        section, _, key = gitconfig.split(name)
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
    """Tracking, remotes, submodules and a sparse checkout, in the forms that name no program."""
    if name in _SPARSE:
        return given in ([], ["true"], ["false"])
    section, subsection, key = gitconfig.split(name)
    text = name + "".join(map(str, given))
    if not subsection or len(text) > _MAX_TEXT or not text.isprintable():
        return False
    if section == "branch" and key == "merge":
        return all(re.fullmatch(_REF, value or "") for value in given)
    if section == "branch":
        return key in _TRACKING and gitconfig.is_harmless(f"branch.{key}", given)
    return section in ("remote", "submodule") and gitconfig.is_harmless(name, given)


def moves_a_submodule(config: str, name: str, given: Values) -> bool:
    """To another place in its project, as `git mv` does. `config` is the path of the file that says so."""
    project, is_submodule, _ = config.partition("/.git/modules/")
    if not (
        is_submodule and name == "core.worktree" and len(given) == 1 and gitconfig.is_harmless(name, given)
    ):
        return False
    place = posixpath.normpath(posixpath.join(posixpath.dirname(config), given[0] or ""))
    return place.startswith(f"{project}/") and len(given[0] or "") <= _MAX_TEXT


def needs_no_word(real: Settings, changes: Settings) -> Settings:
    """Which branch tracks which existing remote. Any other word there would be taken for a URL."""
    remotes = {gitconfig.split(name)[1] for name in real if gitconfig.split(name)[::2] == ("remote", "url")}
    remotes.add(".")
    result = {}
    for name, given in changes.items():
        section, branch, _ = gitconfig.split(name)
        named = (changes.get(f"branch.{branch}.{key}", []) for key in ("remote", "pushremote"))
        if section == "branch" and all(remotes.issuperset(some) for some in named):
            result[name] = given
    return result
