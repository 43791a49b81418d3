"""Sessions with less or more than the usual walls: --nested, --bare, and the profiles open and read-all."""

import socket

import pytest

from agentuser import layout
from support import internet
from support.remote import Shell, add_secret

BWRAP = "bwrap --unshare-all --dev-bind / / --proc /proc --dev /dev --tmpfs /tmp"
NO_ADMIN = ("setpriv", "--bounding-set=-sys_admin,-net_admin,-sys_ptrace,-sys_nice", "--inh-caps=-all")


def test_bubblewrap_works_only_under_nested(alice, project):
    assert alice.run(f"{BWRAP} touch made", "--rm", cwd=project, check=False).returncode
    assert not (project / "made").exists()
    alice.run(f"{BWRAP} touch made", "--rm", "--nested", cwd=project)
    assert (project / "made").stat().st_uid == alice.uid


def test_a_nested_namespace_lifts_no_cover_and_no_protection(alice, project):
    alice.write("proj/.env", "SECRET=1")
    config = (project / ".git/config").read_text()
    script = f"""mount -t tmpfs none src && echo mounted
        umount .env; grep SECRET .env; umount -l .git/config; mount -o remount,bind,rw .git/config
        echo x >> .git/config; mv .git moved; mkdir /tmp/b; mount --bind . /tmp/b; grep SECRET /tmp/b/.env
        cat {alice.home}/notes.txt; true"""
    done = alice.au("run", "--rm", "--nested", "--", "unshare", "-rm", "sh", "-c", script, cwd=project)
    assert done.stdout == "mounted\n"
    assert (project / ".git/config").read_text() == config


def test_a_revoke_ends_a_session_that_may_nest(alice, project):
    alice.au("grant", project, "rw")
    plain, nested = Shell(alice), Shell(alice, "--nested")
    alice.au("revoke", project)
    assert nested.process.wait() == 137 and "under --nested it could have kept" in nested.close()
    assert plain("echo alive") == "alive"


@pytest.mark.parametrize(
    ("setting", "option"),
    [
        ("allow_nested", "--nested"),
        ("allow_nested", "--profile=open"),
        ("allow_any_host", "--profile=open"),
        ("allow_bare", "--bare"),
    ],
)
def test_host_policy_binds_flags_and_profiles_alike(alice, host_policy, setting, option):
    alice.run("true", option)
    host_policy(f"{setting} = false")
    done = alice.run("echo ran", option, check=False)
    assert (done.returncode, done.stdout) == (125, "") and "host policy" in done.stderr


def test_open_reaches_the_public_internet_and_nothing_local(alice):
    with internet.Internet() as net:
        net.nginx()
        fetch = "curl -sS -m 30 http://{}/"
        assert alice.run(fetch.format("other.test"), "--profile", "open").stdout == internet.PAGE
        assert alice.run(fetch.format("other.test"), check=False).returncode
        assert alice.run(fetch.format("intranet.test"), "--profile", "open", check=False).returncode
        assert alice.sh(fetch.format("intranet.test")).stdout == internet.PAGE
    alice.run(f"{BWRAP} true", "--profile", "open")


def without_admin(root, user, *args, **options):
    """As in a container that has no CAP_SYS_ADMIN, not even for root."""
    return root.call(*NO_ADMIN, *user.command("agentuser", *args, cwd="proj"), **options)


def test_without_cap_sys_admin_run_refuses_and_names_bare(root, alice, project):
    done = without_admin(root, alice, "run", "--rm", "touch", "made", check=False)
    assert done.returncode == 125 and "--bare" in done.stderr
    assert not (project / "made").exists() and alice.json("list")["agents"] == []


