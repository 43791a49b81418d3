"""`agentuser apply` and `show --toml`, as a member."""

import pytest

from support import snapshot
from support.drafts import accept, draft, is_kept

FIRST = """\
[agents.ci]
paths = { "proj" = "rw", "docs" = "r" }
net = ["pypi.org"]
"""
EVERYTHING = """\
[secrets.minted]
hosts = ["api.example.org"]
env = "MINTED"
settings.command = "echo short-lived"

[agents."ci.nightly"]
ttl = "7d"
accept_exposure = true
deny = ["proj/src"]
net = ["pypi.org", { host = "db.example.org:5432", local = true, ttl = "1h" }]
publish = [3000]
tokens = [{ secret = "minted", ttl = "1h", allow = ["GET /v1/*"] }]

[agents."ci.nightly".paths]
"~/proj/" = { rights = "RWX", ttl = "1d", include_private = true, unprotect = [".git/hooks"] }
docs = { rights = "r", traverse = true, sensitive = true }
"""


@pytest.fixture(autouse=True)
def folders(alice, project):
    alice.write("docs/guide.md", "read me\n")


def apply(user, text, *args, **options):
    user.write("agents.toml", text)
    return user.json("apply", user.home / "agents.toml", *args, cwd="/", **options)


def lines(user, result):
    return [change["line"].replace(f"{user.home}/", "") for change in result["changes"]]


def names(user):
    return [agent["name"] for agent in user.json("list")["agents"]]


def test_a_file_gives_what_it_says_and_a_second_run_changes_nothing(alice):
    alice.write("agents.toml", FIRST)
    assert alice.au("apply", "agents.toml").stdout.replace(f"{alice.home}/", "").splitlines() == [
        "+ agent ci",
        "+ ci: grant proj rw",
        "+ ci: grant docs r",
        "+ ci: net pypi.org",
        "4 changes made",
    ]
    script = "echo hi > new && cat ../docs/guide.md && ! touch ../docs/new && ! cat ../notes.txt"
    assert alice.run(script, "-a", "ci", cwd="proj").stdout == "read me\n"
    assert alice.au("apply", "agents.toml").stdout == "nothing to change\n"


def test_check_changes_nothing_and_foretells_the_real_run(alice):
    for text in (FIRST, EVERYTHING, EVERYTHING.replace("api.", "other.").replace("RWX", "r"), FIRST):
        alice.write("agents.toml", text)
        before = snapshot(alice.home), alice.json("list"), alice.json("secret", "list")
        foretold = apply(alice, text, "--check", "--prune")
        assert (snapshot(alice.home), alice.json("list"), alice.json("secret", "list")) == before
        assert apply(alice, text, "--prune")["changes"] == foretold["changes"] != []
        assert apply(alice, text, "--prune")["changed"] is False


def test_what_the_file_no_longer_has_is_taken_away(alice):
    untouched = snapshot(alice.home / "docs")
    apply(alice, FIRST)
    alice.au("net", "publish", "3000", "-a", "ci")
    assert lines(alice, apply(alice, '[agents.ci]\npaths.proj = "r"')) == [
        "- ci: net pypi.org",
        "- ci: publish 3000",
        "- ci: grant docs r",
        "~ ci: grant proj rw -> r",
    ]
    assert snapshot(alice.home / "docs") == untouched
    alice.run("cat README.md && ! touch new", "-a", "ci", cwd="proj")


def test_drift_on_disk_is_found_and_repaired(alice):
    apply(alice, FIRST)
    alice.sh("setfacl -b proj/README.md")
    assert lines(alice, apply(alice, FIRST)) == ["~ ci: grant proj rw (drift on disk)"]
    alice.run("echo >> README.md", "-a", "ci", cwd="proj")


