"""`run --containers`: a real dockerd, a registry on loopback, and an image that the tests build."""

import os
import socket
from pathlib import Path

import psutil
import pytest

from agentuser import layout
from support import wait_for
from support.containers import IMAGE_FILES, docker_fixture  # noqa: F401
from support.remote import remote_fixture  # noqa: F401
from support.shell import Shell, mode, refusal

WEB = "web.example.test"
REGISTRY = "localhost:5055"
RUN = 'docker run --rm -v "$PWD:/w" -w /w'
COMPOSE = """
version: "2.4"
services:
  db:
    image: base
    volumes: ["data:/data"]
    command:
      - sh
      - -c
      - >-
        chown postgres: /data && exec su postgres -c
        '/pg/initdb -N -A trust /data && echo host all all all trust >>/data/pg_hba.conf &&
        exec /pg/postgres -D /data -h "*" -k /tmp'
    healthcheck: {test: [CMD, /pg/pg_isready, -h, localhost], interval: 1s, retries: 120}
  client:
    image: base
    command: [/pg/psql, -h, db, -U, postgres, -tc, "select 6 * 7"]
    depends_on: {db: {condition: service_healthy}}
volumes: {data: {}}
"""
TESTCONTAINERS = """
import time, urllib.request
from testcontainers.core.container import DockerContainer
with DockerContainer("base").with_command("httpd -f -h /etc").with_exposed_ports(80) as web:
    url = f"http://{web.get_container_host_ip()}:{web.get_exposed_port(80)}/group"
    for _ in range(300):
        try:
            print(urllib.request.urlopen(url).read().decode())
            break
        except OSError:
            time.sleep(0.1)
"""


def ok(shell, script):
    code, output = shell.do(script)
    assert code == 0, output + shell.do("tail -5 ~/.local/share/docker/engine.log")[1]
    return output


def with_image(alice, project, *options):
    shell = Shell(alice, "--containers", *options, cwd=project)
    ok(
        shell,
        f"docker image inspect base >/dev/null 2>&1 || tar -C {IMAGE_FILES} -c . | docker import - base",
    )
    return shell


def engine_processes():
    names = ("dockerd", "containerd", "containerd-shim", "agentuser-dock")
    found = (one.info for one in psutil.process_iter(["name", "uids"]))
    return [one["name"] for one in found if one["name"] in names or one["uids"].real in layout.CONTAINER_IDS]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_host_policy_and_missing_programs_refuse_containers(alice, host_policy):
    if not os.path.exists("/usr/bin/crun"):
        assert "sudo apt install" in refusal(alice.run("true", "--containers", check=False), 125)
    assert "bare" in refusal(alice.run("true", "--containers", "--bare", check=False), 125)
    for key in ("allow_containers", "allow_nested"):
        host_policy(f"{key} = false")
        assert "does not allow --containers" in refusal(
            alice.run("true", "--profile", "docker", check=False), 125
        )
    alice.run('test -z "$DOCKER_HOST"')


@pytest.mark.full
def test_run_warns_once_that_containers_can_read_a_later_secret(docker, alice):
    warnings = [line for line in alice.run("true", "--containers").stderr.splitlines() if "a secret" in line]
    assert len(warnings) == 1 and "containers can read" in warnings[0]
    assert "a secret" not in alice.run("true").stderr


