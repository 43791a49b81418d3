"""The Ansible collection, run by real ansible-playbook over real sshd."""

import contextlib
import json
import re
import sys

import pytest

from agentuser import __version__, layout
from agentuser.model import issuers
from support import CHECKOUT, snapshot
from support import host as hosts
from support.drafts import draft, is_kept
from support.fleet import ANSIBLES, COLLECTION, Controller
from support.installs import copy_checkout, use_wheelhouse
from support.remote import Shell

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

MODULES = ("agent", "grant", "info", "net", "secret", "token")
DEVICE = "/dev/dri/renderD199"
SECRET = "sk-not-for-any-log"


def add_builder(host, member):
    builder = host.add_user("builder", member=member, unique=False)
    builder.write("app/main.py", "print('hello')\n")
    builder.write("app/deploy/prod.cfg", "production\n")
    builder.write("docs/guide.md", "read me\n")
    return builder


def documented_playbook():
    return re.search(r"(?s)```yaml\n(.*?)```", (CHECKOUT / "docs/sysadmin.md").read_text())[1]


def everything_of_ours(host):
    script = "find /etc /opt /usr/local /run /var/cache -maxdepth 3 -name '*agentuser*' ! -path '*-test*'"
    return host.root.sh(f"{script} ! -path '/run/private-host/*'; cat /etc/passwd /etc/group").stdout


def test_the_documented_playbook_manages_three_hosts(tmp_path):
    control = Controller(tmp_path, "current")
    control.root.call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=CHECKOUT)
    variables = {"agentuser_wheel": str(next(tmp_path.glob("*.whl"))), "vault_anthropic_key": SECRET}
    (tmp_path / "vars.json").write_text(json.dumps(variables))

    def play(*args, playbook=None, **options):
        outcome = control.play(
            playbook or documented_playbook(), "-e", "@vars.json", "--diff", *args, **options
        )
        assert SECRET not in outcome.output
        return outcome

    with contextlib.ExitStack() as stack:
        fleet = {name: stack.enter_context(hosts.fresh_host()) for name in ("one", "two", "three")}
        builders = {name: add_builder(host, member=False) for name, host in fleet.items()}
        for name, host in fleet.items():
            use_wheelhouse(host)
            control.attach(name, host)

        def state():
            trees = [snapshot(fleet[name].path(user.home / "app")) for name, user in builders.items()]
            return [*map(everything_of_ours, fleet.values()), *trees]

        pristine = state()
        assert all(play("--check").changed.values())
        assert state() == pristine

        control.stop_sshd("three")
        first = play("-vv", check=False)
        assert {name: (n["unreachable"], n["failed"]) for name, n in first.recap.items()} == {
            "one": (0, 0),
            "two": (0, 0),
            "three": (1, 0),
        }
        control.start_sshd("three")
        tokens = builders["one"].json("token", "list")
        assert play().changed == {"one": [], "two": [], "three": first.changed["one"]}
        assert play("--limit", "three").recap["three"]["changed"] == 0
        assert builders["one"].json("token", "list") == tokens

        for builder in builders.values():
            script = "python3 main.py && touch new && ! cat deploy/prod.cfg && echo $ANTHROPIC_API_KEY"
            hello, token = builder.run(script, "-a", "ci", cwd="app").stdout.split()
            assert hello == "hello" and token != SECRET
            builder.sh("rm app/new")
            assert "at most 30d" in builder.au("create", "x", "--ttl", "31d", check=False).stderr

        builders["one"].sh("setfacl -b app/main.py")
        builders["two"].au("net", "allow", "extra.example.org", "-a", "ci")
        fleet["three"].root.sh("gpasswd -d builder agentuser")
        foretold = play("--check")
        assert "- ci: net extra.example.org" in foretold.output
        expected = {"one": ["Make the agents match"], "two": ["Make the agents match"]}
        assert (
            play().changed == foretold.changed == {**expected, "three": ["Set up the host and its members"]}
        )

        broken = play(
            "--limit", "one", playbook=documented_playbook().replace("max_agents", "max_agent"), check=False
        )
        assert broken.recap["one"]["failed"] == 1 and "did you mean 'max_agents'" in broken.output
        builders["one"].au("list")

        absent = ("-e", "agentuser_state=absent")
        assert play(*absent, "--check").changed == play(*absent).changed
        assert state() == pristine
        assert not any(play(*absent).changed.values())


