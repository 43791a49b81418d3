"""Each layer of a session by itself, in scenes where no other layer would give the same answer."""

import os
import stat
import sys
from pathlib import Path

import pytest

from agentuser import layout
from support.shell import Shell, can

# Runs a command on what looks like a kernel that refuses one call, or refuses it one first argument.
WITHOUT_CALL = """
import errno, os, sys, pyseccomp
call, *first = sys.argv[1].split()
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.set_attr(pyseccomp.Attr.CTL_NNP, 0)
rules.add_rule(pyseccomp.ERRNO(errno.EPERM), call, *(pyseccomp.Arg(0, pyseccomp.EQ, int(n)) for n in first))
rules.load()
os.execv(sys.argv[2], sys.argv[2:])
"""


@pytest.fixture
def mount(root):
    """mount(folder, *arguments) mounts a filesystem on a new folder until the test ends."""
    folders = []

    def make(folder, *arguments):
        root.call("mount", "--mkdir", *arguments, folder)
        folders.append(folder)

    yield make
    for folder in folders:
        root.call("umount", "--lazy", folder)


def mount_options(mountinfo):
    return {fields[4]: set(fields[5].split(",")) for fields in map(str.split, mountinfo.splitlines())}


def test_a_session_shares_no_namespace_with_the_host_or_another_session(alice):
    kinds = ("mnt", "pid", "ipc", "net", "uts", "cgroup")
    script = "readlink " + " ".join(f"/proc/self/ns/{kind}" for kind in kinds)
    hosts = set(alice.sh(script).stdout.split())
    assert len(hosts) == len(kinds) and set(alice.run(script, "--bare").stdout.split()) == hosts
    first, second = (set(shell.do(script)[1].split()) for shell in (Shell(alice), Shell(alice)))
    assert len(first) == len(second) == len(kinds)
    assert (first & hosts, second & hosts, first & second) == (set(), set(), set())


def test_the_hosts_shared_memory_is_out_of_reach(alice):
    segment = alice.sh("ipcmk --shmem 4096 --mode 0666").stdout.split()[-1]
    look = f"ipcs -m -i {segment} | grep bytes=4096"
    assert can(alice, look, "--bare", cwd=None) and not can(alice, look, cwd=None)
    alice.call("ipcrm", "-m", segment)


def test_the_agent_has_its_own_uid_and_gid_and_no_group_of_anyone_elses(alice):
    uid = str(alice.json("create", "default")["uid"])
    assert len(alice.sh("id -G").stdout.split()) > 1
    for options in ((), ("--bare",), ("--nested",)):
        lines = alice.run("grep -E '^(Uid|Gid|Groups):' /proc/self/status", *options).stdout.splitlines()
        assert [line.split()[1:] for line in lines] == [[uid] * 4, [uid] * 4, []]


def test_a_setuid_program_gives_the_agent_nothing(alice, root, mount):
    """Under --bare, where no mount option stands in for no_new_privs."""
    top = f"/srv/{alice.name}"
    mount(top, "-t", "tmpfs", "-o", "mode=755", "tmpfs")
    root.sh(f"install -m 4755 -o {alice.name} /usr/bin/id {top}/id")
    assert root.sh(f"{top}/id -u").stdout == f"{alice.uid}\n"
    assert alice.run(f"{top}/id -u", "--bare").stdout == f"{alice.json('show')['uid']}\n"


def test_system_folders_are_read_only_even_where_their_modes_let_anyone_write(alice, root, mount):
    folders = [f"{top}/{alice.name}" for top in ("/etc", "/opt", "/usr")]
    root.call("mkdir", "-m", "777", *folders)
    folders.append(f"/opt/{alice.name}/another-filesystem")
    mount(folders[-1], "-t", "tmpfs", "-o", "mode=777", "tmpfs")
    bare, shell = Shell(alice, "--bare"), Shell(alice)
    for folder in folders:
        assert bare.can(f"touch {folder}/bare") and shell.can(f"cat {folder}/bare")
        assert "Read-only file system" in shell.do(f"touch {folder}/new")[1]


def test_a_read_grant_is_read_only_even_where_its_modes_let_anyone_write(alice, project):
    alice.write("proj/open", "", 0o666)
    alice.au("grant", "proj", "r")
    assert "Read-only file system" in alice.run("echo a > open", cwd="proj", check=False).stderr
    alice.au("grant", "proj", "rw")
    assert can(alice, "echo a > open")


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("rights", ["rx", "rwx"])
@pytest.mark.matrix
def test_a_grant_brings_no_device_and_no_setuid_bit(alice, mount, rights, when):
    top = alice.home / "disk"
    mount(top, "-t", "tmpfs", "-o", f"dev,suid,mode=755,uid={alice.uid},gid={alice.gid}", "tmpfs")
    alice.write(top / "file", "text")
    assert not os.statvfs(top).f_flag & (os.ST_NOSUID | os.ST_NODEV)

    running = Shell(alice) if when == "during" else None
    alice.au("grant", top, rights)
    shell = running or Shell(alice)
    os.mknod(top / "zero", stat.S_IFCHR, os.makedev(1, 5))  # only now, or the grant would cover it
    os.chmod(top / "zero", 0o666)
    assert "Permission denied" in shell.do(f"head -c1 {top}/zero")[1]
    assert alice.sh(f"head -c1 {top}/zero").stdout == "\0" and shell.can(f"cat {top}/file")
    # no_new_privs hides what nosuid does, and the watcher soon covers a device, so the flags count too.
    assert {"nosuid", "nodev"} <= mount_options(shell.do("cat /proc/self/mountinfo")[1])[str(top)]