def test_show_writes_a_file_that_makes_the_same_agent(alice):
    apply(alice, EVERYTHING)
    odd = alice.write('a "b"\n\x1b/file', "").parent
    alice.au("grant", odd, "r", "-a", "ci.nightly")
    session = alice.start(
        "run", "-a", "ci.nightly", "--net", "once.example.org", "--", "sh", "-c", "echo; cat"
    )
    session.stdout.readline()
    written = alice.au("show", "-a", "ci.nightly", "--toml").stdout
    assert "once.example.org" not in written and "\x1b" not in written
    assert apply(alice, written)["changed"] is False
    alice.au("destroy", "ci.nightly")
    assert len(apply(alice, written)["changes"]) == 9
    assert alice.au("show", "-a", "ci.nightly", "--toml").stdout == written


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('paths.missing = "r"', "no such file"),
        ('paths."/etc" = "r"', "cannot grant /etc"),
        ('net = ["forbidden.example.org"]', "host policy forbids"),
        ('tokens = ["absent"]', "no secret 'absent'"),
        ('owner = "root"', "only root can act for another user"),
        ('nett = ["pypi.org"]', "did you mean 'net'?"),
    ],
)
@pytest.mark.matrix
def test_a_fault_at_the_end_of_the_file_stops_all_of_it(alice, host_policy, last, message):
    host_policy('forbidden_hosts = ["forbidden.example.org"]')
    alice.au("create", "old")
    alice.write("agents.toml", f"{FIRST}[agents.last]\n{last}\n")
    before = snapshot(alice.home)
    result = alice.au("apply", "agents.toml", "--prune", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr and result.stderr.startswith("agentuser: agents.toml: ")
    assert (names(alice), snapshot(alice.home)) == (["old"], before)
    assert apply(alice, f"{FIRST}[agents.last]\n")["changed"]


def test_a_mistyped_path_takes_nothing_away_unless_an_agent_could_have_deleted_it(alice):
    apply(alice, FIRST)
    before = alice.json("list")
    alice.write("agents.toml", '[agents.ci]\npaths = { "prj" = "rw", "docs" = "r" }')
    result = alice.au("apply", "agents.toml", check=False)
    assert (result.returncode, result.stdout) == (1, "") and "prj: no such file" in result.stderr
    assert alice.json("list") == before
    apply(alice, '[agents.other]\nnet = ["pypi.org"]')
    alice.write("agents.toml", '[agents.ci]\npaths = { "prj" = "rw" }\n[agents.other]')
    result = alice.au("apply", "agents.toml", check=False)
    assert (result.returncode, result.stdout) == (1, "- other: net pypi.org\n")
    alice.write("agents.toml", '[agents.ci]\npaths = { "proj/gone" = "rw" }')
    assert alice.au("apply", "agents.toml", check=False).returncode == 1
    assert str(alice.home / "docs") not in [one["path"] for one in alice.json("show", "-a", "ci")["grants"]]


def test_no_fault_keeps_access_from_being_taken_away(alice):
    """The agent causes two of the faults. An unlisted agent keeps its home until the file is sound."""
    alice.sh("mkdir proj/gone proj/linked out")
    reader = '[agents.reader]\npaths = { "proj/gone" = "r", "proj/linked" = "r" }\n'
    apply(alice, f'{reader}{FIRST}publish = ["5174:5173"]\n[agents.old]\npaths.out = "rw"')
    alice.run(f"rmdir gone linked; ln -s {alice.home}/out linked", "-a", "ci", cwd="proj")
    text = f'{reader}[agents.ci]\npaths.proj = "r"\nnet = ["new.example.org"]\ndeny = ["missing", "proj/src"]'
    alice.write("agents.toml", text)
    before = alice.json("list")
    foretold = alice.au("apply", "agents.toml", "--prune", "--check", check=False)
    assert alice.json("list") == before
    result = alice.au("apply", "agents.toml", "--prune", check=False)
    assert result.stdout == foretold.stdout
    assert result.stdout.replace(f"{alice.home}/", "").splitlines() == [
        "- old: grant out rw",
        "- ci: net pypi.org",
        "- ci: publish 5174:5173",
        "+ ci: deny proj/src",
        "- ci: grant docs r",
        "~ ci: grant proj rw -> r",
    ]
    assert result.returncode == foretold.returncode == 1 and "nothing was changed" not in result.stderr
    assert all(part in result.stderr for part in ("symlink", "/missing", "made 6 changes"))
    held = {agent["name"]: agent for agent in alice.json("list")["agents"]}
    assert held["old"]["grants"] == held["ci"]["net"] == held["ci"]["published"] == []
    assert [grant["rights"] for grant in held["ci"]["grants"]] == ["r"]


def test_a_draft_holds_up_neither_prune_nor_destroy_and_is_kept_unless_forced(alice, project):
    for name in ("one", "two", "three"):
        alice.au("create", name)
        draft(alice, f"echo work > {name}", name)
    assert "so both stay" in alice.au("destroy", "one", check=False).stderr
    (note,) = apply(alice, "[agents.two]\n[agents.three]", "--prune")["notes"][-1:]
    assert "the draft that one has" in note["message"] and sorted(names(alice)) == ["three", "two"]
    apply(alice, "[agents.three]", "--prune", "--force")
    assert "the draft that three has" in alice.au("destroy", "--all").stderr and names(alice) == []
    assert [is_kept(alice, name) for name in ("one", "two", "three")] == [True, False, True]
    assert not alice.json("destroy", "one", "--keep-drafts")["changed"]
    accept(alice, "-a", "one")
    assert (project / "one").read_text() == "work\n"


def test_a_reset_is_advised_only_for_an_agent_that_stays(alice, project):
    apply(alice, '[agents.kept]\npaths.proj = "r"\n[agents.pruned]\npaths.proj = "r"')
    for name in ("kept", "pruned"):
        alice.run("true", "-a", name, cwd="proj")
    notes = apply(alice, "[agents.kept]", "--prune")["notes"]
    assert [note["hint"] for note in notes] == ["to make it forget: agentuser reset -a kept"]


def test_only_prune_destroys_other_agents_and_only_the_owners(alice, bob, root):
    alice.au("create", "old")
    bob.au("create", "his")
    root.au("create", "roots")
    session = alice.start("run", "--rm", "--", "sh", "-c", "echo; cat", cwd="proj/src")
    session.stdout.readline()
    apply(alice, "[agents.ci]")
    assert "old" in names(alice)
    pruned = apply(root, f'[agents.ci]\nowner = "{alice.name}"', "--prune")
    assert lines(alice, pruned) == [f"- [{alice.name}] agent old"]
    assert session.poll() is None
    assert names(bob) == ["his"] and "roots" in names(root)


@pytest.mark.parametrize("how", ["option", "sudo", "key"])
@pytest.mark.matrix
def test_root_acts_for_an_owner_whose_home_the_tilde_is(alice, root, how):
    text = '[agents.ci]\npaths."~/proj" = "r"\n' + f'owner = "{alice.name}"' * (how == "key")
    args = ["--owner", alice.name] * (how == "option")
    root.au("apply", "-", *args, input=text, env={"SUDO_USER": alice.name if how == "sudo" else None})
    assert [grant["path"] for grant in alice.json("show", "-a", "ci")["grants"]] == [f"{alice.home}/proj"]


def test_a_file_cannot_point_a_stored_value_at_another_host(alice):
    text = '[secrets.key]\nhosts = ["a.example.org"]\nheader = "x-api-key"\n[agents.ci]\ntokens = ["key"]\n'
    hint = apply(alice, text, check=False)["hint"]
    assert apply(alice, text, "--check", "--allow-missing")["changed"]
    alice.sh(hint, input="s3cret")
    assert lines(alice, apply(alice, text)) == ["+ agent ci", "+ ci: token key"]
    assert "other settings" in apply(alice, text.replace("a.example", "b.example"), check=False)["error"]
    assert alice.json("secret", "list")["secrets"][0]["hosts"] == ["a.example.org"]


def test_a_valid_token_is_not_issued_again(alice):
    apply(alice, EVERYTHING)
    token = alice.run("echo $MINTED", "-a", "ci.nightly").stdout
    before = alice.json("token", "list")
    apply(alice, EVERYTHING.replace("3000", "3001"))
    assert alice.json("token", "list") == before
    assert alice.run("echo $MINTED", "-a", "ci.nightly").stdout == token != "\n"


def test_outlets_go_before_a_sensitive_grant_comes(alice):
    apply(alice, FIRST)
    apply(alice, '[agents.ci]\npaths.docs = { rights = "r", sensitive = true }')
    alice.run("true", "-a", "ci")
    assert "may have read the sensitive" in apply(alice, FIRST, check=False)["error"]
    assert apply(alice, FIRST + "accept_exposure = true")["changed"]


def test_a_running_session_never_sees_what_a_new_grant_denies(alice):
    apply(alice, "[agents.ci]")
    project = alice.home / "proj"
    watch = f"p={project}; echo; until [ -e $p/done ]; do cat $p/src/main.py; done 2>&-; cat $p/done"
    session = alice.start("run", "-a", "ci", "--", "sh", "-c", watch)
    session.stdout.readline()
    apply(alice, '[agents.ci]\npaths.proj = "r"\ndeny = ["proj/src"]')
    alice.sh("echo finished > proj/next && mv proj/next proj/done")
    assert session.communicate()[0] == "finished\n"


def test_an_agent_cannot_steer_the_next_apply_with_a_symlink(alice):
    text = '[agents.ci]\npaths.proj = "rw"\n[agents.reader]\npaths."proj/src" = "r"\n'
    apply(alice, text)
    alice.run(f"mv src old && ln -s {alice.home}/docs src", "-a", "ci", cwd="proj")
    before = snapshot(alice.home / "docs")
    assert "link" in apply(alice, text, check=False)["error"]
    assert snapshot(alice.home / "docs") == before
    alice.sh("rm proj/src && mv proj/old proj/src && ln -s proj mine")
    apply(alice, text.replace('"proj/src"', '"mine/src"'))


def test_a_file_that_its_own_agent_can_edit_is_pointed_out(alice):
    alice.write("proj/agents.toml", '[agents.ci.paths]\n"." = "rw"\n')
    assert "ci can edit proj/agents.toml" in alice.au("apply", "proj/agents.toml").stderr
    alice.sh("""echo '"agents.toml" = "r"' >> proj/agents.toml""")
    assert alice.au("apply", "proj/agents.toml").stderr == ""
    alice.run("! echo >> agents.toml && ! mv agents.toml other", "-a", "ci", cwd="proj")
