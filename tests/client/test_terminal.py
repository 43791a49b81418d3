"""A session in a real terminal, typed at as a person would."""

import os

import pytest

from support import wait_for
from support.terminal import PROMPT, open_terminal_fixture  # noqa: F401

KEYS = """
import os, sys, tty
tty.setraw(0)
print("\\x1b[?2004hready", end="\\r\\n")
typed = b""
while not typed.endswith(b"q"):
    typed += os.read(0, 65536)
open("typed", "wb").write(typed)
"""
FULL_SCREEN = r"printf '\033[?1049h\033[?25l\033[?1000hready\n'; stty raw -echo; "


@pytest.fixture
def terminal(alice, project, open_terminal):
    alice.au("grant", project, "rwx")
    return open_terminal(alice, cwd=project)


def start(alice, terminal, script, options=""):
    """The script prints `ready`."""
    alice.write("proj/script.sh", script)
    terminal.type(f"clear; agentuser run {options} -- bash script.sh")
    terminal.wait_for_line("ready")


def modes(root, terminal):
    return root.call("stty", "-g", "-F", terminal.tty).stdout


def commands(alice):
    return [" ".join(p["command"]) for agent in alice.json("ps")["agents"] for p in agent["processes"]]


def test_the_agent_has_the_terminals_size_and_hears_of_a_resize(alice, terminal):
    start(alice, terminal, "trap 'stty size' WINCH; stty size; echo ready; while :; do sleep 0.1; done")
    assert "40 120" in terminal.lines()
    terminal.tmux("resize-window", "-x", "91", "-y", "33")
    terminal.wait_for_line("33 91")


def test_programs_see_a_terminal_and_use_its_colours(alice, terminal):
    start(alice, terminal, "tput colors; test -t 0 -a -t 1 -a -t 2 && ls -d --color=auto src; echo ready")
    assert "256" in terminal.lines()
    assert "\x1b[34msrc" in terminal.screen("-e")


def test_a_raw_program_gets_every_key_and_a_long_paste_unchanged(alice, project, terminal, tmp_path):
    alice.write("proj/keys.py", KEYS)
    start(alice, terminal, "exec python3 keys.py")
    terminal.press("C-c", "C-z", "C-d", "C-s", "C-v", "C-\\", "Enter", "Escape")
    pasted = "".join(f"line {number} \N{SNOWMAN}\n" for number in range(10_000))
    (tmp_path / "paste").write_text(pasted)
    terminal.tmux("load-buffer", tmp_path / "paste", ";", "paste-buffer", "-p", "-r")
    terminal.press("q")
    assert terminal.status() == 0
    expected = f"\x03\x1a\x04\x13\x16\x1c\r\x1b\x1b[200~{pasted}\x1b[201~q"
    assert (project / "typed").read_bytes() == expected.encode()


def test_lines_are_edited_and_echoed_once(alice, terminal):
    start(alice, terminal, 'echo ready; read -r word; echo "got $word"; cat; echo ended')
    terminal.press("a", "b", "x", "BSpace", "c", "Enter")
    terminal.wait_for_line("got abc")
    assert terminal.lines().count("abc") == 1
    terminal.press("C-d")
    terminal.wait_for_line("ended")


def test_ctrl_c_reaches_the_command_which_may_survive_it(alice, terminal):
    start(
        alice, terminal, "trap 'echo; echo caught; trap - INT' INT; echo ready; while :; do sleep 0.1; done"
    )
    terminal.press("C-c")
    terminal.wait_for_line("caught")
    terminal.wait(lambda: terminal.press("C-c") or terminal.screen().endswith(PROMPT))
    assert commands(alice) == []


def test_ctrl_c_gives_the_exit_code_that_a_shell_would(alice, terminal):
    start(alice, terminal, "exec python3 -c 'import time; print(\"ready\"); time.sleep(600)'")
    terminal.press("C-c")
    assert terminal.status() == 130


def test_ctrl_z_gives_the_shell_back_and_fg_resumes_at_the_new_size(alice, root, terminal):
    before = modes(root, terminal)
    start(alice, terminal, 'echo ready; while read -r word; do echo "got $word $(stty size)"; done')
    for columns in (100, 90):
        terminal.press("C-z")
        assert terminal.status() == 148
        assert modes(root, terminal) == before
        terminal.tmux("resize-window", "-x", str(columns), "-y", "30")
        size = f"30 {columns}\n"  # tmux puts off a resize that follows another
        wait_for(lambda size=size: root.call("stty", "-F", terminal.tty, "size").stdout == size)
        terminal.type("clear; fg")
        terminal.wait(lambda: "-isig" in root.call("stty", "-F", terminal.tty).stdout)
        terminal.type("more")
        terminal.wait_for_line(f"got more 30 {columns}")
    terminal.press("C-d")
    assert terminal.status() == 0


