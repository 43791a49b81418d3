import errno
import os
import signal

from agentuser.linux import fsuid, process
from agentuser.linux.loop import Loop
from agentuser.protocol.child import Child
from agentuser.protocol.operations import Numbers, Text


def test_a_child_has_its_name_and_only_the_descriptors_that_it_is_given():
    def work(channel):
        with open("/proc/self/comm") as name:
            channel.send(Text(name.read().strip()))
        channel.send(Numbers([fd for fd in (kept, other) if os.path.exists(f"/proc/self/fd/{fd}")]))
        return 7

    kept, other = os.pipe()
    child = Child("agentuser-test", work, [kept])
    assert [child.channel.receive(kind) for kind in (Text, Numbers)] == [
        Text("agentuser-test"),
        Numbers([kept]),
    ]
    assert child.wait() == child.wait() == 7
    os.close(kept)
    os.close(other)


def test_a_child_drops_its_parents_handlers_but_disregards_what_that_does():
    def work(_):
        os.kill(os.getpid(), signal.SIGUSR1)
        os.kill(os.getpid(), signal.SIGUSR2)

    before = signal.signal(signal.SIGUSR1, process.disregard), signal.signal(signal.SIGUSR2, lambda *_: None)
    try:
        assert Child("agentuser-test", work).wait() == -signal.SIGUSR2
    finally:
        signal.signal(signal.SIGUSR1, before[0])
        signal.signal(signal.SIGUSR2, before[1])


def test_stopping_does_not_wait_and_the_loop_reaps():
    def work(channel):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        channel.send(Text("ready"))
        signal.pause()

    loop, heard, child = Loop(), [], Child("agentuser-test", work)
    child.listen(loop, Text, heard.append)
    while not heard:
        loop.step()
    child.stop(signal.SIGTERM)
    os.kill(child.pid, signal.SIGKILL)
    while os.path.exists(f"/proc/{child.pid}"):
        loop.step()
    assert heard == [Text("ready")]


def test_a_switch_of_the_filesystem_uid_that_has_no_effect_is_an_error():
    def work(channel):
        if os.geteuid() == 0:
            os.setresuid(1, 1, 1)
        own = os.getuid()
        channel.send(Numbers([fsuid.set_fsuid(own) - own, process.attempt(lambda: fsuid.set_fsuid(own + 1))]))

    child = Child("agentuser-test", work)
    assert child.channel.receive(Numbers) == Numbers([0, errno.EPERM])
    child.wait()
