"""The owner's git settings, as a session gets them."""

import os

from agentuser.client import dotfiles
from agentuser.client.caller import FrontEndUser
from agentuser.git import config_format, program, setting_rules
from agentuser.git.config_format import Settings


def read(cwd: str, caller: FrontEndUser) -> Settings:
    """The system's and the global settings, and a few of the repository around `cwd`."""
    environment = dict(os.environ) | ({"HOME": caller.home} if caller.is_switched else {})
    settings: Settings = {}
    for scope, name, value in program.list_settings(cwd, environment, caller):
        if scope in ("system", "global") or setting_rules.counts_from_repository(name):
            settings.setdefault(name, []).append(value)
    return settings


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
