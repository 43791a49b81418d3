"""Which steps of `apply` only take access away, and so may be taken although others fail."""

import pytest

from agentuser.model import fleet, narrowing
from agentuser.model.fleet import DENY, NET, PATH, TOKEN


def plan(text):
    return fleet.parse(f"[agents.ci]\n{text}".encode(), "file", lambda path, _: f"/{path}").agents[0]


def token(*rules):
    return f"tokens = [{{ secret = 's', allow = {list(rules)} }}]"


@pytest.mark.parametrize(
    ("more", "less", "kind", "key"),
    [
        ("paths.a = 'r'", "", PATH, "/a"),
        ("paths.a = 'rw'", "paths.a = 'r'", PATH, "/a"),
        ("paths.a = 'r'", "paths.a = { rights = 'r', ttl = '1h', no_inherit = true }", PATH, "/a"),
        ("paths.a = { rights = 'r', ttl = '1d' }", "paths.a = { rights = 'r', ttl = '2h' }", PATH, "/a"),
        ("paths.a = { rights = 'r', include_private = true }", "paths.a = 'r'", PATH, "/a"),
        ("paths.a = { rights = 'rw', unprotect = ['.envrc'] }", "paths.a = 'rw'", PATH, "/a"),
        ("paths.a = 'r'", "paths.a = { rights = 'r', sensitive = true }", PATH, "/a"),
        ("paths.a = 'rw'", "paths = { a = 'rw', 'a/b' = 'r' }", PATH, "/a/b"),
        ("paths = { a = 'r', 'a/b' = 'rw' }", "paths.a = 'r'", PATH, "/a/b"),
        ("paths.a = 'r'", "paths.a = 'r'\ndeny = ['a/b']", DENY, "/a/b"),
        ("net = ['a.org']", "", NET, "a.org"),
        ("net = [{ host = 'a.org', local = true }]", "net = ['a.org']", NET, "a.org"),
        (token(), token("GET /a"), TOKEN, "s"),
        (token("GET /a", "GET /b"), token("GET /a"), TOKEN, "s"),
    ],
)
def test_a_step_takes_away_in_one_direction_only(more, less, kind, key):
    assert narrowing.takes_away(plan(more), plan(less), kind, key)
    assert not narrowing.takes_away(plan(less), plan(more), kind, key)
    assert not narrowing.takes_away(plan(more), plan(more), kind, key)


@pytest.mark.parametrize(
    ("held", "wanted"),
    [
        ("paths.'a/b' = 'rw'", "paths.'a/b' = 'rx'"),
        ("paths.a = 'rw'\ndeny = ['a/b']", "paths = { a = 'rw', 'a/b' = 'r' }"),
        ("paths = { a = 'rw', 'a/b' = 'r' }", "paths.a = 'r'"),
        ("paths.'a/b' = 'r'", "paths.a = 'r'"),
    ],
)
def test_a_step_that_gives_something_or_relies_on_another_waits(held, wanted):
    assert not narrowing.takes_away(plan(held), plan(wanted), PATH, "/a/b")
