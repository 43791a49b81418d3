"""Root is small: in its modules, its operations and its processes."""

import os
import re
import sys
from pathlib import Path

import grimp
import psutil

from agentuser import layout
from agentuser.linux import credentials
from agentuser.protocol.operations import Operation
from agentuser.store.places import Places
from support import CHECKOUT, wait_for
from support.installs import copy_checkout
from support.remote import Shell

# Names each of our modules that is loaded while the process has uid 0 or a capability.
SPY = """
import os, sys
def audit(event, args):
    if event == "exec" and "/agentuser/" in getattr(args[0], "co_filename", "") and 0 in os.getresuid():
        log = os.open("/run/loaded-as-root", os.O_WRONLY | os.O_APPEND)
        os.write(log, args[0].co_filename.encode() + b"\\n")
if sys.orig_argv[-1].endswith("/agentuser-helper"):
    sys.addaudithook(audit)
"""


# A new one needs its checks, a row in docs/security.md and a case in one of test_hostile_*.py.
OPERATIONS = """
    AddAccount AwaitSession ChangeInodes ChangeMounts CheckHost Connect CountUids EmptyHome EndProcesses
    EndSession GiveFile OpenAuditLog OpenChangeEvents OpenFile OpenMemoryMap PrepareSession ReachOpenChecker
    Record RemoveAccount ReserveUid SetRedirects StartGateway StartSession StopGateway ViewProcesses
"""


def documented(start, end):
    """The modules that a part of docs/security.md names."""
    text = (CHECKOUT / "docs/security.md").read_text().partition(start)[2].partition(end)[0]
    return {"agentuser." + path.replace("/", ".") for path in re.findall(r"`([\w/]+)\.py`", text)}


def monitors_modules():
    return documented("### Reading the monitor", "Besides Python's standard library")


def status(pid):
    return dict(re.findall(r"(\w+):\t(.*)", Path(f"/proc/{pid}/status").read_text()))


def busy_session(alice, project):
    """With a watcher and a gateway."""
    alice.au("secret", "add", "api", "--host", "api.example.test", input="the-real-value")
    shell = Shell(alice, "--grant", ".:rwx", "--token", "api", "--net", "example.test", cwd=project)
    front = psutil.Process(shell.process.pid)
    wait_for(lambda: {"agentuser-event", "agentuser-gw"} <= {one.name() for one in front.children(True)})
    return shell, {one.name(): one for one in front.children(recursive=True)}


def test_the_manual_names_all_that_root_imports():
    graph = grimp.build_graph("agentuser", cache_dir=None, exclude_type_checking_imports=True)

    def with_imports(modules):
        found = modules.union(*map(graph.find_upstream_modules, modules))
        return {name for name in found if not graph.find_children(name)}

    assert with_imports(graph.find_children("agentuser.monitor")) == monitors_modules()
    # These six are named in strings, so the graph does not have them. Three are imported only without root.
    sources = "".join(path.read_text() for path in (CHECKOUT / "agentuser/monitor").glob("*.py"))
    by_name = set(re.findall(r'"(agentuser\.\w+\.\w+)"', sources)) - {
        "agentuser.service.main",
        "agentuser.gateway.main",
        "agentuser.opens.main",
    }
    assert by_name == {"agentuser.session.init", "agentuser.session.engine", "agentuser.service.preload"}
    early = (
        by_name | with_imports({"agentuser.session.init", "agentuser.session.engine"}) - monitors_modules()
    )
    assert early == documented("| Imported early", "\n\n")


def test_the_monitor_has_these_operations_and_no_others():
    assert sorted(Operation.FAMILY) == OPERATIONS.split()


