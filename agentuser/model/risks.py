"""The kinds of risky change that `review` reports, the most urgent first."""

from collections.abc import Mapping

from agentuser.model import units

# kind: what one is called, and what many are
KINDS = {
    "disarmed": (
        "protected file was set aside as NAME.disarmed",
        "protected files were set aside as NAME.disarmed",
    ),
    "deleted": ("protected file was deleted", "protected files were deleted"),
    "rebase": ("rebase would run a command", "rebases would run a command"),
    "attributes": ("file of git attributes changed", "files of git attributes changed"),
    "dotenv": ("dotenv file is the agent's", "dotenv files are the agent's"),
    "repository": ("new git repository", "new git repositories"),
    "symlink": ("symlink leaves the tree", "symlinks leave the tree"),
    "build": ("build or CI file changed", "build or CI files changed"),
    "executable": ("new executable", "new executables"),
}


def summary(counts: Mapping[str, int]) -> str:
    return ", ".join(units.count(counts[kind], *names) for kind, names in KINDS.items() if counts.get(kind))
