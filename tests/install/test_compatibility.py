"""The fingerprint changes with the state's format and the messages, and with nothing else."""

import shutil
import subprocess
import sys

from agentuser.store import database
from support import CHECKOUT

MESSAGES = """
from typing import Literal, NamedTuple
from agentuser.protocol.wire import Message

class Point(NamedTuple):
    x: int

class Probe(Message, tag="probe"):
    kind: Literal["a"]
    points: list[Point] | None = None
"""


def test_only_a_new_format_or_a_changed_message_changes_the_fingerprint(tmp_path):
    package = shutil.copytree(CHECKOUT / "agentuser", tmp_path / "agentuser")

    def fingerprint(messages, module="probe"):
        (path := package / f"{module}.py").write_text(messages)
        program = "from agentuser.install.compatibility import fingerprint; print(fingerprint())"
        found = subprocess.check_output([sys.executable, "-B", "-c", program], cwd=tmp_path)
        path.unlink()
        return found

    first = fingerprint(MESSAGES)
    renamed = MESSAGES.replace("Point", "Spot").replace("Probe", "Trial") + "# A comment\n"
    assert fingerprint(renamed, "protocol/moved") == first
    for old, new in (
        ('"probe"', '"trial"'),
        ("kind", "sort"),
        ('"a"', '"b"'),
        ("x: int", "x: str"),
        (" = None", ""),
    ):
        assert fingerprint(MESSAGES.replace(old, new)) != first, new
    (package / f"store/schema/{database.VERSION}/9-more.sql").write_text("CREATE TABLE more (id);\n")
    assert fingerprint(MESSAGES) != first
