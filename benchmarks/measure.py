"""Taking samples in turns, and the lines of the result."""

import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

OURS = "agentuser"


class Failed(Exception):
    """A command did not do the work that was to be measured."""


def expect(condition, what):
    if not condition:
        raise Failed(what)


class Run(NamedTuple):
    began: float  # by the clock that `date` reads
    ended: float
    output: str

    @property
    def ms(self):
        return (self.ended - self.began) * 1000


def timed(user, *argv, cwd="", env=None, meanwhile=None):
    """Run a command as the user. The clock starts at its exec, so becoming the user is not counted."""
    variables = {"HOME": str(user.home), "USER": user.name, "LOGNAME": user.name, "LANG": "C.UTF-8"}
    variables |= {"PATH": "/usr/local/bin:/usr/bin:/bin", "SHELL": "/bin/bash", **(env or {})}
    variables["container"] = "lxc"  # in a PID namespace, firejail otherwise runs the command unconfined
    groups, (clock, tell), (read, write) = os.getgrouplist(user.name, user.gid), os.pipe(), os.pipe()
    errors = os.memfd_create("stderr")
    if not (pid := os.fork()):
        try:
            for number, fd in enumerate((os.open("/dev/null", os.O_RDONLY), write, errors)):
                os.dup2(fd, number)
            os.setsid()
            os.setgroups(groups)
            os.setgid(user.gid)
            os.setuid(user.uid)
            os.chdir(user.home / cwd)
            os.write(tell, repr(time.time()).encode())
            os.execvpe(argv[0], list(map(str, argv)), variables)
        except OSError as error:
            os.write(2, str(error).encode())
        finally:
            os._exit(127)
    os.close(tell)
    os.close(write)
    with open(clock) as began, open(read) as stdout, open(errors, errors="replace") as stderr:
        with ThreadPoolExecutor(1) as beside:  # a command that prints much must not wait for its observer
            watching = meanwhile and beside.submit(meanwhile, pid)
            output = stdout.read()
            if watching:
                watching.result()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        ended = time.time()
        stderr.seek(0)
        expect(status == 0, f"exit code {status}: {' '.join(stderr.read().split())[-300:]}")
        return Run(float(began.read()), ended, output)


def in_turns(rounds, contenders):
    """Map each name to its median, or to the Failed that put it out. A sample may be a tuple of figures."""
    samples, failed, order = {name: [] for name in contenders}, {}, random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            if name not in failed:
                try:
                    samples[name].append(contenders[name]())
                except Failed as error:
                    print(f"{name}: {error}", file=sys.stderr)
                    failed[name] = error
    return {name: failed.get(name) or _median(found[1:]) for name, found in samples.items()}


def _median(samples):
    if isinstance(samples[0], tuple):
        return tuple(map(statistics.median, zip(*samples, strict=True)))
    return statistics.median(samples)


def part(result, index):
    return result if isinstance(result, Failed) else result[index]


class Line(NamedTuple):
    """The bounds are on the ratio, or on our own figure where there is nothing to compare it with."""

    work: str
    unit: str
    ours: float | Failed | None
    against: str = ""
    theirs: float | Failed | None = None
    at_most: float | None = None
    at_least: float | None = None

    def cells(self):
        failure = next((one for one in (self.ours, self.theirs) if isinstance(one, Failed)), None)
        compared = self.theirs is not None
        value = None if failure else self.ours / self.theirs if compared else self.ours
        suffix = "x" if compared else self.unit
        target = verdict = ""
        if self.at_most is not None:
            target, verdict = f"at most {self.at_most:g} {suffix}", not failure and value <= self.at_most
        if self.at_least is not None:
            target, verdict = f"at least {self.at_least:g} {suffix}", not failure and value >= self.at_least
        if failure:
            verdict = f"could not run: {failure}".replace("|", "\\|")
        ratio = f"{value:.2f}" if compared and not failure else ""
        verdict = {True: "met", False: "**missed**"}.get(verdict, verdict)
        return self.work, self._show(self.ours), self.against, self._show(self.theirs), ratio, target, verdict

    def _show(self, figure):
        if figure is None or isinstance(figure, Failed):
            return ""
        return f"{figure:,.{0 if figure >= 100 else 1 if figure >= 10 else 2}f} {self.unit}"
