"""Running the manual's examples as they stand. In what a page shows, `...` stands for any text."""

import re

from support import CHECKOUT, wait_for

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CONTRIBUTING.md", *(CHECKOUT / "docs").glob("*.md")]


def section(page, heading=""):
    """The text under one heading of the second level, or else the whole page."""
    text = (CHECKOUT / page).read_text()
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text


def blocks(text, language):
    found = re.findall(rf"(?s)```{language}\n(.*?)```", text)
    assert found
    return "".join(found)


def follow(user, text, **options):
    """Type each command of the `console` blocks into one shell, and compare what it prints."""
    examples = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", blocks(text, "console"))
    assert examples
    shell = user.spawn("bash", **options)

    def output(command):
        shell.stdin.write(f"{{ {command}\n}} </dev/null 2>&1; echo '<done>'\n")
        shell.stdin.flush()
        lines = []
        while (line := shell.stdout.readline()) != "<done>\n":
            assert line
            lines.append(line)
        return "".join(lines)

    for command, shown in examples:
        if command.endswith("approve --list"):  # the session in the background has yet to ask
            wait_for(lambda command=command: "asks" in output(command))
        printed, pattern = output(command), ".*".join(map(re.escape, shown.split("...")))
        assert re.fullmatch(pattern, printed, re.DOTALL), f"$ {command}\n{printed}"
