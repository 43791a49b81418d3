"""The `runc` that a session's dockerd finds: it fits a container to the session, and runs crun.

This file is copied into the session and run as a script, so it imports nothing of ours. It is no guard: the
engine has no right that a container must not have.
"""

import json
import os
import sys
from typing import Any

Table = dict[str, Any]

# In a session, .git/config is a symlink that leads through the first folder into the second.
_GIT_LINKS, _GIT_COPIES = "/run/agentuser/git", "/run/agentuser-git"


def main() -> None:
    words = sys.argv[1:]
    for option, name, fit in (("--bundle", "/config.json", _fit_container), ("--process", "", _fit_process)):
        if option in words:
            with open(words[words.index(option) + 1] + name, "r+") as file:
                fit(spec := json.load(file))
                file.seek(0)
                json.dump(spec, file)
                file.truncate()
    os.execvp("crun", ["crun", "--cgroup-manager=disabled", *words])


def _fit_container(spec: Table) -> None:
    """A session has neither a sysfs nor cgroups to mount, so a container gets the session's /sys."""
    mounts = [mount for mount in spec["mounts"] if mount.get("type") not in ("cgroup", "cgroup2")]
    shown = {"type": "bind", "source": "/sys", "options": ["rbind", "ro", "nosuid", "nodev", "noexec"]}
    spec["mounts"] = [mount | shown if mount.get("type") == "sysfs" else mount for mount in mounts]
    if any(_has_linked_git_config(mount.get("source", "")) for mount in mounts):
        spec["mounts"] += [
            {"type": "bind", "source": folder, "destination": folder, "options": ["rbind"]}
            for folder in (_GIT_LINKS, _GIT_COPIES)
        ]
    _fit_process(spec["process"])


def _has_linked_git_config(folder: str) -> bool:
    return os.path.realpath(f"{folder}/.git/config").startswith(f"{_GIT_COPIES}/")


def _fit_process(process: Table) -> None:
    """`-u $(id -u)` asks for the agent, who is root in here. Nobody may lower the session's OOM score."""
    with open("/proc/self/uid_map") as lines:
        agent = int(lines.readline().split()[1])
    user = process["user"]
    user |= {key: 0 for key in ("uid", "gid") if user.get(key) == agent}
    process.pop("oomScoreAdj", None)


if __name__ == "__main__":
    main()
