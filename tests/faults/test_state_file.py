"""A state file that cannot be used is named, and never overwritten."""

import contextlib
import random
import sqlite3
from pathlib import Path

import pytest

from agentuser import layout
from agentuser.store import database
from agentuser.store.places import Places
from support import world

PAGE = 4096
COMMANDS = ("list",), ("create", "other"), ("destroy", "default"), ("gc",), ("run", "--", "true")


def with_sql(sql):
    def change(_, path):
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.executescript(sql)
        return path.read_bytes()

    return change


DAMAGE = {
    "empty": (lambda raw, _: b"", "is damaged"),
    "text": (lambda raw, _: b"not a database\n" * 100, "is damaged"),
    "cut short": (lambda raw, _: raw[: 3 * PAGE + 100], "is damaged"),
    "zeroed header": (lambda raw, _: bytes(100) + raw[100:], "is damaged"),
    "noise": (lambda raw, _: raw[:PAGE] + random.Random(0).randbytes(len(raw) - PAGE), "is damaged"),
    "another program's": (with_sql("PRAGMA application_id = 7"), "is damaged"),
    "a table lost": (with_sql("DROP TABLE agents"), "is damaged"),
    "newer": (with_sql(f"PRAGMA user_version = {database.VERSION + 1}"), "from a newer agentuser"),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.matrix("noise", "newer")
def test_an_unusable_state_file_is_named_and_left_as_it_is(alice, root, client, kind):
    damage, says = DAMAGE[kind]
    project = world.make_project(alice)
    client.grant(project, "rwx")
    state = Path(Places(alice.uid).state)
    good = with_sql("PRAGMA wal_checkpoint(TRUNCATE)")(None, state)
    before = world.files(project), world.traces(alice)
    try:
        state.write_bytes(bad := damage(good, state))
        for user, command in [*((alice, command) for command in COMMANDS), (root, ("gc",))]:
            result = user.au(*command, check=False)
            assert result.returncode == (125 if command[0] == "run" else 1), command
            assert f"the state file {state} " in result.stderr and says in result.stderr, result.stderr
            assert "hint: " in result.stderr and state.read_bytes() == bad
        assert (world.files(project), world.traces(alice)) == before
    finally:
        for leftover in state.parent.glob("state.db-*"):
            leftover.unlink()
        state.write_bytes(good)
    assert alice.run("cat README.md", cwd=project).stdout == "# README.md\n"


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        (b"", "is damaged"),
        (b'{"type": "Ledger", "format": 2, "owners": {"1": []}}', "is damaged"),
        (b'{"format": 3}', "from a newer agentuser"),
        (None, "is missing"),
    ],
)
@pytest.mark.matrix
def test_an_unusable_ledger_is_named_and_no_uid_is_given_twice(alice, root, bad, says):
    first, ledger = alice.json("create", "first")["uid"], Path(layout.LEDGER)
    kept = ledger.rename(f"{ledger}.kept")
    try:
        if bad is not None:
            ledger.write_bytes(bad)
        for user, command in [*((alice, command) for command in COMMANDS), (root, ("gc",))]:
            result = user.au(*command, check=False)
            assert (
                result.returncode and f"the state file {ledger} " in result.stderr and says in result.stderr
            )
            assert (ledger.read_bytes() if ledger.exists() else None) == bad
    finally:
        kept.rename(ledger)
    assert alice.json("create", "second")["uid"] > first


def test_one_owners_damaged_state_stops_no_other_owner(alice, bob):
    alice.au("create", "hers")
    state = Path(Places(alice.uid).state)
    good = with_sql("PRAGMA wal_checkpoint(TRUNCATE)")(None, state)
    try:
        state.write_bytes(b"noise" * 1000)
        assert alice.au("list", check=False).returncode == 1
        assert bob.run("echo works").stdout == "works\n"
    finally:
        state.write_bytes(good)
