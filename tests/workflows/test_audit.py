"""What the log holds, and what root is never made to read."""

import json


def test_each_kind_of_change_is_logged_and_no_secret_is(alice, project):
    changes = [
        ("create", "default"),
        ("grant", "proj", "r"),
        ("deny", "proj/src"),
        ("revoke", "proj"),
        ("net", "allow", "example.test"),
        ("net", "revoke", "example.test"),
        ("secret", "add", "api", "--host", "api.example.test"),
        ("token", "issue", "api"),
        ("token", "revoke", "api"),
        ("reset",),
        ("destroy", "default"),
    ]
    for change in changes:
        alice.au(*change, input="a-secret-value")
    records = alice.json("log")["records"]
    assert len(records) == len(changes) and {record["actor"] for record in records} == {alice.name}
    for change, record in zip(changes, records, strict=True):
        assert change[0] in record["action"]
    assert "api.example.test" in json.dumps(records) and "a-secret" not in json.dumps(records)


def test_profiles_and_policy_files_are_read_with_the_callers_rights(alice, root):
    closed = f"/srv/{alice.name}.toml"
    root.write(closed, "word_of_roots = 1", 0o600)
    alice.sh(f"mkdir -p .config/agentuser/profiles && ln -s {closed} .config/agentuser/profiles/linked.toml")
    commands = ("create", "a", "--profile", "linked"), ("apply", closed)
    for command in commands:
        said = alice.au(*command, check=False).stderr
        assert "permission denied" in said.lower() and "word_of_roots" not in said
    root.call("chmod", "644", closed)
    for command in commands:
        assert "word_of_roots" in alice.au(*command, check=False).stderr
