"""Every later agentuser must open a state file of format 1, with nothing lost."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

from agentuser import layout
from agentuser.store.database import VERSION
from agentuser.store.database import Store

OWNER = 20000  # alice, in the fixture


def restore(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(Path(__file__).with_name("state-1.sql").read_text())
    os.chmod(path, 0o600)
    return str(path)


def shape(store):
    """All but the comments and spacing of the schema."""
    return {
        (kind, name): [
            store.rows(f"PRAGMA {pragma}({name})")
            for pragma in ("table_xinfo", "foreign_key_list", "index_xinfo")
        ]
        for kind, name in store.rows("SELECT type, name FROM sqlite_schema")
    }


def test_format_1_migrates_to_what_a_new_file_gets(tmp_path):
    """So a change to the schema needs a new format, in a folder of its own."""
    old, new = Store(restore(tmp_path / "old.db")), Store(str(tmp_path / "new.db"))
    with contextlib.closing(old), contextlib.closing(new):
        assert shape(old) == shape(new)
        assert old.value("PRAGMA user_version") == VERSION
        assert old.rows("PRAGMA integrity_check") == [("ok",)] and old.rows("PRAGMA foreign_key_check") == []


def test_format_1_opens_whole(fresh_host, tmp_path):
    fresh_host.install()
    root = fresh_host.root
    root.sh(f"useradd --no-log-init --uid {OWNER} alice")
    shutil.copy(restore(tmp_path / "old.db"), fresh_host.path(layout.STATE))

    def ask(*args):
        return root.json(*args, "--owner", "alice")

    agents = {agent["name"]: agent for agent in ask("list")["agents"]}
    worker, helper = agents.pop("worker"), agents.pop("helper")
    assert not agents and (helper["ttl"], helper["expires"]) == (30 * 86400, "2100-01-01T00:00:00Z")
    assert [
        (g["path"], g["rights"], g["unprotect"], g["sensitive"]) for g in worker["grants"] + helper["grants"]
    ] == [
        ("/home/alice/proj", "rwx", [".envrc"], False),
        ("/home/alice/data", "r", [], True),
    ]
    assert worker["denies"] == [{"path": "/home/alice/proj/docs"}]
    assert {(n["host"], n["local"]) for n in worker["net"]} == {
        ("example.test", False),
        ("db.example.test:5432", True),
    }
    assert [item["port"] for item in worker["published"]] == [3000]
    assert [(t["secret"], t["issuer"], t["allow"], t["reveal"]) for t in worker["tokens"]] == [
        ("api", "fixed", ["GET /v1/*"], False),
        ("cli", "command", [], True),
    ]
    same = "secret", "add", "api", "--host", "api.example.test", "--env", "API_KEY", "--owner", "alice"
    assert not root.json(*same, input="not-a-real-secret")["changed"]
    assert "Makefile" in str(ask("review", "-a", "worker"))
    assert "/home/alice/proj" in str(ask("exposure", "-a", "worker"))
    assert {"create", "grant", "run", "lookup"} <= {record["action"] for record in ask("log")["records"]}
    assert ask("create", "third")["uid"] > max(worker["uid"], helper["uid"])
