"""Whatever the agent and the owner do at random, `accept` loses nothing of either's."""

import random
import re

import pytest

from support.drafts import accept, draft, is_kept

CASES = 10
# Each side edits its own lines of the shared files, and now and then the line that both edit.
START = "git init -q; seq 30 | tee a b > c; git add -A; git commit -qm first"


def script(rng, who, steps):
    """Each step leaves a word of its own, which no later step removes."""
    lines = (3, 6, 9, 15) if who == "agent" else (21, 24, 27, 15)
    kinds = (
        lambda word: f"sed -i '{rng.choices(lines, (1, 1, 1, 3))[0]}s/$/ {word}/' {rng.choice('abc')}",
        lambda word: f"mkdir -p d/{word[-1]}; echo {word} > d/{word[-1]}/{word}",
        lambda word: f"git add -A; git commit -q --allow-empty -m {word}",
        lambda word: f"echo {word} >> {who}; git add {who}; git stash -q",
        lambda word: (
            f"git update-ref refs/{rng.choice(('heads', 'tags', 'x'))}/{word} "
            f"$(git commit-tree -p HEAD -m {word} HEAD^{{tree}})"
        ),
        lambda word: f"git gc -q; echo {word} > {word}",
    )
    chosen = rng.choices(kinds, (6, 2, 4, 1, 1, 0.3), k=steps) + [kinds[2]] * rng.choice((0, 1, 1))
    return "\n".join(step(f"{who}{rng.randrange(10**9):09}") for step in chosen)


def words_in(alice, tree):
    """Those in the files, and in all that a ref or a stash leads to."""
    history = "git log -p -m --all $(git stash list --format=%H)"
    found = alice.sh(f"for case in *; do (cd $case; grep -r --exclude-dir=.git .; {history}); done", cwd=tree)
    return set(re.findall(r"(?:agent|owner)\d{9}", found.stdout))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 3))])
def test_all_work_arrives_or_keeps_the_draft_and_the_owners_stays(alice, seed):
    rng, made = random.Random(seed), {"agent": set(), "owner": set()}

    def work(who):
        text = "\n".join(
            f"(set -e; cd {case}\n{script(rng, who, rng.randint(0, 7))})" for case in range(CASES)
        )
        made[who].update(re.findall(rf"{who}\d{{9}}", text))
        return text

    alice.sh(f"for case in $(seq 0 {CASES - 1}); do mkdir -p tree/$case; (cd tree/$case; {START}); done")
    outcomes = set()
    for _ in range(2):
        draft(alice, work("agent"), cwd="tree")
        alice.sh(work("owner"), cwd="tree")
        done = alice.au("accept", "--json", cwd="tree", check=False)
        found = words_in(alice, "tree")
        assert made["owner"] <= found
        assert made["agent"] <= found or (done.returncode == 1 and is_kept(alice)), done.stdout
        outcomes.update(re.findall(r'"how": "([a-z-]+)"|(are not merged)', done.stdout))
        # The owner does as `accept` says, and keeps both sides of each conflict.
        alice.sh(
            """for case in *; do cd $case; git add -A; git commit -q --allow-empty -m mine
                if git rev-parse -q --verify agent/one; then git merge -q agent/one; fi
                git add -A; git commit -q --allow-empty -m merged; cd ..
            done""",
            cwd="tree",
        )
        alice.au("accept", "--markers", cwd="tree", check=False)
        assert not accept(alice, cwd="tree")["changed"] and not is_kept(alice)
        assert made["agent"] | made["owner"] <= words_in(alice, "tree")
    assert {"".join(one) for one in outcomes} == {"arrived", "fast-forwarded", "merged", "are not merged"}
    assert (
        alice.sh("for case in *; do git -C $case fsck --strict --no-dangling; done", cwd="tree").stdout == ""
    )
