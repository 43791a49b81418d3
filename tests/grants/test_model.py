"""Random trees, ACLs, grants, denies, chmods and revokes, against the kernel.

A twin of the tree gets the same chmods and no grants. It says what the baseline is, and what
everyone but the agents may do.
"""

import itertools
import json
import os
import shutil

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from agentuser.api import Client
from agentuser.model import acl
from agentuser.model.acl import Acl
from support import snapshot

FOLDERS = ["", "/a", "/a/b", "/c"]
FILES = ["/f", "/a/f", "/a/g", "/a/b/f", "/c/f"]
PATHS = FOLDERS + FILES
AGENTS = ["one", "two", "three"]
NAMED_USER, NAMED_GROUP, STRANGER = 40001, 40002, 40003
LETTERS = {"r": 4, "rx": 5, "rw": 6, "rwx": 7}

bits = st.integers(0, 7)


def acls(user):
    named = st.builds(
        Acl,
        user,
        bits,
        bits,
        bits,
        st.tuples(st.tuples(st.just(NAMED_USER), bits)),
        st.tuples(st.tuples(st.just(NAMED_GROUP), bits)),
    )
    return (
        st.sampled_from([0o44, 0o55, 0o40, 0]).flatmap(
            lambda low: user.map(lambda u: acl.from_mode(u << 6 | low))
        )
        | named
    )


def allowed(top, uid, gid):
    """What the kernel lets that user do with each inode, whatever the folders above it allow."""
    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            links = {path: f"/proc/self/fd/{os.open(top + path, os.O_PATH)}" for path in PATHS}
            os.setgroups([])
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, uid)
            rights = {
                path: sum(bit for bit in (4, 2, 1) if os.access(link, bit)) for path, link in links.items()
            }
            os.write(write, json.dumps(rights).encode())
        finally:
            os._exit(0)
    os.close(write)
    os.waitpid(pid, 0)
    with open(read) as answer:
        return json.load(answer)


