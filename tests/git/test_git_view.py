"""The supervisor's side of making stand-ins, with a real loop and a real child."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

from agentuser.git.stand_ins import StandInMaker
from agentuser.linux.loop import Loop
from agentuser.model import guards, view
from agentuser.model.records import Guard
from agentuser.protocol.child import Child
from agentuser.protocol.session import StandIns
from agentuser.session import git_view


def test_a_grant_waits_for_its_repositorys_config_while_the_loop_goes_on(tmp_path, monkeypatch):
    held, release = os.pipe()

    def make(_):
        os.read(held, 1)
        return StandIns({}, [], {}, {})

    def start_child(name, work, keep):
        children.append(Child(name, lambda channel: work(None, channel), [held, *keep]))
        return children[-1]

    def plan(*tops):
        mounts = {f"{tmp_path}/{top}": view.Mount(f"{tmp_path}/{top}", view.WRITABLE) for top in tops}
        found = [Guard(1, f"{path}/.git", guards.GIT, "1:1") for path in mounts]
        return Mock(grants=[], guards=found, mounts=mounts)

    monkeypatch.setattr(StandInMaker, "make", make)
    monkeypatch.setattr(git_view, "_PATIENCE", 600)
    loop, children, answered = Loop(), [], []
    session = Mock(
        loop=loop, record=SimpleNamespace(bare=False), ctx=SimpleNamespace(start_child=start_child)
    )
    git = git_view.GitView(session, -1, Mock())
    git.attach(Mock())
    for tops in (["one"], ["one", "two"]):  # the second comes while the child works on the first
        git.with_stand_ins(plan(*tops))
        git.refresh()
        git.when_ready(lambda: answered.append(len(children)))
    loop.call_in(0, lambda: answered.append("a timer"))
    loop.step()
    assert answered == ["a timer"]
    os.write(release, b"xx")
    while len(answered) < 3:
        loop.step()
    assert answered == ["a timer", 2, 2]
    for child in children:
        child.wait()
    os.close(held)
    os.close(release)