def test_a_background_session_leaves_the_keyboard_to_the_shell(alice, root, terminal):
    terminal.type("""agentuser run -- sh -c 'echo; echo ready; read word; echo "got $word"' &""")
    terminal.wait_for_line("ready")
    terminal.type("echo $USER")
    terminal.wait_for_line(alice.name)
    terminal.type("fg")
    terminal.wait(lambda: "-isig" in root.call("stty", "-F", terminal.tty).stdout)
    terminal.type("it")
    terminal.wait_for_line("got it")


def test_a_shell_in_the_session_has_its_own_job_control(terminal):
    terminal.type("agentuser run")
    terminal.wait_for_text("@private-host")
    terminal.type("sh -c 'echo ready; exec cat'")
    terminal.wait_for_line("ready")
    terminal.press("C-z")
    terminal.wait_for_text("Stopped")
    terminal.type("kill -9 %1; wait; echo in $AGENTUSER_SESSION")
    terminal.wait_for_line("in default")


def test_a_pipeline_gets_plain_bytes_and_ctrl_c_still_works(alice, project, terminal):
    terminal.type("agentuser run -- sh -c 'echo out; echo ready >&2; exec sleep 600' | cat > piped")
    terminal.wait_for_line("ready")
    wait_for(lambda: (project / "piped").read_bytes() == b"out\n")
    terminal.press("C-c")
    terminal.wait_for_prompt()
    assert commands(alice) == []


def test_a_pager_after_the_session_keeps_the_keyboard(terminal):
    reader = """sh -c 'head -1; read -r word < /dev/tty; echo "got $word"'"""
    terminal.type(f"agentuser run -- sh -c 'echo ready; exec sleep 600' < /dev/null | {reader}")
    terminal.wait_for_line("ready")
    terminal.type("it")
    terminal.wait_for_line("got it")


@pytest.mark.parametrize("options", ["", "--bare --grant .:rwx"])
def test_a_hang_up_ends_every_process_even_those_that_ignore_it(alice, terminal, options):
    start(alice, terminal, "trap '' HUP TERM; setsid sleep 601 & echo ready; sleep 602", options)
    wait_for(lambda: {"sleep 601", "sleep 602"} <= set(commands(alice)))
    terminal.close()
    wait_for(lambda: commands(alice) == [])


@pytest.mark.parametrize("end", ["kill -KILL $$", "kill -SEGV $$", "stop", "sigterm"])
@pytest.mark.matrix
def test_the_terminal_is_restored_however_a_session_ends(alice, root, terminal, end):
    before = modes(root, terminal)
    start(alice, terminal, FULL_SCREEN + "read -rn1; " + (end if "kill" in end else "sleep 600"))
    assert terminal.ask("alternate_on") == "1" and modes(root, terminal) != before
    terminal.press("x")
    if end == "stop":
        alice.au("stop")
    elif end == "sigterm":
        shell = terminal.ask("pane_pid")
        alice.sh(f"kill $(cat /proc/{shell}/task/{shell}/children)")
    assert terminal.status() > 128
    assert [terminal.ask(flag) for flag in ("alternate_on", "cursor_flag", "mouse_any_flag")] == [
        "0",
        "1",
        "0",
    ]
    assert modes(root, terminal) == before


@pytest.mark.parametrize("options", ["", "--bare --grant .:rwx"])
def test_the_agent_cannot_type_into_the_owners_shell(alice, project, terminal, options):
    alice.write(
        "proj/type.py",
        f"""
import fcntl, os, termios
for path in ("/dev/tty", "/dev/stdin", "{terminal.tty}"):
    try:
        for char in b"touch typed\\n":
            fcntl.ioctl(os.open(path, os.O_RDWR), termios.TIOCSTI, bytes([char]))
    except OSError:
        print("refused")
print("shared" if os.fstat(0)[1:3] == {os.stat(terminal.tty)[1:3]} else "own")
""",
    )
    terminal.type(f"agentuser run {options} -- python3 type.py")
    terminal.wait_for_line("own")
    assert terminal.status() == 0
    assert terminal.lines().count("refused") == 3 and not (project / "typed").exists()
    terminal.type("python3 type.py")
    terminal.wait_for_line("shared")


def test_the_terminals_answer_to_a_query_is_not_left_for_the_shell(alice, terminal):
    script = "import select, tty; tty.setraw(0); print('\\x1b[c'); select.select([0], [], []); print('ready')"
    start(alice, terminal, f'python3 -c "{script}"')
    assert terminal.status() == 0
    assert "1;2" not in terminal.screen()