@pytest.mark.full
def test_everyday_docker_works_and_leaves_nothing_behind(docker, alice, root, project, tmp_path):
    config = tmp_path / "registry.yml"
    config.write_text("version: 0.1\nlog: {level: error, accesslog: {disabled: true}}\n")
    config.write_text(config.read_text() + "storage: {inmemory: {}}\nhttp: {addr: '127.0.0.1:5055'}\n")
    root.spawn("docker-registry", "serve", config)
    wait_for(lambda: is_listening(5055))
    alice.write(
        project / "small/Dockerfile", 'FROM scratch\nCOPY busybox /\nRUN ["/busybox", "touch", "/x"]\n'
    )
    alice.write(project / "docker-compose.yml", COMPOSE)
    alice.write(project / "check.py", TESTCONTAINERS)
    alice.au("grant", project, "rwx")
    alice.au("net", "allow", REGISTRY, "--local")
    mounts = Path("/proc/self/mountinfo").read_text()
    other = Shell(alice, "--containers", cwd=project)
    assert wait_for(engine_processes) == ["agentuser-dock"]  # nothing starts before the first use
    shell = with_image(alice, project)
    assert "another session of this agent" in other.do("docker ps")[1]

    tag = f"{REGISTRY}/small"
    ok(shell, f"cp {IMAGE_FILES}/bin/busybox small; docker build -t {tag} small && docker push {tag}")
    ok(shell, f"docker rmi {tag} && docker pull {tag} && docker run --rm {tag} /busybox ls /x")
    ok(shell, "docker run -d --name web -u 1000 -p 8080:8080 base httpd -f -p 8080 -h /etc")
    assert "postgres" in ok(shell, "curl -sS --retry 20 --retry-all-errors localhost:8080/passwd")
    assert ok(shell, "docker exec -u $(id -u) web id -u") == "0\n"
    assert "42" in ok(shell, "docker-compose run -T client")
    variables = "PYTHONPATH=/usr/lib/testcontainers TESTCONTAINERS_RYUK_DISABLED=true"
    assert "postgres:x" in ok(shell, f"{variables} /usr/bin/python3 check.py")
    assert {"dockerd", "httpd", "postgres"} <= {
        one["name"] for one in alice.json("ps")["agents"][0]["processes"]
    }

    shell.end()
    assert "base" in ok(other, "docker images")  # the engine is free now, and has kept its images
    ok(other, "docker run -d -u 1000 base sleep 600")
    home = alice.json("show")["home"]
    alice.au("stop")
    assert not engine_processes() and Path("/proc/self/mountinfo").read_text() == mounts
    hog = "docker run -u 1000 base sh -c 'head -c 900m /dev/zero | tail'"
    assert "memory limit" in alice.run(hog, "--containers", "--memory", "500M", check=False).stderr
    alice.au("reset")
    assert not os.listdir(home) and not engine_processes()
    alice.au("destroy", "default")
    assert not os.path.exists(home)


@pytest.mark.full
def test_a_mounted_repository_has_the_agents_git_config(docker, alice, project):
    alice.sh("git remote add origin https://me:hunter2@example.test/repo", cwd=project)
    alice.au("grant", project, "rwx")
    shell = with_image(alice, project)
    for options in ("", "--read-only -u $(id -u)", "--tmpfs /run"):
        config = ok(shell, f"{RUN} {options} base cat .git/config")
        assert "example.test/repo" in config and "hunter2" not in config
    assert not shell.can('docker run --rm -v "$PWD/src:/w" base ls /run/agentuser-git')
    shell.end()


@pytest.mark.full
def test_a_container_gets_no_file_or_host_that_the_agent_lacks(docker, remote, alice, project):
    for name in (".env", "denied/file", "open"):
        alice.write(project / name, "the-text\n")
    alice.write("outside", "the-text\n")
    alice.sh("mkdir -m 777 anyones", cwd=project)
    alice.au("grant", project, "rwx")
    alice.au("deny", project / "denied")
    shell = with_image(alice, project)
    uncover = "umount -l .env denied; mkdir /m; mount --bind . /m"
    closed = f".env denied/file /m/.env /m/denied/file /host{alice.home}/outside /host/etc/shadow"
    for options in ("", "-u 1000", "--privileged", "--privileged -u 1000"):
        script = f"{uncover}; cat open {closed}; ls /host/run/.hidden/* && echo the-text"
        assert shell.do(f"{RUN} -v /:/host {options} base sh -c '{script}'")[1].count("the-text") == 1

    fetch = f"curl -sSf -m 20 -o /dev/null http://{WEB}/"
    for options in ("", "--privileged --network host"):
        assert not shell.can(f"{RUN} {options} base {fetch}")
    wait_for(lambda: WEB in str(alice.json("approve", "--list")))
    alice.au("net", "allow", WEB)
    ok(shell, f"{RUN} base {fetch}")

    ok(shell, f"{RUN} base sh -c 'echo x >made; chmod 4755 made; echo x >.envrc; ! chown 1000 made'")
    assert not shell.can(f"{RUN} -u 1000 base touch anyones/theirs")
    assert not shell.can(f"{RUN} -u 1000:1000 --privileged base touch anyones/theirs")
    shell.end()
    assert {path.lstat().st_uid for path in project.rglob("*")} == {alice.uid}
    assert not mode(project / "made") & 0o4000 and not (project / ".envrc").exists()
    alice.au("undo", cwd=project)
    assert not (project / "made").exists()


