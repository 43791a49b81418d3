"""The manual's examples are run as they stand, and its reference is the code's."""

import re
import runpy

import pytest

from support import CHECKOUT, wait_for

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CONTRIBUTING.md", *(CHECKOUT / "docs").glob("*.md")]


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_each_command_prints_what_the_page_shows(alice, page):
    """`...` stands for any text."""
    blocks = "".join(re.findall(r"(?s)```console\n(.*?)```", (CHECKOUT / page).read_text()))
    examples = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", blocks)
    assert len(examples) > 3
    shell = alice.spawn("bash")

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
        printed = output(command)
        assert re.fullmatch("(?s)" + ".*".join(map(re.escape, shown.split("..."))), printed), (
            command,
            printed,
        )


def test_the_reference_is_up_to_date():
    script = runpy.run_path(CHECKOUT / "scripts/reference")
    assert script["page"]() == script["PAGE"].read_text(), "run scripts/reference"


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                known = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
                assert anchor in known, (page.name, path, anchor)