def test_bare_works_without_cap_sys_admin_and_says_what_it_gives_up(root, alice, project, snapshot):
    alice.write("proj/.env", "SECRET=1")
    alice.write("diary", "dear", mode=0o600)
    before = snapshot(alice.home)["."]
    script = """id -un; echo more >> README.md; git commit -qam More; setsid sleep 600 &
        cat .env ../diary; echo x >> .git/config || echo protected; sudo -n true || echo no-sudo"""
    done = without_admin(root, alice, "run", "--rm", "--bare", "sh", "-c", script)
    user, *rest = done.stdout.split()
    assert user.startswith("au-") and rest == ["protected", "no-sudo"]
    assert "only the uid and ACLs hold" in done.stderr
    assert alice.sh("git log -1 --format=%s; find . ! -user $USER", cwd=project).stdout == "More\n"
    assert snapshot(alice.home)["."] == before and alice.json("list")["agents"] == []


def test_bare_names_the_grant_that_opens_a_closed_home(alice, project):
    alice.au("grant", project, "rw")
    done = alice.run(f"cat README.md; cat {project}/README.md", "--bare", cwd=project, check=False)
    assert done.stdout == "# proj\n"
    alice.sh(done.stderr.partition("hint: ")[2].splitlines()[0])
    done = alice.run(f"cat {project}/README.md", "--bare", cwd=project)
    assert done.stdout == "# proj\n" and "hint" not in done.stderr


def test_doctor_without_cap_sys_admin_names_bare_and_tries_it(root, alice, project):
    done = without_admin(root, alice, "doctor", check=False)
    assert done.returncode == 1 and "FAIL  namespaces" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("ok    run") and "(--bare)" in done.stdout


def test_read_all_reads_every_users_files_and_changes_none(root, alice, project):
    diary = alice.write("diary", "dear", mode=0o600)
    root.sh("mkdir -p /srv/open && chmod 1777 /srv/open")
    script = f"""cat {diary}; echo; du -s --apparent-size {alice.home}
        for place in {diary} /srv/open/new /tmp/new /new; do touch $place && echo wrote $place; done; true"""
    done = root.run(script, "--profile", "read-all", env={"SUDO_USER": alice.name})
    assert done.stdout == "dear\n" + root.sh(f"du -s --apparent-size {alice.home}").stdout
    assert root.run(f"cat {diary}", check=False).returncode
    assert [agent["name"] for agent in root.json("list")["agents"]] == ["default"]


def test_read_all_hides_agentusers_own_secrets(root, alice):
    value = add_secret(alice)
    alice.run("echo login > ~/saved")
    look = f"grep -rls -e {value} -e ^login$ {layout.STATE_DIR} {layout.RUN_DIR}; true"
    assert len(root.sh(look).stdout.splitlines()) >= 2
    assert root.run(look, "--profile", "read-all").stdout == ""


def test_read_all_cannot_talk_to_the_hosts_sockets(root):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("/srv/service.sock")
        server.listen()
        root.sh("chmod 777 /srv/service.sock")
        connect = "python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"/srv/service.sock\")'"
        root.sh(connect)
        assert root.run(connect, "--profile", "read-all", check=False).returncode
    root.sh("rm /srv/service.sock")


def test_read_all_is_for_root_alone(root, alice):
    for done in (
        alice.run("echo ran", "--profile", "read-all", check=False),
        root.run("echo ran", "--profile", "read-all", "--owner", alice.name, check=False),
    ):
        assert (done.returncode, done.stdout) == (125, "") and "only root" in done.stderr


@pytest.mark.parametrize(
    "option",
    ["--net=example.test", "--publish=8000", "--profile=python", "--bare", "--nested", "--grant=/srv:r"],
)
@pytest.mark.matrix
def test_read_all_takes_no_outlet(root, option):
    done = root.run("echo ran", "--profile", "read-all", "--accept-exposure", option, check=False)
    assert (done.returncode, done.stdout) == (2, "") and "no way to send data out" in done.stderr


def test_a_named_agent_has_either_outlets_or_read_all(root):
    root.au("create", "scan")
    root.au("net", "allow", "-a", "scan", "example.test")
    assert root.run("true", "-a", "scan", "--profile", "read-all", check=False).returncode == 125
    root.au("net", "revoke", "-a", "scan", "example.test")
    root.run("true", "-a", "scan", "--profile", "read-all")
    assert "sensitive" in root.au("net", "allow", "-a", "scan", "example.test", check=False).stderr
