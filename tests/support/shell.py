"""A running session that takes one command at a time, and looks at files from outside."""

import os
import re
import stat

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"


class Shell:
    def __init__(self, user, *options, cwd=None):
        self.process = user.start("run", *options, "--", "sh", cwd=cwd)
        assert self.do("true") == (0, "")

    def do(self, script):
        """The script's exit code and output. It runs in the session's shell itself, so `cd` lasts."""
        self.process.stdin.write(f"{{ {script}\n}} </dev/null 2>&1; printf '\\n<done %s>\\n' $?\n")
        self.process.stdin.flush()
        lines = []
        while not (line := self.process.stdout.readline()).startswith("<done "):
            assert line, f"the session ended: {self.process.stderr.read()}"
            lines.append(line)
        return int(line[6:-2]), "".join(lines)[:-1]

    def can(self, script):
        return self.do(f"({script})")[0] == 0

    def end(self):
        """The exit code, and what agentuser said besides its count of the changes."""
        stderr = self.process.communicate(timeout=60)[1]
        return self.process.returncode, re.sub(r"(?m)^agentuser: \d.*; see agentuser diff.*\n", "", stderr)


def can(user, script, *options, cwd="proj"):
    """Whether a script succeeds in a fresh session. A session that fails to start is an error."""
    result = user.run(script, *options, cwd=cwd, check=False)
    assert result.returncode != 125, result.stderr
    return result.returncode == 0


def mode(path):
    return stat.S_IMODE(os.lstat(path).st_mode)


def has_acl(path):
    return bool({ACCESS, DEFAULT} & set(os.listxattr(path, follow_symlinks=False)))


def refusal(result, code=1):
    """Check that a command failed with one message and one hint, and return them."""
    lines = result.stderr.splitlines()
    assert result.returncode == code, result.stderr
    assert [line.split(":")[0] for line in lines] == ["agentuser", "hint"], result.stderr
    return result.stderr