@pytest.mark.full
def test_what_is_closed_after_the_engine_has_started_ends_the_session(docker, alice, project):
    alice.write(project / ".env", "KEY=old\n")
    alice.write(project / "later/file", "text\n")
    alice.write("more/.env", "KEY=more\n")
    alice.sh("git init -q .", cwd=project)
    alice.au("grant", project, "rwx")
    shell = Shell(alice, "--containers", cwd=project)
    alice.write(project / ".env.early", "KEY=early\n")  # before the first use, a cover is enough
    wait_for(
        lambda: "early" not in shell.do("grep ' [^ ]*/.env.early ' /proc/mounts >/dev/null || echo early")[1]
    )
    ok(shell, "docker ps")
    alice.sh("umask 077; echo >notes", cwd=project)
    alice.au("grant", "more", "r")
    alice.sh("git config pull.rebase true; git init -q inner; git -C inner config a.b c", cwd=project)
    alice.call("python3", "-c", "import socket; socket.socket(socket.AF_UNIX).bind('editor')", cwd=project)
    alice.au("sync")
    wait_for(lambda: shell.can("git config pull.rebase && git -C inner config a.b"))
    ok(shell, "docker ps")
    assert shell.end()[0] == 0
    for change, says in (
        ("echo KEY=new >.env.late", ".env.late"),
        ("echo KEY=new >../saved; mv ../saved .env", ".env"),
        (
            "git config a.b c; agentuser sync; echo '[http] proxy = http://me:hunter2@proxy' >>.git/config",
            ".git/config",
        ),
        ("git config remote.origin.url https://user:hunter2@example.test/x", ".git/config"),
        ("agentuser deny later", "later"),
        ("agentuser revoke .", str(project)),
    ):
        shell = Shell(alice, "--containers", cwd=project)
        ok(shell, "docker ps")
        alice.sh(change, cwd=project)
        wait_for(lambda shell=shell: shell.process.poll() is not None)
        code, said = shell.end()
        assert code == 137 and says in said.partition("the session was ended")[2] and not engine_processes()
        alice.sh("git config --remove-section http", cwd=project, check=False)


@pytest.mark.full
def test_a_closed_file_that_a_container_moves_stays_closed(docker, alice, project):
    for name in ("a/denied/file", "a/open", ".env"):
        alice.write(project / name, "the-text\n")
    alice.au("grant", project, "rwx")
    alice.au("deny", project / "a/denied")
    for old, new in ((".env", "plain"), ("a", "b")):
        shell = with_image(alice, project)
        # Seen from a namespace that lacks the project's mounts, nothing in it is pinned.
        script = f"cd /all/$(cat /pid)/root{project} && mv {old} {new}"
        options = "--privileged -v /proc:/all -v /run/docker.pid:/pid"
        shell.process.stdin.write(f"docker run {options} base sh -c '{script}' && sleep 600\n")
        code, said = shell.end()
        assert code == 137 and "now closed" in said and (project / new).exists(), said
    assert alice.run("cat plain b/denied/file b/open", cwd=project, check=False).stdout == "the-text\n"


@pytest.mark.full
def test_containers_work_in_a_draft_and_cannot_move_a_deny_off_it(docker, alice, project):
    for name in ("a/denied/file", ".env"):
        alice.write(project / name, "the-text\n")
    alice.au("grant", project, "r")
    alice.run("true", "--draft", cwd=project)
    alice.au("deny", project / "a/denied")
    shell = with_image(alice, project, "--draft")
    assert "the-text" not in shell.do(f"{RUN} -u 1000 base cat .env a/denied/file")[1]
    assert not shell.can(f"{RUN} -u 1000 base touch theirs")
    shell.process.stdin.write(f"{RUN} base sh -c 'echo made >made; mv a b' && sleep 600\n")
    assert "now closed" in shell.end()[1] and not (project / "made").exists()
    assert alice.run("cat made b/denied/file", "--draft", cwd=project, check=False).stdout == "made\n"
