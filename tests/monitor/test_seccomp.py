"""The filter, as the kernel applies it. The lists are written out again, so that no entry goes unnoticed."""

import platform
import signal
import socket

import pytest

from support.syscalls import PASSES, answers

NEVER = """
    acct add_key bpf delete_module fanotify_init finit_module init_module ioperm iopl kexec_file_load
    kexec_load keyctl lookup_dcookie modify_ldt open_by_handle_at perf_event_open quotactl quotactl_fd reboot
    request_key swapoff swapon syslog uselib userfaultfd vhangup
"""
OPEN_TREE_ATTR = 467
MOUNTING = f"""
    chroot fsconfig fsmount fsopen fspick mount mount_setattr move_mount open_tree {OPEN_TREE_ATTR} pivot_root
    setns umount2
"""
CLONE_NEW = {"NS": 17, "CGROUP": 25, "UTS": 26, "IPC": 27, "USER": 28, "PID": 29, "NET": 30}  # bit numbers
CLONE_FILES = 0x400
TIOCSTI, TIOCGWINSZ, TIOCLINUX = 0x5412, 0x5413, 0x541C
UPPER_HALF = 1 << 32  # the kernel ignores it in an int, so it must be no way round the filter
USUAL_FAMILIES = {socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK}

every_kind_of_session = pytest.mark.parametrize(
    "session", [(), ("--nested",), ("--bare",)], ids=["usual", "nested", "bare"]
)


def assert_filtered(user, session, refused, error, allowed):
    """Outside, all these calls reach the kernel. In the session, only the allowed ones do."""
    outside = answers(user, [*refused, *allowed])
    assert set(outside.values()) == {PASSES}
    inside = answers(user, [*refused, *allowed], session)
    assert inside == {call: error if call in refused else PASSES for call in outside}


@every_kind_of_session
def test_calls_that_ordinary_work_does_not_need_are_refused(alice, session):
    assert_filtered(alice, session, NEVER.split(), "EPERM", ["getppid", "ptrace"])


def test_a_keyring_that_the_owner_can_open_is_closed_to_the_agent(alice):
    own_keyring = "keyctl 0 -2 1"  # KEYCTL_GET_KEYRING_ID of KEY_SPEC_PROCESS_KEYRING, made if need be
    assert answers(alice, [own_keyring], carry_out=True) == {own_keyring: "done"}
    assert answers(alice, [own_keyring], (), carry_out=True) == {own_keyring: "EPERM"}


@every_kind_of_session
def test_io_uring_seems_absent(alice, session):
    """Programs fall back on ENOSYS. A kernel that has the calls objects to these arguments instead."""
    calls = ["io_uring_setup", "io_uring_enter -1", "io_uring_register -1"]
    if "ENOSYS" in answers(alice, calls, carry_out=True).values():
        pytest.skip("this kernel has no io_uring")
    assert answers(alice, calls, session, carry_out=True) == dict.fromkeys(calls, "ENOSYS")


def test_calls_that_are_newer_than_the_filter_seem_absent(alice):
    calls = ["468", "469"]  # file_getattr and file_setattr
    if "ENOSYS" in answers(alice, calls, carry_out=True).values():
        pytest.skip("this kernel has no call that is newer than the filter")
    assert answers(alice, calls, (), carry_out=True) == dict.fromkeys(calls, "ENOSYS")


@every_kind_of_session
def test_only_the_usual_socket_families_can_be_opened(alice, session):
    def sockets(families):
        return [f"socket {family | high} 1" for family in families for high in (0, UPPER_HALF)]

    rare = set(range(64)) - USUAL_FAMILIES
    assert socket.AF_VSOCK in rare
    assert_filtered(alice, session, sockets(rare), "EAFNOSUPPORT", sockets(USUAL_FAMILIES))


def test_read_all_opens_no_unix_socket_that_could_name_a_peer(root):
    """One of a datagram pair can still send to any path."""
    kinds = [
        kind | flag for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW) for flag in (0, socket.SOCK_CLOEXEC)
    ]
    refused = ["socket 1 1", *(f"socketpair 1 {kind}" for kind in kinds)]
    assert_filtered(root, ("--profile", "read-all"), refused, "EAFNOSUPPORT", ["socketpair 1 1"])


@every_kind_of_session
def test_no_terminal_can_be_typed_into(alice, session):
    typing = [f"ioctl 0 {request | high}" for request in (TIOCSTI, TIOCLINUX) for high in (0, UPPER_HALF)]
    assert_filtered(alice, session, typing, "EPERM", [f"ioctl 0 {TIOCGWINSZ}"])


def test_mounts_are_refused_unless_nested(alice):
    assert_filtered(alice, (), MOUNTING.split(), "EPERM", ["chdir"])
    assert set(answers(alice, MOUNTING.split(), ("--nested",)).values()) == {PASSES}


def test_every_kind_of_namespace_is_refused_unless_nested(alice):
    calls = [
        f"{call} {1 << bit | other}"
        for call in ("clone", "unshare")
        for bit in CLONE_NEW.values()
        for other in (0, CLONE_FILES)
    ]
    assert_filtered(alice, (), calls, "EPERM", [f"clone {CLONE_FILES}", f"unshare {CLONE_FILES}"])
    assert set(answers(alice, calls, ("--nested",)).values()) == {PASSES}


def test_clone3_whose_flags_no_filter_can_see_seems_absent_unless_nested(alice):
    assert answers(alice, ["clone3"], ("--nested",), carry_out=True) == {"clone3": "EINVAL"}
    assert answers(alice, ["clone3"], (), carry_out=True) == {"clone3": "ENOSYS"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the machine code is x86's")
@pytest.mark.parametrize(
    "getpid", ["b8 14000000 cd80 c3", "b8 27000040 0f05 c3"], ids=["i386", "x32"]
)  # mov eax, NUMBER; int 0x80 or syscall; ret
def test_a_32_bit_call_kills_the_whole_process(alice, getpid):
    script = f"""
import ctypes, mmap, os, threading
page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
page.write(bytes.fromhex("{getpid}"))
call = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))
thread = threading.Thread(target=call)
thread.start()
thread.join(10)
os._exit(0)
"""
    outside = alice.call("python3", "-c", script, check=False)
    if outside.returncode == -signal.SIGSEGV:
        pytest.skip("this kernel takes no 32-bit calls")
    assert outside.returncode == 0, outside.stderr
    assert alice.au("run", "--", "python3", "-c", script, check=False).returncode == 128 + signal.SIGSYS
