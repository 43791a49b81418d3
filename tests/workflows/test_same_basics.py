"""Everyday work ends the same inside as outside, and the judge notices when it does not."""

from support.same import COMMIT, INIT, Case, differences


def test_the_judge_sees_each_kind_of_difference(alice):
    inside = '[ -z "$AGENTUSER_SESSION" ] || '
    cases = {
        "same": Case("pwd; echo 2 >> f; git commit -qam Second", INIT + "echo 1 > f" + COMMIT, "mkdir d"),
        "code": Case(inside + "exit 3"),
        "output": Case(inside + "echo more"),
        "content": Case("echo 1 > f; " + inside + "echo 2 > f"),
        "mode": Case("touch f; " + inside + "chmod +x f"),
        "time": Case("touch f; " + inside + "touch -d 2001-01-01 f"),
        "ref": Case(inside + "git branch more", INIT + "true" + COMMIT),
        "status": Case("touch f; " + inside + "git add f", INIT + "true" + COMMIT),
    }
    assert set(differences(alice, cases)) == set(cases) - {"same"}
