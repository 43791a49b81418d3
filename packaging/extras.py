"""Write the man page and the shell completions under a folder, from the commands themselves."""

import gzip
import inspect
import sys
from pathlib import Path

import click
from typer._completion_shared import get_completion_script

from agentuser import __version__
from agentuser.cli import app

_COMPLETIONS = {
    "bash": "bash-completion/completions/agentuser",
    "zsh": "zsh/vendor-completions/_agentuser",
    "fish": "fish/vendor_completions.d/agentuser.fish",
}
_SYNOPSIS = (
    "run [OPTIONS] [--] [COMMAND]...",
    "grant [OPTIONS] PATH RIGHTS",
    "SUBCOMMAND [OPTIONS] [ARGUMENTS]...",
    "[SUBCOMMAND] --help",
    "--version",
)


def roff(text: str) -> str:
    """As in click, a paragraph that starts with \\b keeps its lines as they are."""
    paragraphs = []
    for paragraph in inspect.cleandoc(text).replace("\\", "\\e").replace("-", "\\-").split("\n\n"):
        lines = ["\\&" + line for line in paragraph.removeprefix("\b\n").splitlines()]
        paragraphs.append("\n".join([".nf", *lines, ".fi"] if paragraph.startswith("\b") else lines))
    return "\n.PP\n".join(paragraphs)


def sections(command: click.Command, context: click.Context) -> list[str]:
    if isinstance(command, click.Group):
        inner = ((one, click.Context(one, context, name)) for name, one in command.commands.items())
        return [line for pair in inner for line in sections(*pair)]
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    lines = [".SS " + roff(usage), roff(command.help or "")]
    for names, text in filter(None, (parameter.get_help_record(context) for parameter in command.params)):
        lines += [".TP", ".B " + roff(names), roff(text)]
    return lines


def main(share: Path) -> None:
    top = app.build()
    page = [
        f'.TH AGENTUSER 1 "" "agentuser {__version__}"',
        ".SH NAME\nagentuser \\- run each AI agent as its own throwaway Unix user",
        ".SH SYNOPSIS",
        "\n.br\n".join(f".B agentuser\n{roff(form)}" for form in _SYNOPSIS),
        ".SH DESCRIPTION",
        roff(top.help or ""),
        ".SH COMMANDS",
        *sections(top, click.Context(top, info_name="agentuser")),
        ".SH SEE ALSO\nThe manual is in /usr/share/doc/agentuser.\n",
    ]
    files = {"man/man1/agentuser.1.gz": gzip.compress("\n".join(page).encode(), mtime=0)}
    for shell, name in _COMPLETIONS.items():
        script = get_completion_script(prog_name="agentuser", complete_var="_AGENTUSER_COMPLETE", shell=shell)
        if shell == "zsh":  # zsh runs this file at the first Tab, and typer's text only defines the function
            script += '\n_agentuser_completion "$@"'
        files[name] = script.encode() + b"\n"
    for name, content in files.items():
        (share / name).parent.mkdir(parents=True, exist_ok=True)
        (share / name).write_bytes(content)


main(Path(sys.argv[1]))
