"""The owner's git settings, as a session gets them."""

import os
from collections.abc import Iterator

from agentuser.client import dotfiles
from agentuser.client.caller import FrontEndUser
from agentuser.git import git_settings, gitconfig
from agentuser.git.gitconfig import Settings

_PROGRAMS = ("/usr/bin/git", "/usr/local/bin/git")
_FILES = {  # the name in the request, and where git looks when the setting is not there
    "core.excludesfile": ("gitignore", "git/ignore"),
    "core.attributesfile": ("gitattributes", "git/attributes"),
    "commit.template": ("gitmessage", ""),
}
_OUTSIDE_ONLY = ("include", "includeif", "safe", "maintenance")
_COMFORTS = ("core.pager", "core.editor", "sequence.editor", "interactive.difffilter", "diff.external")
_ALSO_FROM_REPOSITORY = (
    "user.name",
    "user.email",
    "user.signingkey",
    "gpg.format",
    "core.excludesfile",
    "http.sslcainfo",
)
_SYSTEM = ("/usr/", "/bin/", "/etc/", "/opt/")


def read(cwd: str, caller: FrontEndUser) -> Settings:
    """From git itself, so that conditional includes count. Reading settings runs none of them."""
    settings: Settings = {}
    for scope, name, value in _listed(cwd, caller):
        if scope in ("system", "global") or name in _ALSO_FROM_REPOSITORY or _is_remotes_url(name):
            settings.setdefault(name, []).append(value)
    return settings


def for_session(settings: Settings, caller: FrontEndUser) -> dict[str, str]:
    """The text of the config, and of each file that it names."""
    texts = {}
    for setting, (name, default) in _FILES.items():
        path = settings.get(setting, [default and f"{dotfiles.config_home(caller)}/{default}"])[-1]
        if path and (text := dotfiles.text(caller, path)):
            texts[name] = text
    kept = git_settings.for_agent(settings)
    works = {name: given for name, given in kept.items() if _works_inside(name, given[-1] or "")}
    return texts | {"gitconfig": gitconfig.render(works)}


def _works_inside(name: str, value: str) -> bool:
    section, subsection, _ = gitconfig.split(name)
    if section in _OUTSIDE_ONLY or name in (*_FILES, "core.fsmonitor") or _is_remotes_url(name):
        return False
    if section == "url":  # the agent has tokens for HTTPS, and no key for ssh
        return subsection.startswith("http") or not value.startswith("http")
    if name == "init.templatedir":
        return value.startswith(_SYSTEM)
    if name in _COMFORTS or section == "pager":
        program = "".join(value.split()[:1]).strip("\"'")
        places = (os.path.join(folder, program) for folder in ("/usr/local/bin", "/usr/bin"))
        return any(os.path.isfile(path) and os.path.realpath(path).startswith(_SYSTEM) for path in places)
    return True


def _is_remotes_url(name: str) -> bool:
    """These are read only to name a login that is left out."""
    return name.startswith("remote.") and name.endswith((".url", ".pushurl"))


def _listed(cwd: str, caller: FrontEndUser) -> Iterator[tuple[str, str, str | None]]:
    program = next(filter(os.path.exists, _PROGRAMS), None)
    if program is None:
        return
    environment = dict(os.environ) | ({"HOME": caller.home} if caller.is_switched else {})
    read_end, write_end = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, write_end, 1), (os.POSIX_SPAWN_OPEN, 2, "/dev/null", os.O_WRONLY, 0)]
    argv = ["git", "-C", cwd if os.path.isdir(cwd) else "/", "config", "--null", "--list", "--show-scope"]
    with caller:  # the owner's file may include any other
        pid = os.posix_spawn(program, argv, environment, file_actions=actions)
    os.close(write_end)
    with open(read_end, "rb") as output:
        fields = os.fsdecode(output.read()).split("\0")
    os.waitpid(pid, 0)
    for scope, entry in zip(fields[::2], fields[1::2], strict=False):
        name, has_value, value = entry.partition("\n")
        yield scope, name, value if has_value else None
