"""The table names its handlers in strings, which no type checker follows."""

import subprocess
import sys
from typing import get_type_hints

from agentuser.protocol.requests import Request
from agentuser.service.request_table import TABLE, load
from support import CHECKOUT


def test_every_request_has_a_handler_that_takes_it():
    assert set(TABLE) == set(Request.FAMILY.values())
    for kind, traits in TABLE.items():
        assert get_type_hints(load(traits.handler))["request"] is kind
        assert set(traits.command[1:]) <= set(kind.FIELDS)
        assert not traits.find_agent or callable(load(traits.find_agent))


def test_what_takes_access_away_cuts_first_and_is_audited():
    for traits in TABLE.values():
        assert traits.cut or not traits.takes_away
        assert traits.audit or traits.locking != "agent"


def loaded_by(*modules):
    script = f"import sys, {', '.join(f'agentuser.service.{name}' for name in modules)}; print(*sys.modules)"
    command = [sys.executable, "-B", "-S", "-c", script]
    loaded = set(subprocess.check_output(command, cwd=CHECKOUT, text=True).split())
    assert "agentuser.service.request_table" in loaded
    return loaded


def handlers_loaded_by(*modules):
    return {traits.handler.partition(":")[0] for traits in TABLE.values()} & loaded_by(*modules)


def test_a_cut_waits_for_no_handlers_import():
    assert not handlers_loaded_by("main", "revoke_first")


def test_a_launch_loads_only_the_handlers_that_it_calls():
    called = {"service.run", "agents.exposure", "network.requests", "tokens.requests"}
    assert handlers_loaded_by("main", "dispatch", "run") == {f"agentuser.{name}" for name in called}


def test_neither_a_launch_nor_a_report_loads_a_slow_library():
    slow = {"dataclasses", "hashlib", "psutil", "shutil", "ssl", "subprocess", "tempfile", "tomllib"}
    assert not slow & loaded_by("main", "dispatch", "run", "reports")