def test_the_role_installs_from_a_source_and_upgrades_when_that_changes(tmp_path, fresh_host):
    control = Controller(tmp_path, "distribution")
    builder = add_builder(fresh_host, member=False)
    use_wheelhouse(fresh_host)
    control.attach("one", fresh_host)
    source = copy_checkout(fresh_host)

    def play(*args):
        variables = json.dumps(
            {"agentuser_wheel": "", "agentuser_source": source, "vault_anthropic_key": SECRET}
        )
        return control.play(documented_playbook(), "-e", variables, *args).changed["one"]

    assert play("--check") and play()
    assert play() == []
    source = copy_checkout(fresh_host, "/srv/next")
    fresh_host.root.sh(
        """sed -i 's/^__version__ = .*/__version__ = "99.0"/' agentuser/__init__.py""", cwd=source
    )
    assert play("--check") and "99.0" not in builder.au("--version").stdout
    fresh_host.root.write(f"{layout.INSTALL}/fingerprint", "of other messages")
    shell = Shell(builder, "-a", "ci")
    play("-e", "agentuser_end_sessions=true")
    assert "the session was ended" in shell.close()
    assert "99.0" in builder.au("--version").stdout
    assert builder.run("python3 main.py", "-a", "ci", cwd="app").stdout == "hello\n"


@pytest.mark.parametrize("version", ANSIBLES)
def test_each_module_converges_and_check_mode_agrees(tmp_path, fresh_host, version):
    control = Controller(tmp_path, version)
    fresh_host.install()
    builder = add_builder(fresh_host, member=True)
    builder.write("-$HOME odd/file", "")
    fresh_host.root.sh(f"mkdir -p /dev/dri; mknod -m 666 {DEVICE} c 1 5")  # with the numbers of /dev/zero
    control.attach("one", fresh_host)
    pristine = snapshot(fresh_host.path(builder.home / "app"))
    steps = {
        "agent": ("agent", {"name": "ci", "ttl": "1d"}),
        "secret": ("secret", {"name": "key", "value": SECRET, "hosts": ["api.example.org"], "env": "KEY"}),
        "issuer": (
            "secret",
            {"name": "minted", "hosts": ["a.example.org"], "settings": {"command": "echo x"}},
        ),
        "grant": ("grant", {"agent": "ci", "path": "~/app", "rights": "rw", "ttl": "1h", "traverse": True}),
        "odd": ("grant", {"agent": "ci", "path": "-$HOME odd", "rights": "R"}),
        "deny": ("grant", {"agent": "ci", "path": "app/deploy", "rights": "deny"}),
        "host": ("net", {"agent": "ci", "host": "https://PyPI.org/", "ttl": "1h"}),
        "port": ("net", {"agent": "ci", "publish": 3000}),
        "pair": ("net", {"agent": "ci", "publish": "5174:5173"}),
        "device": ("grant", {"agent": "ci", "path": DEVICE, "rights": "rw"}),
        "token": ("token", {"agent": "ci", "secret": "key", "ttl": "1h", "allow": ["GET /v1/*"]}),
    }

    def tasks(names, **more):
        return [
            {"name": name, f"agentuser.core.{steps[name][0]}": {"owner": "builder", **steps[name][1], **more}}
            for name in names
        ]

    def converge(playbook, expected):
        before = builder.json("list")
        foretold = control.play(playbook, "--check", "--diff")
        assert builder.json("list") == before
        done = control.play(playbook, "--diff", "-vvv")
        assert foretold.changed["one"] == done.changed["one"] == expected
        assert SECRET not in foretold.output + done.output
        assert control.play(playbook).changed["one"] == []
        return foretold.output

    assert '+host: "pypi.org"' in converge(tasks(steps), list(steps))
    read, token = builder.run(f"head -c 3 {DEVICE} | wc -c; echo $KEY", "-a", "ci").stdout.split()
    assert read == "3" and token != SECRET

    builder.sh("setfacl -b app/main.py")
    steps["secret"][1]["value"] += "-rotated"
    steps["host"][1]["local"] = True
    diff = converge(tasks(steps), ["secret", "grant", "host"])
    assert "+local: true" in diff and '+value: "(replaced)"' in diff and "+acls_written: 1" in diff

    agent = builder.json("show", "-a", "ci")
    assert {(one["port"], one["session_port"]) for one in agent["published"]} == {(3000, 3000), (5174, 5173)}
    as_builder = {"become_user": "builder"}
    as_agent = {"become_user": "{{ mine.agents.ci.user }}", "vars": {"ansible_remote_tmp": "/tmp/agent"}}
    control.play(
        [
            {"agentuser.core.agent": {"name": "roots"}, "register": "made"},
            {"agentuser.core.info": {}, "register": "mine", **as_builder},
            {"command": f"cat {builder.home}/app/main.py", "register": "read", **as_agent},
            {
                "agentuser.core.grant": {"path": "/etc", "rights": "r"},
                "register": "bad",
                "ignore_errors": True,
            },
            {
                "assert": {
                    "that": [
                        "made.agent.owner == 'root'",
                        f"mine.agents | list == ['ci'] and mine.agents.ci.uid == {agent['uid']}",
                        "mine.secrets | sort == ['key', 'minted']",
                        "'hello' in read.stdout",
                        "bad is failed and bad.msg is match('cannot grant /etc') and bad.hint | length > 0",
                    ]
                }
            },
        ]
    )

    converge(tasks(reversed(steps), state="absent"), list(reversed(steps)))
    assert snapshot(fresh_host.path(builder.home / "app")) == pristine
    assert builder.json("list")["agents"] == builder.json("secret", "list")["secrets"] == []


