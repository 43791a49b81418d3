import pytest

from agentuser.cli import early_send, inside, main, run
from agentuser.cli.parser import WantsHelp
from agentuser.errors import Error
from agentuser.protocol import requests


@pytest.mark.parametrize(
    ("syntax", "line", "given", "words"),
    [
        (run.SYNTAX, "-ax --agent y -n ls -n", {"--agent": ["y"], "--no-stdin": [""]}, "ls -n"),
        (run.SYNTAX, "-e A=1 --env=B=2 -- --rm -h", {"--env": ["A=1", "B=2"]}, "--rm -h"),
        (inside.SYNTAX, "/a --wait 1s rw --reason=", {"--wait": ["1s"], "--reason": [""]}, "/a rw"),
    ],
)
def test_options_and_words_are_told_apart(syntax, line, given, words):
    assert syntax.parse(line.split()) == (given, words.split())


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--net", "needs a value"),
        ("--net=", "needs a value"),
        ("--rm=1", "takes no value"),
        ("--nte x", "no option --nte"),
    ],
)
def test_a_wrong_option_is_a_usage_error(line, says):
    with pytest.raises(Error, match=says) as caught:
        run.SYNTAX.parse(line.split())
    assert caught.value.code == 2
    with pytest.raises(WantsHelp):
        run.SYNTAX.parse(["--rm", "-h", *line.split()])


def test_options_before_the_command_go_after_it():
    assert main._options_last(["-a", "x", "run", "ls"]) == ["run", "--agent=x", "ls"]
    assert main._options_last(["--json", "deny", "--", "-p"]) == ["deny", "--json", "--", "-p"]
    assert main._options_last(["--version"]) == ["--version"]


def test_only_a_request_with_no_other_option_is_sent_ahead(monkeypatch):
    sent = []
    monkeypatch.setattr(early_send.connection, "send_ahead", sent.append)
    for line in ("deny /p --dry-run", "deny /p -h", "deny /p -a", "deny /p --json -a x"):
        early_send.send_ahead(line.split())
    assert sent == [requests.Deny("x", "/p")]
