"""Users meet two words for what an agent cannot touch: closed and protected."""

import ast
import re

import pytest

from support import CHECKOUT, manual

OTHERS = r"(?:(?:un)?cover|(?:un)?guard|(?:dis)?arm|withhold)(?:s|ed|ing)?|denie[ds]|withheld"
# Code, flags, file names and the C library's own text keep their spelling.
SPELLED = r"(?s:```.*?```)|`[^`]*`|--[\w-]+|\.disarmed|[Pp]ermission denied"
SQL = r"\b(SELECT|INSERT|DELETE|FROM) |^[\w, ]+, count$"


def other_words(text):
    return re.findall(rf"(?i)\b(?:{OTHERS})\b", re.sub(SPELLED, "", text))


def messages(path):
    """Each string of a module that has a space. Of docstrings, only those that `--help` prints."""
    tree = ast.parse(path.read_text())
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value
        is_shown = id(node) not in docstrings or path.parent.name in ("cli", "modules")
        if is_text and is_shown and not re.search(SQL, node.value):
            yield node.lineno, node.value


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("it is Covered, denied or withheld", ["Covered", "denied", "withheld"]),
        ("`log --denied` shows NAME.disarmed: Permission denied", []),
    ],
)
def test_the_other_words_are_recognised(text, found):
    assert other_words(text) == found


def test_messages_use_no_other_word():
    sources = [*(CHECKOUT / "agentuser").rglob("*.py"), *(CHECKOUT / "ansible_collections").rglob("*.py")]
    found = [(path.name, line, text) for path in sources for line, text in messages(path)]
    assert len(found) > 1000
    assert [one for one in found if other_words(one[2])] == []


def test_the_manual_uses_no_other_word():
    pages = [*manual.PAGES, *(CHECKOUT / "ansible_collections").rglob("*.md")]
    assert len(pages) > 20
    assert {page.name: found for page in pages if (found := other_words(page.read_text()))} == {}
