"""git's settings in a session. They take the place of the system's file, so a repository's own still win."""

import os
from collections.abc import Mapping, Sequence

from agentuser import layout
from agentuser.git import config_format, setting_rules
from agentuser.git.config_format import Settings
from agentuser.git.ignore import literal
from agentuser.model import guards, names, view
from agentuser.model.records import Guard
from agentuser.model.view import COVER, Mount
from agentuser.running.files import SessionFiles


def configure(files: SessionFiles, owners: Mapping[str, str]) -> dict[str, str]:
    """`owners` has the text of the owner's "gitconfig" and of what it names. Returns git's environment."""
    first: Settings = {"push.default": ["current"]}
    last: Settings = {
        "safe.directory": ["*"],  # every repository in view is the owner's or the agent's own
        "core.trustctime": ["false"],  # a new ACL moves a file's ctime, in the middle of a rebase too
    }
    for setting, (name, _) in setting_rules.FILES.items():
        if name in owners or name == "gitignore":
            files.write_part(name, "owner", owners.get(name, "") + "\n" * (name != "gitmessage"), first=True)
            last[setting] = [f"{files.inside}/{name}"]
    # For programs that clear the environment, as tox does, and for libgit2.
    files.overlay(layout.GITCONFIG, "gitconfig", b"")
    text = config_format.render(first) + owners.get("gitconfig", "") + config_format.render(last)
    files.write_part("gitconfig", "session", text)
    return {"GIT_CONFIG_SYSTEM": f"{files.inside}/gitconfig"}


def sign_commits(files: SessionFiles) -> None:
    """`agentuser` takes gpg's place, whatever kind of key the owner has."""
    settings: Settings = {"commit.gpgsign": ["true"], "gpg.program": [layout.LAUNCHER]}
    files.write_part("gitconfig", "signing", config_format.render(settings))


def ignore(files: SessionFiles, mounts: dict[str, Mount], found: list[Guard]) -> None:
    """`git add -A` gives up at the first file that it cannot read, so closed ones are ignored.

    So is the copy that we make of a protected file, which is there for a moment only.
    """
    tops = {g.path.removesuffix("/.git") for g in found if g.path.endswith("/.git")}
    tops |= {g.path.removesuffix("/.git/config") for g in found if g.kind == guards.PROTECTED}
    lines = [guards.COPY_GLOB + "\n"]
    for path, mount in mounts.items():
        if mount.kind == COVER and "\n" not in path and (outer := view.enclosing(mounts, path)):
            top = next((above for above in names.ancestors(path) if above in tops), outer.path)
            lines.append(literal(path[len(top) :]) + "\n")
    files.write_part("gitignore", "closed", "".join(lines))


def keep_unchanged(files: SessionFiles, tracked: Mapping[str, Sequence[str]]) -> None:
    """Have git take closed files for unchanged. `tracked` has, for each git folder, those with stand-ins.

    git cannot replace a stand-in, so it must find no reason to, and never commit one that is out of date.
    """
    sections: Settings = {}
    for number, (folder, paths) in enumerate(tracked.items()):
        name = f"git/tracked-{number}"
        settings: Settings = {"core.checkstat": ["minimal"]}  # it is another inode, of another user
        if paths:
            settings["core.attributesfile"] = [f"{files.inside}/{name}.attributes"]
            settings["filter.agentuser-closed.clean"] = ["git cat-file blob :%f"]
            lines = (f"{_pattern(path)} filter=agentuser-closed\n" for path in paths if "\n" not in path)
            files.write(f"{name}.attributes", os.fsencode(files.text_of("gitattributes") + "".join(lines)))
        files.write(name, os.fsencode(config_format.render(settings)))
        sections[f"includeif.gitdir:{literal(folder)}.path"] = [f"{files.inside}/{name}"]
    files.write_part("gitconfig", "tracked", config_format.render(sections))


def _pattern(path: str) -> str:
    return '"' + literal(path).replace("\\", "\\\\").replace('"', '\\"') + '"'
