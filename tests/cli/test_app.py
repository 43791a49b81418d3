"""A command loads only its own part of the command line."""

import subprocess
import sys

from agentuser.cli import app
from support import CHECKOUT


def test_each_command_is_the_same_when_it_is_built_alone():
    whole = app.build().commands
    for name, command in whole.items():
        alone = app.build(name).commands
        assert [one.name for one in alone[name].params] == [one.name for one in command.params]
        assert len(alone) < len(whole) or name in ("run", "exec", "ask")
    assert set(app.build("misspelt").commands) == set(whole)


def test_list_loads_nothing_for_sessions_profiles_or_policy_files():
    script = "import sys; from agentuser.cli import app; app.build('list'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=CHECKOUT, text=True).split()
    assert "agentuser.api" in loaded
    assert not {f"agentuser.client.{name}" for name in ("launch", "profiles", "converge", "doctor")} & set(
        loaded
    )