def test_no_mount_honours_setuid_and_only_dev_holds_devices(alice, project):
    alice.write("proj/.env", "KEY=secret")
    alice.au("grant", "proj", "rwx")
    found = mount_options(alice.run("cat /proc/self/mountinfo").stdout)
    assert {"/", "/usr", "/tmp", str(project), alice.json("show")["home"]} <= found.keys()
    # These single files of root's replace the host's.
    found = {path: flags for path, flags in found.items() if not path.startswith("/etc/")}
    assert [path for path, flags in found.items() if "nosuid" not in flags] == []
    assert {path for path, flags in found.items() if "nodev" not in flags} == {
        f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "pts")
    }


def test_a_new_folder_with_a_granted_ones_name_and_inode_number_is_not_mounted(alice, root, mount, tmp_path):
    """ext4 gives a freed number to the next inode, so only the birth time tells the two apart."""
    top, image = alice.home / "disk", tmp_path / "ext4"
    root.call("mkfs.ext4", "-q", "-I", "256", "-E", f"root_owner={alice.uid}:{alice.gid}", image, "8M")
    mount(top, "-o", "loop", image)
    folder = alice.write(top / "proj/file", "granted").parent
    alice.au("grant", folder, "r")
    assert alice.run(f"cat {folder}/file").stdout == "granted"

    number = folder.stat().st_ino
    alice.call("rm", "-r", folder)
    alice.write(folder / "file", "never granted")
    assert folder.stat().st_ino == number
    done = alice.run(f"cat {folder}/file", check=False)
    assert done.stdout == "" and "was moved, deleted or replaced" in done.stderr


@pytest.fixture
def pam_gate(installed, tmp_path):
    """A folder. Each session's start makes `reached` there, and waits in PAM until `open` exists."""
    script, pam = tmp_path / "wait", Path(layout.PAM_FILE)
    script.write_text(
        f"cd {tmp_path}; touch reached; for _ in $(seq 600); do test -e open && break; sleep 0.05; done"
    )
    before = pam.read_text()
    pam.write_text(f"{before}session optional pam_exec.so type=open_session /bin/sh {script}\n")
    yield tmp_path
    pam.write_text(before)


@pytest.mark.parametrize(
    ("act", "shown"),
    [
        ("true", "granted"),
        ("mv top/proj top/old && mv other/proj top/proj", ""),
        ("mv top moved && ln -s moved top", ""),
    ],
    ids=["untouched", "another folder", "a symlink on the way"],
)
def test_a_grant_that_is_swapped_while_its_session_starts_is_not_mounted(
    alice, pam_gate, wait_for, act, shown
):
    file = alice.write("top/proj/file", "granted")
    alice.write("other/proj/file", "never granted")
    alice.au("grant", file.parent, "r")
    process = alice.start("run", "cat", file)
    wait_for((pam_gate / "reached").exists)
    alice.au("create", "another")  # waits for the owner's lock, and so until the session's grants are checked
    alice.sh(act)
    (pam_gate / "open").touch()
    output, said = process.communicate(timeout=60)
    assert (output, process.returncode == 0) == (shown, bool(shown)), said


def test_root_makes_no_mount_point_in_the_owners_tree(alice, mount):
    """A running session does not see a filesystem that is mounted later, so a place in it is missing."""
    top, beneath = alice.home / "top", alice.home / "beneath"
    alice.sh("mkdir -p top/disk")
    alice.au("grant", top, "rw")
    running = Shell(alice)
    mount(beneath, "--bind", "--make-private", top)
    mount(top / "disk", "-t", "tmpfs", "-o", f"mode=755,uid={alice.uid},gid={alice.gid}", "tmpfs")
    file = alice.write(top / "disk/inner/file", "text")
    alice.au("grant", file.parent, "r")
    running.end()
    assert os.listdir(beneath / "disk") == []
    alice.au("revoke", top)  # now the place is on the session's own tmpfs
    assert alice.run(f"cat {file}").stdout == "text"


def test_a_session_does_not_start_without_any_one_of_its_layers(alice, root):
    def run_without(call):
        command = layout.LAUNCHER, "run", "--owner", alice.name, "echo", "started"
        done = root.call(sys.executable, "-c", WITHOUT_CALL, call, *command, check=False)
        return done.returncode, done.stdout

    assert run_without("swapon") == (0, "started\n")
    set_seccomp, set_no_new_privs = "prctl 22", "prctl 38"
    for call in ("unshare", "pivot_root", "mount_setattr", set_seccomp, set_no_new_privs):
        assert run_without(call) == (125, ""), call
