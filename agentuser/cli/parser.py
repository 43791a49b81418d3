"""The parser for commands that cannot wait for typer, whose import takes as long as a whole launch.

Each such command declares a `Syntax`. `app.py` makes the command's help and completion from the same table.
"""

import os

from agentuser.errors import usage


class WantsHelp(Exception):
    """`-h` or `--help` was among the options."""


class Option:
    """`value` names its value in the help. Without one, the option is a switch."""

    def __init__(
        self,
        name: str,
        value: str = "",
        help: str = "",
        *,
        short: str = "",
        repeats: bool = False,
        may_be_empty: bool = False,
    ) -> None:
        self.name, self.value, self.help = name, value, help
        self.short, self.repeats, self.may_be_empty = short, repeats, may_be_empty


# Options that `run` and `exec` share.
ENV = Option("--env", "VAR[=VALUE]", "Set a variable, or pass on yours.", short="-e", repeats=True)
NO_STDIN = Option("--no-stdin", "", "Give it an empty stdin, and leave yours unread.", short="-n")
OWNER = Option("--owner", "USER", "Act for this user (root only).")


class Syntax:
    """A command's options. They end at `--` and, if the command `runs_a_command`, at the first other word.

    `usage` is the hint for a wrong option.
    """

    def __init__(self, command: str, *options: Option, runs_a_command: bool = False, usage: str = "") -> None:
        self.command, self.options = command, options
        self._runs_a_command, self._usage = runs_a_command, usage
        self._by_name = {name: one for one in options for name in (one.name, one.short) if name}

    def parse(self, arguments: list[str]) -> tuple[dict[str, list[str]], list[str]]:
        """The values of each option that was given, by its long name, and the other words."""
        given: dict[str, list[str]] = {}
        words, rest = list[str](), list(arguments)
        while True:
            self.take_options(rest, given)
            if rest[:1] == ["--"]:
                return given, words + rest[1:]
            if rest and rest[0] in ("--help", "-h"):
                raise WantsHelp
            if rest and rest[0].startswith("-"):
                name = rest[0].partition("=")[0]
                raise usage(f"{self.command} has no option {name}", self._hint_for(name))
            if not rest or self._runs_a_command:
                return given, words + rest
            words.append(rest.pop(0))

    def take_options(self, rest: list[str], given: dict[str, list[str]]) -> None:
        """Move options from the start of `rest` into `given`, up to the first word that is none of ours."""
        while rest:
            word = rest[0]
            if word[:2] in self._by_name:  # a short one, as in -a NAME or -aNAME
                name, is_attached, value = word[:2], len(word) > 2, word[2:]
            else:
                name, equals, value = word.partition("=")
                is_attached = bool(equals)
            if (option := self._by_name.get(name)) is None:
                return
            del rest[0]
            if not option.value and is_attached:
                raise usage(f"{option.name} takes no value", self._usage)
            has_value = is_attached or bool(rest)
            if option.value and not is_attached and rest:
                value = rest.pop(0)
            if option.value and not (value or (has_value and option.may_be_empty)):
                raise usage(f"{option.name} needs a value: {option.name} {option.value}", self._usage)
            given[option.name] = [*given.get(option.name, []), value] if option.repeats else [value]

    def _hint_for(self, name: str) -> str:
        if not self._runs_a_command:
            return self._usage
        from agentuser.model.tomlfile import nearest  # a launch does not need it

        return nearest(name, [one.name for one in self.options]) + " (the command's own go after --)"


def number(option: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise usage(f"{option} needs a whole number, not '{text}'")
    return int(text)


def variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise usage(
            f"--env {name}: you have no such variable to pass on", f"export it, or write --env {name}=VALUE"
        )
    return name, value if has_value else os.environ[name]
