"""Limits end a session with a message that names them, and `ps` shows what is running."""

import pytest

from support import wait_for

BOTH = pytest.mark.parametrize("how", [[], ["--bare"]], ids=["namespaces", "bare"])
HOLD = 'python3 -c \'import time; held = b"x" * ({} << 20); print("held", flush=True); time.sleep({})\''


def is_idle(user):
    return user.json("ps")["agents"] == []


@BOTH
def test_a_timeout_ends_a_command_that_ignores_signals(alice, how):
    done = alice.run("trap '' TERM; setsid sleep 600 & sleep 600", "--timeout", "1s", *how, check=False)
    assert done.returncode == 124
    assert "time limit of 1s" in done.stderr and "--timeout" in done.stderr
    assert is_idle(alice)
    assert alice.run("echo quick", "--timeout", "10m", *how).stdout == "quick\n"


def test_a_timeout_lets_the_command_clean_up(alice):
    done = alice.run("trap 'echo tidy; exit' TERM; sleep 600 & wait", "--timeout", "3s", check=False)
    assert (done.returncode, done.stdout) == (124, "tidy\n")


@BOTH
def test_a_fork_bomb_ends_with_the_name_of_its_limit(alice, how):
    bomb = "import os\nwhile True:\n    try: os.fork()\n    except OSError: pass"
    done = alice.au("run", "--max-procs", "40", *how, "--", "python3", "-c", bomb, check=False)
    assert done.returncode == 137
    assert "limit of 40 processes" in done.stderr and "--max-procs" in done.stderr
    assert is_idle(alice)
    alice.run("for i in $(seq 30); do sleep 1 & done; wait", "--max-procs", "40", *how)


def test_a_bomb_whose_shared_memory_needs_a_close_look_is_ended_too(alice):
    bomb = "import os\nheld = b'x' * (30 << 20)\nwhile True:\n    try: os.fork()\n    except OSError: pass"
    done = alice.au("run", "--max-procs=100", "--memory=500M", "python3", "-c", bomb, check=False)
    assert done.returncode == 137 and "it went over its" in done.stderr


@pytest.mark.parametrize("niceness", ["0", "5"])
def test_the_command_has_its_callers_priority(alice, niceness):
    script = ("nice", "-n", niceness)
    assert alice.call(*script, "agentuser", "run", "nice").stdout == alice.call(*script, "nice").stdout


def test_the_limit_is_named_when_the_command_dies_of_it_first(alice):
    done = alice.run("while :; do sleep 600 & done", "--max-procs", "10", check=False)
    assert done.returncode == 137 and "limit of 10 processes" in done.stderr


def test_threads_count_as_processes(alice):
    script = (
        "import threading, time\nfor _ in range(25): threading.Thread(target=time.sleep, args=[{}]).start()"
    )
    done = alice.au("run", "--max-procs", "20", "--", "python3", "-c", script.format(600), check=False)
    assert done.returncode == 137 and "limit of 20 processes and threads" in done.stderr
    alice.au("run", "--max-procs", "30", "--", "python3", "-c", script.format(1))


@BOTH
def test_memory_is_added_up_over_processes(alice, how):
    done = alice.run(
        f"{HOLD.format(70, 600)} & {HOLD.format(70, 600)}", "--memory", "120M", *how, check=False
    )
    assert done.returncode == 137
    assert "memory limit of 120 MiB" in done.stderr and "--memory" in done.stderr
    assert is_idle(alice)
    assert alice.run(HOLD.format(70, 1), "--memory", "120M", *how).stdout == "held\n"


def test_memory_that_processes_share_counts_once(alice):
    script = "import os, time; held = b'x' * (70 << 20); os.fork(); os.fork(); time.sleep(1.5)"
    alice.au("run", "--memory", "150M", "--", "python3", "-c", script)


def test_limits_hold_for_a_root_that_may_not_trace(root):
    run = ["setpriv", "--bounding-set=-sys_ptrace", "agentuser", "run", "--memory", "50M", "sh", "-c"]
    done = root.call(*run, HOLD.format(100, 600), check=False)
    assert done.returncode == 137 and "memory limit" in done.stderr
    assert root.call(*run, HOLD.format(1, 0)).stdout == "held\n"


def test_one_sessions_limit_leaves_another_alone(alice):
    other = alice.start("run", "--", "sh", "-c", "for i in $(seq 40); do sleep 600 & done; echo ready; cat")
    assert other.stdout.readline() == "ready\n"
    alice.run("sleep 0.5 | cat", "--max-procs", "5")
    assert alice.run("while :; do sleep 600 & done", "--max-procs", "5", check=False).returncode == 137
    assert other.communicate("still here\n")[0] == "still here\n"


def test_host_policy_sets_the_defaults_and_options_win(alice, host_policy):
    host_policy('timeout = "1s"\nmemory = "50M"\nmax_procs = 10')
    assert "time limit of 1s" in alice.run("sleep 600", check=False).stderr
    host_policy('memory = "50M"\nmax_procs = 10')
    assert "limit of 50 MiB" in alice.run(HOLD.format(70, 600), check=False).stderr
    assert "limit of 10 processes" in alice.run("while :; do sleep 600 & done", check=False).stderr
    many = "for i in $(seq 40); do sleep 1 & done; "
    alice.run(many + HOLD.format(70, 1), "--memory", "1G", "--max-procs", "100")


def test_tmp_and_shm_share_one_cap_which_is_named(alice, host_policy):
    host_policy('tmp_size = "8M"')
    alice.run("head -c 5M /dev/zero > /tmp/a; head -c 20M /dev/zero > ~/big")
    done = alice.run("head -c 5M /dev/zero > /tmp/a && head -c 5M /dev/zero > /dev/shm/b", check=False)
    assert done.returncode == 1 and "/tmp is full, at its limit of 8 MiB" in done.stderr


@pytest.mark.parametrize(
    "option", ["--timeout=0s", "--timeout=5", "--memory=lots", "--max-procs=0", "--max-procs=-1"]
)
def test_a_bad_limit_starts_nothing(alice, option):
    done = alice.run("echo ran", option, check=False)
    assert (done.returncode, done.stdout) == (2, "") and "Traceback" not in done.stderr


def test_ps_shows_the_tree_with_cpu_and_memory_to_its_owner_alone(alice, bob):
    busy = "import time; held = b'x' * (60 << 20)\nwhile time.process_time() < 0.3: pass\ninput('\\n')"
    session = alice.start("run", "--", "sh", "-c", 'python3 -c "$0"; true', busy)
    session.stdout.readline()
    (agent,) = alice.json("ps")["agents"]
    found = {process["name"]: process for process in agent["processes"]}
    assert found["python3"]["ppid"] == found["sh"]["pid"]
    assert found["python3"]["memory"] > 60 << 20 and found["python3"]["cpu_seconds"] >= 0.25
    lines = alice.au("ps").stdout.splitlines()
    assert lines[-1].index("python3 -c") > lines[-2].index("sh -c") and "MiB" in lines[-1]
    assert is_idle(bob)
    session.communicate("\n")
    wait_for(lambda: is_idle(alice))


@BOTH
def test_memory_counts_after_the_main_thread_has_ended(alice, how):
    script = """import ctypes, threading, time
def hold():
    time.sleep(0.5)
    held = b"x" * (400 << 20)
    time.sleep(60)
threading.Thread(target=hold).start()
ctypes.CDLL(None).pthread_exit(None)"""
    done = alice.au("run", "--memory", "100M", *how, "--", "python3", "-c", script, check=False)
    assert done.returncode == 137 and "memory limit" in done.stderr
