import os
import pwd
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.configuration import set_hypothesis_home_dir

import support
from agentuser import layout
from agentuser.api import Client
from support import host as hosts

set_hypothesis_home_dir(f"/tmp/hypothesis-{os.geteuid()}")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

_LEFT_OUT = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="also run the tests marked `full`, and whole matrices"
    )
    parser.addoption(
        "--stride", type=int, help="try every Nth step of a sweep, in place of --full's every one"
    )
    parser.addoption("--vm", action="store_true", help="run the booted guest: alone, or beside --full")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "host: needs root on a private host, though it uses no fixture that does"
    )
    config.addinivalue_line(
        "markers", "matrix(*ids): without --full, run only these cases, or else the first"
    )
    if os.geteuid() == 0 and not support.in_private_host():
        raise pytest.UsageError(
            "as root, a test could change this machine; run scripts/test, or pytest as an ordinary user"
        )
    if hasattr(config, "workerinput"):
        config.option.basetemp = None  # pytest-xdist chose a folder on another host


def pytest_unconfigure(config):
    """The last line, in one form whatever happened. An error in a fixture or an import is a failure."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if not reporter or not reporter.stats or hasattr(config, "workerinput") or config.option.collectonly:
        return

    def tests(*outcomes):
        return {report.nodeid for outcome in outcomes for report in reporter.stats.get(outcome, ())}

    if left_out := config.stash.get(_LEFT_OUT, 0):
        reporter.write_line(f"{left_out} tests need a private host and were left out; run: sudo scripts/test")
    failed, skipped = tests("failed", "error"), tests("skipped", "xfailed")
    line = f"{len(tests('passed', 'xpassed') - failed)} passed, {len(failed)} failed"
    reporter.write_line(line + (f", {len(skipped)} skipped" if skipped else ""))


def pytest_collection_modifyitems(config, items):
    full, vm = config.getoption("--full"), config.getoption("--vm")

    first_cases = {}

    def is_sample(item):
        if not (matrix := item.get_closest_marker("matrix")):
            return True
        case = item.callspec.id
        return case in (matrix.args or [first_cases.setdefault(item.function, case)])

    def is_wanted(item):
        if item.get_closest_marker("vm"):
            return vm
        return full or (not vm and not item.get_closest_marker("full") and is_sample(item))

    wanted = list(filter(is_wanted, items))
    possible = [item for item in wanted if support.in_private_host() or not _needs_host(item)]
    config.stash[_LEFT_OUT] = len(wanted) - len(possible)
    config.hook.pytest_deselected(items=list(set(items) - set(possible)))
    # The guest takes longest, so it starts first.
    items[:] = sorted(possible, key=lambda item: not item.get_closest_marker("vm"))


def _needs_host(item):
    uses_one = not {"installed", "fresh_host"}.isdisjoint(item.fixturenames)
    return uses_one or any(map(item.get_closest_marker, ("host", "vm")))


@pytest.fixture(scope="session")
def installed():
    """This private host, with the working tree installed."""
    host = hosts.Host()
    host.install()
    return host


@pytest.fixture
def fresh_host():
    """A second private host, with nothing installed."""
    with hosts.fresh_host() as host:
        yield host


@pytest.fixture
def make_user(installed):
    """make_user(name, member=True): a fresh account, whose processes and agents end with the test."""
    users = []

    def make(name, member=True):
        users.append(installed.add_user(name, member))
        return users[-1]

    yield make
    for user in users:
        user.end_processes()
    _destroy_agents(user.name for user in users)


@pytest.fixture
def alice(make_user):
    return make_user("alice")


@pytest.fixture
def bob(make_user):
    return make_user("bob")


@pytest.fixture
def outsider(make_user):
    """An account that is not in the agentuser group."""
    return make_user("outsider", member=False)


@pytest.fixture
def root(installed):
    yield installed.root
    installed.root.end_processes()
    _destroy_agents(["root"])


@pytest.fixture
def project(alice):
    """alice's git project ~/proj (README.md, src/main.py), next to ~/notes.txt."""
    return hosts.make_project(alice)


@pytest.fixture
def host_policy(make_user):
    """host_policy(text) writes the host policy. It is put back before the test's agents are destroyed."""
    path = Path(layout.CONFIG)
    before = path.read_bytes() if path.exists() else None

    def write(text):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    yield write
    if before is None:
        path.unlink(missing_ok=True)
    else:
        path.write_bytes(before)


@pytest.fixture
def new_git(installed):
    """For this test, the host's git is one that has reftable, for sessions and the service too."""
    if not support.NEW_GIT.exists():
        pytest.skip("needs git 2.45, or micromamba to fetch it")
    git, kept, copy = Path("/usr/bin/git"), Path("/usr/bin/git.old"), Path("/usr/local/lib/new-git")
    if support.NEW_GIT.samefile(git):
        yield
        return
    if not copy.exists():  # sessions do not see the test cache
        shutil.copytree(support.NEW_GIT.parent.parent, copy)
    git.rename(kept)
    git.symlink_to(copy / "bin/git")
    yield
    kept.replace(git)


@pytest.fixture
def wait_for():
    return support.wait_for


@pytest.fixture
def snapshot():
    return support.snapshot


def _agents_accounts():
    return [account.pw_name for account in pwd.getpwall() if account.pw_dir.startswith(layout.AGENTS_DIR)]


def _destroy_agents(owners):
    """Every request costs a process, so the list is asked for only if an account does not name its agent."""
    clients = {owner: Client(owner=owner) for owner in owners}
    for account in _agents_accounts():
        if (plain := re.fullmatch(r"au-(\w+)-([a-z]+)", account)) and plain[1] in clients:
            clients[plain[1]].destroy(plain[2], force=True)
    for client in clients.values():
        for agent in client.agents() if _agents_accounts() else ():
            client.destroy(agent["name"], force=True)
