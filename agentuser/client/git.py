"""The owner's git settings, as a session gets them."""

import os

from agentuser.client import dotfiles
from agentuser.client.caller import FrontEndUser
from agentuser.client.tools import ToolFinder
from agentuser.git import config_format, program, setting_rules
from agentuser.git.config_format import Settings
from agentuser.model.toolchains import NeededPath

_OPTIONAL = ":(optional)"  # before a path: git goes by an earlier value if there is no such file
_COMMANDS = (
    "hook.command",
    "filter.clean",
    "filter.smudge",
    "filter.process",
    "merge.driver",
    "diff.textconv",
)


def read(cwd: str, caller: FrontEndUser) -> Settings:
    """The system's and the global settings, and a few of the repository around `cwd`."""
    environment = dict(os.environ) | ({"HOME": caller.home} if caller.is_switched else {})
    settings: Settings = {}
    for scope, name, value in program.list_settings(cwd, environment, caller):
        if scope in ("system", "global") or setting_rules.counts_from_repository(name):
            if value and (value.startswith(_OPTIONAL) or name == "core.hookspath"):
                is_optional, value = value.startswith(_OPTIONAL), value.removeprefix(_OPTIONAL)
                value = dotfiles.in_home(caller, value)  # in a session, ~ is the agent's home
                with caller:
                    if is_optional and value.startswith("/") and not os.path.exists(value):
                        continue
                value = value if value.startswith("/") else _OPTIONAL * is_optional + value
            settings.setdefault(name, []).append(value)
    return settings


def helpers(settings: Settings, finder: ToolFinder) -> list[NeededPath]:
    """What git runs by itself in the current repository: hooks, filters and drivers."""
    if (top := finder.work_tree()) is None:
        return []
    hooks = settings.get("core.hookspath", [""])[-1] or ""
    needs = finder.hooks(hooks if hooks.startswith("/") else f"{top}/.git/hooks")
    for name, given in settings.items():
        section, _, key = config_format.split(name)
        if f"{section}.{key}" in _COMMANDS:
            needs += finder.command(f"the program of git's {name[:80]}", given[-1] or "")
    return needs


def for_session(settings: Settings, caller: FrontEndUser) -> dict[str, str]:
    """The text of the config, and of each file that it names."""
    texts = {}
    for setting, (name, default) in setting_rules.FILES.items():
        path = settings.get(setting, [default and f"{dotfiles.config_home(caller)}/{default}"])[-1]
        if path and (text := dotfiles.text(caller, path)):
            texts[name] = text
    kept = setting_rules.for_agent(settings)
    works = {
        name: given for name, given in kept.items() if setting_rules.works_in_session(name, given[-1] or "")
    }
    return texts | {"gitconfig": config_format.render(works)}
