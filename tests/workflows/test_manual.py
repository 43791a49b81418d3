"""The manual's examples are run as they stand, and its reference is the code's."""

import re
import runpy

import pytest

from support import CHECKOUT, manual


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_each_command_prints_what_the_page_shows(alice, page):
    manual.follow(alice, manual.section(page))


def test_the_reference_is_up_to_date():
    script = runpy.run_path(CHECKOUT / "scripts/reference")
    assert script["page"]() == script["PAGE"].read_text(), "run scripts/reference"


def test_every_link_leads_somewhere():
    for page in [*manual.PAGES, CHECKOUT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                known = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
                assert anchor in known, (page.name, path, anchor)