def test_nothing_else_is_loaded_as_root(alice, project):
    site, log = next(Path(layout.INSTALL).glob("lib/*/site-packages")), Path("/run/loaded-as-root")
    log.write_text("")
    (site / "spy.pth").write_text(f"import sys; exec({SPY!r}, {{}})\n")
    try:
        shell, _ = busy_session(alice, project)
        shell("touch new; echo >.envrc")
        shell.close()
        alice.au("doctor", check=False)
        alice.au("destroy", "default")
    finally:
        (site / "spy.pth").unlink()
    paths = {
        Path(line).relative_to(site) for line in log.read_text().splitlines() if line.startswith(str(site))
    }
    loaded = {".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths}
    assert "agentuser.monitor.view" in loaded
    packages = {name.rpartition(".")[0] for name in monitors_modules()}
    assert {name.partition(".")[0] for name in loaded - monitors_modules() - packages} <= {
        "sh",
        "pam",
        "pyseccomp",
    }


def test_two_processes_of_a_session_hold_root_and_neither_is_in_the_project(alice, project):
    _, processes = busy_session(alice, project)
    privileged = set()
    for name, process in processes.items():
        for thread in process.threads():
            found = status(thread.id)
            if "0" in found["Uid"].split() or any(
                int(found[f"Cap{kind}"], 16) for kind in ("Prm", "Eff", "Amb")
            ):
                privileged.add(name)
    assert privileged - {"sudo"} == {"agentuser-root", "agentuser-pam", "agentuser-open"}
    checker = status(processes["agentuser-open"].pid)
    assert "0" not in checker["Uid"].split() and int(checker["CapPrm"], 16) == 1 << credentials.CAP_LEASE

    def held(name):
        return " ".join(os.path.realpath(fd) for fd in Path(f"/proc/{processes[name].pid}/fd").iterdir())

    wait_for(lambda: "inotify" in held("agentuser-event"))
    for name in ("agentuser-root", "agentuser-pam"):
        assert "inotify" not in held(name) and str(project) not in held(name) and "state.db" not in held(name)


def test_the_owner_can_neither_trace_nor_signal_its_service_nor_read_its_state(alice, project):
    shell, processes = busy_session(alice, project)
    own = alice.spawn("sleep", "600")
    wait_for(lambda: status(own.pid)["Name"] == "sleep")
    for name in ("agentuser-run", "agentuser-watch"):
        real, effective, saved, _ = map(int, status(processes[name].pid)["Uid"].split())
        assert effective == alice.uid and real == saved and real not in (0, alice.uid)
    for attempt in ("kill -0 {}", "cat /proc/{}/environ", "true </proc/{}/mem", "ls /proc/{}/fd"):
        alice.sh(attempt.format(own.pid))
        for name in ("agentuser-run", "agentuser-watch"):
            assert alice.sh(attempt.format(processes[name].pid), check=False).returncode, attempt
    state = Path(Places(alice.uid).state)
    assert b"the-real-value" in b"".join(path.read_bytes() for path in state.parent.glob("state.db*"))
    assert "Permission denied" in alice.call("cat", state, check=False).stderr
    alice.sh(f"mkdir -p .config/agentuser; ln -s {state} .config/agentuser/paths.toml")
    try:
        assert "Permission denied" in alice.au("grant", "notes.txt", "r", check=False).stderr
    finally:
        alice.sh("rm .config/agentuser/paths.toml")
    assert shell("echo alive") == "alive"


def test_roots_own_service_has_no_capability(root):
    shell = Shell(root, cwd="/")
    found = status(root.json("show")["sessions"][0]["pid"])
    assert [int(found[f"Cap{kind}"], 16) for kind in ("Prm", "Eff", "Bnd")] == [0, 0, 0]
    assert int(status(os.getpid())["CapEff"], 16) and shell("echo alive") == "alive"


def test_an_issuers_command_has_none_of_the_services_uids_or_descriptors(alice):
    script = "#!/bin/sh\ngrep '^[UG]id' /proc/$$/status >~/ids; ls /proc/self/fd >~/fds\necho value\n"
    alice.write("issue", script, 0o755)
    alice.au("secret", "add", "api", "--host", "api.example.test", "--command", alice.home / "issue")
    alice.au("token", "issue", "api")
    assert re.findall(r"\d+", (alice.home / "ids").read_text()) == [str(alice.uid)] * 4 + [str(alice.gid)] * 4
    assert (alice.home / "fds").read_text().split() == ["0", "1", "2", "3"]


def test_ps_and_limits_work_where_proc_hides_other_users(fresh_host):
    fresh_host.install()
    carol = fresh_host.add_user("carol")
    fresh_host.root.call("mount", "-o", "remount,hidepid=2", "/proc")
    assert carol.sh("ls /proc/1", check=False).returncode
    shell = Shell(carol)
    assert ["sh"] in [one["command"] for one in carol.json("ps")["agents"][0]["processes"]]
    shell.close()
    hog = "python3 -c 'import time; held = b\"x\" * (200 << 20); time.sleep(60)'"
    for options in ((), ("--bare",)):
        assert "memory limit" in carol.run(hog, "--memory", "50M", *options, check=False).stderr


def test_root_can_act_for_an_owner_who_cannot_read_its_copy(fresh_host):
    carol = fresh_host.add_user("carol", member=False)
    carol.sh("mkdir proj; echo hello >proj/file")
    source = copy_checkout(fresh_host, "/root/closed")
    assert carol.call("ls", source, check=False).returncode
    run = "run", "--rm", "--owner", carol.name, "--grant", f"{carol.home}/proj:rw", "--net", "example.test"
    script = f"cd {carol.home}/proj; cat file; touch new; getent hosts example.test | wc -l; sleep 0.6"
    result = fresh_host.root.call(
        sys.executable, "-B", "-m", "agentuser", *run, "--", "sh", "-c", script, cwd=source
    )
    assert (
        result.stdout == "hello\n1\n" and fresh_host.path(carol.home / "proj/new").stat().st_uid == carol.uid
    )