@pytest.mark.parametrize("version", ANSIBLES)
def test_every_module_has_a_page_with_examples(tmp_path, version):
    names = [f"agentuser.core.{module}" for module in MODULES]
    control = Controller(tmp_path, version)
    pages = json.loads(control.call("ansible-doc", "--json", *names).stdout)
    assert sorted(pages) == names
    assert all(name in page["examples"] and page["return"] for name, page in pages.items())
    assert "agentuser_agents" in control.call("ansible-doc", "-t", "role", "agentuser.core.agentuser").stdout


def test_the_collection_is_clean_under_ansible_lint(tmp_path):
    control = Controller(tmp_path, "current")
    control.root.call("cp", "-r", COLLECTION, tmp_path / "core")
    (tmp_path / "core/playbooks").mkdir()
    (tmp_path / "core/playbooks/documented.yml").write_text("---\n" + documented_playbook())
    assert "Passed" in control.call("ansible-lint", "--offline", "--strict", cwd=tmp_path / "core").stderr


def test_the_collection_keeps_step_with_the_program():
    assert f"\nversion: {__version__}\n" in (COLLECTION / "galaxy.yml").read_text()
    assert (
        f"agentuser_command: {layout.LAUNCHER}\n"
        in (COLLECTION / "roles/agentuser/vars/main.yml").read_text()
    )
    module = (COLLECTION / "plugins/modules/secret.py").read_text()
    for name, kind in issuers.KINDS.items():
        assert all(f'"{word}"' in module for word in (name, *kind.required, *kind.optional))


def test_the_role_mends_removes_and_shows_what_it_does(tmp_path, fresh_host):
    control = Controller(tmp_path, "distribution")
    builder, carol = add_builder(fresh_host, member=False), fresh_host.add_user("carol", member=False)
    use_wheelhouse(fresh_host)
    control.attach("one", fresh_host)
    source = copy_checkout(fresh_host)
    ci = {"name": "ci", "owner": "builder", "paths": {"~/app": "rwx"}}

    def play(*args, check=True, **more):
        given = {"wheel": "", "source": source, "secrets": [], "agents": [ci], **more}
        variables = json.dumps({f"agentuser_{name}": value for name, value in given.items()})
        return control.play(documented_playbook(), "--diff", "-e", variables, *args, check=check)

    play(members=["builder", carol.name])
    builder.au("create", "extra")
    draft(builder, "echo work > new", "extra", cwd="docs")
    builder.sh("setfacl -b app/main.py")
    said = play(config={}, members_exclusive=True, agents_exclusive=True).output
    assert "(drift on disk)" in said and "builder's extra" in said
    assert [agent["name"] for agent in builder.json("list")["agents"]] == ["ci"]
    assert layout.GROUP not in carol.sh("id -Gn").stdout and not fresh_host.path(layout.CONFIG).exists()
    assert "the draft that extra has" in " ".join(said.split()) and is_kept(builder, "extra")

    # Each part of this play fails, and each takes access away all the same.
    builder.au("net", "allow", "pypi.org", "-a", "ci")
    builder.au("create", "unlisted")
    fresh_host.root.call("gpasswd", "--add", carol.name, layout.GROUP)
    faulty = play(
        check=False,
        members=["builder", "no-such-user"],
        members_exclusive=True,
        config={"proxy": "ftp://proxy.test"},
        secrets=[{"name": "valueless", "owner": "builder"}],
        agents=[
            {**ci, "paths": {"~/app": "rwx", "~/missing": "r"}},
            {"name": "extra", "owner": "builder", "state": "absent"},
        ],
        agents_exclusive=True,
        force=True,
    )
    assert faulty.recap["one"]["failed"] == 4 and "host policy: proxy" in faulty.output, faulty.output
    assert [(agent["name"], agent["net"]) for agent in builder.json("list")["agents"]] == [("ci", [])]
    assert layout.GROUP not in carol.sh("id -Gn").stdout and not is_kept(builder, "extra")

    fresh_host.root.sh(f"rm -r {layout.INSTALL}/lib/*/site-packages/agentuser/cli")
    stuck = play(source="", check=False).output
    assert "does not start" in stuck and "Traceback" not in stuck
    assert play("--check").changed["one"] and play().changed["one"]
    assert "builder's ci" in play("--check", state="absent").output
    assert builder.run("echo hi", "-a", "ci").stdout == "hi\n"