def test_the_kernel_agrees_with_the_model(alice, root, pytestconfig):
    client = Client(alice.name)
    uids = {name: client.create(name)["uid"] for name in AGENTS}
    numbers = itertools.count()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.tree, self.twin = (f"{alice.home}/{name}{next(numbers)}" for name in ("tree", "twin"))
            self.grants = {name: {} for name in AGENTS}
            self.chmodded = set()

        @initialize(
            folders=st.tuples(*(acls(st.just(7)) for _ in FOLDERS)),
            defaults=st.tuples(*(st.none() | acls(st.just(7)) for _ in FOLDERS)),
            files=st.tuples(*(acls(st.sampled_from([4, 6, 7])) for _ in FILES)),
        )
        def plant(self, folders, defaults, files):
            for top in (self.tree, self.twin):
                for path, value in zip(PATHS, folders + files, strict=True):
                    (os.mkdir if path in FOLDERS else os.mknod)(top + path)
                    os.chown(top + path, alice.uid, alice.gid)
                    os.setxattr(top + path, acl.ACCESS, acl.encode(value))
                for path, value in zip(FOLDERS, defaults, strict=True):
                    if value:
                        os.setxattr(top + path, acl.DEFAULT, acl.encode(value))

        @rule(
            agent=st.sampled_from(AGENTS),
            path=st.sampled_from(["", "", *PATHS]),
            rights=st.sampled_from(list(LETTERS)),
        )
        def grant(self, agent, path, rights):
            client.grant(self.tree + path, rights, agent=agent, include_private=True)
            self.grants[agent][path] = LETTERS[rights]

        @rule(agent=st.sampled_from(AGENTS), path=st.sampled_from(PATHS[1:]))
        def deny(self, agent, path):
            if any(rights and path.startswith(top + "/") for top, rights in self.grants[agent].items()):
                client.deny(self.tree + path, agent=agent)
                self.grants[agent][path] = 0

        @rule(agent=st.sampled_from(AGENTS), data=st.data())
        def revoke(self, agent, data):
            if self.grants[agent]:
                path = data.draw(st.sampled_from(sorted(self.grants[agent])))
                assert client.revoke(self.tree + path, agent=agent)["changed"]
                del self.grants[agent][path]

        @rule(path=st.sampled_from(FILES), mode=st.sampled_from([0o600, 0o644, 0o755, 0o444, 0o700, 0o640]))
        def chmod(self, path, mode):
            if os.stat(self.tree + path).st_mode & 0o777 == mode:
                return  # no chmod that changes nothing can be seen
            for top in (self.tree, self.twin):
                os.chmod(top + path, mode)
            self.chmodded.add(path)
            for agent in AGENTS:
                if self.grants[agent]:
                    client.sync(agent=agent)

        @rule(
            agent=st.sampled_from(AGENTS),
            path=st.sampled_from(PATHS),
            mode=st.sampled_from([0o4777, 0o755, 0o644, 0o600, 0o444, 0o2770, 0]),
        )
        def agents_chmod(self, agent, path, mode):
            """It gives nothing that replacing the inode would not. The twin follows only that far."""
            before, (uid, above) = snapshot(self.tree), (uids[agent], path.rpartition("/")[0])
            kernel, old = allowed(self.tree, uid, uid), os.stat(self.twin + path).st_mode
            alice.au("run", "-a", agent, "chmod", f"{mode:05o}", self.tree + path, check=False)
            after = snapshot(self.tree)
            changed = {name for name in before if before[name][0] != after[name][0]}
            if changed:
                assert changed == {path[1:]} and path not in self.grants[agent]
                assert kernel[path] & 4 and kernel[above] & 3 == 3
                new = os.stat(self.tree + path).st_mode
                user = 0o700 if path in FOLDERS else mode & 0o700 | 0o400
                others = mode & 0o077 & (old | 0o055)
                assert new & 0o7707 == user | others & 0o007
                os.chmod(self.twin + path, user | others)
                self.chmodded.add(path)

        @invariant()
        def each_agent_has_its_rights(self):
            for agent, uid in uids.items():
                kernel, stranger = allowed(self.tree, uid, uid), allowed(self.twin, uid, uid)
                for path in PATHS:
                    over = [top for top in self.grants[agent] if f"{path}/".startswith(top + "/")]
                    rights = self.grants[agent][max(over, key=len)] if over else None
                    if rights is None or not any(self.grants[agent][top] for top in over):
                        assert kernel[path] & ~stranger[path] == 0, (agent, path)
                    else:
                        owners = os.stat(self.twin + path).st_mode >> 6 & 7
                        assert kernel[path] == (rights | (path in FOLDERS and rights > 0)) & owners, (
                            agent,
                            path,
                        )

        @invariant()
        def nobody_else_gains(self):
            for ids in (
                (NAMED_USER, STRANGER),
                (STRANGER, NAMED_GROUP),
                (STRANGER, alice.gid),
                (STRANGER, STRANGER),
            ):
                now, baseline = allowed(self.tree, *ids), allowed(self.twin, *ids)
                assert [path for path in PATHS if now[path] & ~baseline[path]] == [], ids

        def teardown(self):
            if not os.path.exists(self.tree):
                return
            for agent in AGENTS:
                for path in self.grants[agent]:
                    client.revoke(self.tree + path, agent=agent)
            self.nobody_else_gains()
            after, baseline = snapshot(self.tree), snapshot(self.twin)
            for path in PATHS:
                ours, theirs = after[path[1:] or "."], baseline[path[1:] or "."]
                if path in self.chmodded:  # a bit that the mask had already cannot be told from the grant's
                    assert (ours[0][:4], ours[0][7:], bool(ours[3])) == (
                        theirs[0][:4],
                        theirs[0][7:],
                        bool(theirs[3]),
                    )
                else:
                    assert ours == theirs, path
            shutil.rmtree(self.tree)

    examples = 25 if pytestconfig.getoption("--full") else 6
    # Shrinking would take many minutes, at a service for each step.
    run_state_machine_as_test(
        Machine, settings=settings(max_examples=examples, stateful_step_count=12, phases=[Phase.generate])
    )
