"""The judge of "the same inside": each case is worked once by the owner and once by an agent.

    assert_same(alice, {"chmod": Case("chmod +x run; ./run", setup="echo 'echo hi' > run")})

All the cases of one call share one agent, one grant and one session (two if any has `earlier`), so a
case costs only its own commands. Each has a folder of its own, in which its scripts start under `sh -e`
with fixed git dates. The owner's scripts also get $BESIDE, a folder that is not granted.
A script that calls `await_watcher` waits there until the watcher has dealt with its changes so far.
"""

import difflib
import hashlib
import itertools
import os
import re
import shlex
import stat
import time
from typing import NamedTuple

from support.watcher import await_watcher_on_request

_DATES = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2020-01-01T00:00:00Z")
_MARK = "@@same@@"
_GIT_STATE = """find . -name .git -prune | sort | while read -r found; do (
    cd "${found%/.git}"; echo "repository $found"; set +e
    git symbolic-ref -q HEAD || git rev-parse HEAD
    git for-each-ref --format='%(refname) %(objectname) %(upstream)'
    git status --porcelain --ignored
) done"""
_calls = itertools.count()

# For the start of a `setup`, and for its end.
INIT = "git init -q; echo '# proj' > README.md; "
COMMIT = "; git add -A; git commit -qm First"


class Case(NamedTuple):
    script: str  # by the owner in one copy, and by the agent in the other
    setup: str = ""  # by the owner in both, before the grant
    earlier: str = ""  # like `script`, in a session before its own
    between: str = ""  # by the owner in both, under the grant and just before `script`
    after: str = ""  # by the owner in both, once the agent is destroyed; its output counts too
    code: int = 0  # what `script` gives the owner, so that a broken case cannot pass by failing twice
    ignore: str = ""  # a regular expression for the files whose content differs from run to run


def assert_same(user, cases, *run_options, **options):
    found = differences(user, cases, *run_options, **options)
    report = "\n\n".join(f"== {name}\n{text}" for name, text in found.items())
    assert not found, f"{len(found)} of {len(cases)} cases differ: {', '.join(found)}\n\n{report}"


def differences(user, cases, *run_options, rights="rwx", grant_options=(), env=None):
    """For each case that the agent ends otherwise than the owner, a diff. `env` is for the caller."""
    began, number = time.time(), next(_calls)
    plain, granted = (_Copy(user, f"{name}{number}", cases, env) for name in ("plain", "grant"))
    agent = ("-a", f"same{number}")
    for copy in (plain, granted):
        copy.work("setup")
    user.au("create", agent[1])
    user.au("grant", *agent, granted.top, rights, *grant_options, env=env)
    for step in ("earlier", "between", "script"):
        plain.work(step)
        granted.work(step, None if step == "between" else (*agent, *run_options))
    user.au("destroy", agent[1])
    for copy in (plain, granted):
        copy.work("after")
        copy.look(began)
    for (name, step), (code, output) in plain.results.items():
        expected = cases[name].code if step == "script" else 0
        assert code == expected, f"the {step} of '{name}' gives even the owner exit code {code}:\n{output}"
    diffs = {
        name: difflib.unified_diff(plain.seen[name], granted.seen[name], "owner", "agent", n=1, lineterm="")
        for name in cases
    }
    return {name: text for name, diff in diffs.items() if (text := "\n".join(diff))}


class _Copy:
    def __init__(self, user, name, cases, env):
        self.user, self.cases, self.env = user, cases, env
        self.top = f"{user.home}/{name}"
        self.results = {}  # (case, step): (exit code, output)
        self.seen = {name: [] for name in cases}
        assert all(re.fullmatch(r"[\w.+-]+", name) for name in cases), "a case's name is its folder's"
        user.call("mkdir", "-p", *(f"{self.top}{side}/{name}" for name in cases for side in ("", "-beside")))

    def work(self, step, run_options=None):
        scripts = {name: getattr(case, step) for name, case in self.cases.items() if getattr(case, step)}
        self._run(step, scripts, run_options)

    def look(self, began):
        self._run("git", dict.fromkeys(self.cases, _GIT_STATE), None)
        for name, case in self.cases.items():
            for side in ("", "-beside"):
                self.seen[name] += sorted(self._files(f"{self.top}{side}/{name}", case.ignore, began))

    def _run(self, step, scripts, run_options):
        if not scripts:
            return
        if run_options is None or "await_watcher" not in str(scripts):
            self._run_after("await_watcher() { :; }", step, scripts, run_options)
        else:
            with await_watcher_on_request(self.user, self.top) as function:
                self._run_after(function, step, scripts, run_options)

    def _run_after(self, prelude, step, scripts, run_options):
        lines = [f"export {name}={value}" for name, value in _DATES.items()]
        for name, script in scripts.items():
            script = f"{prelude}; {script}"
            lines.append(
                f"(cd {self.top}/{name} && BESIDE={self.top}-beside/{name} exec sh -ec {shlex.quote(script)})"
                f" </dev/null 2>&1; echo {_MARK}$?"
            )
        options = {"cwd": self.top, "env": self.env}
        if run_options is None:
            done = self.user.sh("\n".join(lines), **options)
        else:
            done = self.user.run("\n".join(lines), *run_options, **options)
        parts = re.split(rf"{_MARK}(\d+)\n", done.stdout.replace(self.top, "TOP"))
        for name, output, code in zip(scripts, parts[:-1:2], parts[1::2], strict=True):
            self.results[name, step] = int(code), output
            self.seen[name] += [f"{step}: {line}" for line in (*output.splitlines(), f"exit code {code}")]

    def _files(self, top, ignore, began):
        """A line for each. A git folder is judged by what git says, and a time only if a script chose it."""
        for folder, folders, files in os.walk(top):
            folders[:] = [name for name in folders if name != ".git"]
            for path in (f"{folder}/{name}" for name in (*folders, *files, *["."] * (folder == top))):
                found, shown = os.lstat(path), os.path.relpath(path, top)
                facts = [stat.filemode(found.st_mode), f"{found.st_uid}:{found.st_gid}"]
                facts += sorted(os.listxattr(path, follow_symlinks=False))
                if not began - 2 < found.st_mtime < time.time() + 2:
                    facts.append(f"mtime={found.st_mtime_ns}")
                if stat.S_ISLNK(found.st_mode):
                    facts.append("-> " + os.readlink(path).replace(self.top, "TOP"))
                elif stat.S_ISREG(found.st_mode) and not (ignore and re.search(ignore, shown)):
                    with open(path, "rb") as file:
                        content = file.read().replace(self.top.encode(), b"TOP")
                    facts.append(repr(content) if len(content) < 80 else hashlib.sha256(content).hexdigest())
                yield f"{shown}: {' '.join(facts)}"
