"""What a newcomer relies on in the source."""

import ast
from collections import defaultdict
from pathlib import Path

import agentuser


def test_no_two_classes_share_a_name():
    top, places = Path(agentuser.__file__).parent, defaultdict(list)
    for path in top.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path.relative_to(top)))
    assert len(places) > 100
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
