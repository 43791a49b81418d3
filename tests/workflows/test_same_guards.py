"""The owner's umask, and protected files that git moves about, end the same inside as outside."""

from support.same import COMMIT, INIT, Case, assert_same

_FILES = (".mcp.json", ".vscode/settings.json", ".husky/pre-commit", "pkg/.envrc")
_WRITE = f'mkdir -p .vscode .husky pkg; for f in {" ".join(_FILES)}; do echo "# $v" > $f; done'
BRANCHES = (
    f"{INIT}git checkout -qb trunk; v=one; {_WRITE}; chmod +x .husky/pre-commit{COMMIT}"
    f"; git checkout -qb other; v=two; {_WRITE}; git commit -qam Two"
    "; git checkout -qb without trunk; git rm -rq .mcp.json .vscode .husky; git commit -qm None"
    "; git checkout -q trunk; echo more >> README.md; git commit -qam More"
)
_COMMIT_ALL = f"cat {' '.join(_FILES)}; echo edit >> README.md; git commit -qam Edit; git status --short"
_SAVE = """python3 -c "
import os, shutil, sys
for name in sys.argv[1:]:
    open('tmp', 'w').write('saved'); shutil.copymode(name, 'tmp'); os.replace('tmp', name)
" """


def test_git_replaces_protected_files(alice):
    cases = {
        "checkout": Case(f"git checkout -q other; {_COMMIT_ALL}", BRANCHES),
        "watched": Case(
            f"await_watcher; git checkout -q other; await_watcher; {_COMMIT_ALL}; .husky/pre-commit", BRANCHES
        ),
        "to-and-fro": Case(
            "for n in $(seq 15); do for b in other without trunk; do git checkout -q $b; done; done", BRANCHES
        ),
        "merge": Case(f"git merge -q --no-edit other; {_COMMIT_ALL}", BRANCHES),
        "rebase": Case(f"git checkout -q other; git rebase -q trunk; {_COMMIT_ALL}", BRANCHES),
        "history": Case(
            "git checkout -q other~1; git checkout -q other; git revert --no-edit HEAD", BRANCHES
        ),
        "removed": Case("git checkout -q without; ls -A", BRANCHES),
        "earlier": Case(f"git checkout -q trunk; {_COMMIT_ALL}", BRANCHES, "git checkout -q other"),
        "worktree": Case(f"git worktree add -q tree other; await_watcher; cd tree; {_COMMIT_ALL}", BRANCHES),
        "owners-edit": Case("git stash -q; git stash pop -q", BRANCHES, between="echo mine >> .mcp.json"),
        "owners-branch": Case(
            f"git checkout -q later; {_COMMIT_ALL}",
            BRANCHES,
            between="git checkout -qb later; echo new > .mcp.json; git commit -qam New; git checkout -q -",
        ),
        "crlf": Case(
            "git checkout -q other", BRANCHES + "; echo '*.json text eol=crlf' > .git/info/attributes"
        ),
    }
    assert_same(alice, cases)


def test_what_the_agent_cloned_earlier_can_be_used_and_removed(alice):
    clone, worktree = "git clone -q --no-hardlinks . copy", "git worktree add -q tree other"
    cases = {
        "clone": Case("rm -rf copy", BRANCHES, clone),
        "writable": Case(
            "git init -q new; await_watcher; chmod -R u+w copy new; rm -r copy new", BRANCHES, clone
        ),
        "init": Case("rm -rf deep", earlier="git init -q deep/er"),
        "configured": Case(
            "cd copy; git remote add b ../b; git checkout -q other; git remote; cd ..; mv copy c; rm -rf c",
            BRANCHES,
            clone,
        ),
        "worktree": Case("git worktree remove tree; git worktree list", BRANCHES, worktree),
        "owners": Case("git worktree remove tree; git worktree list", f"{BRANCHES}; {worktree}"),
        "locks": Case("rm -r target", "mkdir target; install -m 600 /dev/null target/build.lock"),
        "pruned": Case("rm -rf tree; git worktree prune; git worktree list", BRANCHES, worktree),
        "moved": Case("git worktree move tree moved; git -C moved status --short", BRANCHES, worktree),
    }
    assert_same(alice, cases)


def test_the_owners_modes_keep_their_meaning(alice):
    modes = "touch a b c d; chmod 640 a; chmod 755 c; chmod 750 d"
    cases = {
        "umask": Case("true", between="umask 077; echo s > deploy; mkdir d; umask 027; touch team"),
        "key": Case("true", between="ssh-keygen -q -t ed25519 -N '' -f deploy", ignore="deploy"),
        "saved": Case("echo more >> a", modes, between=f"{_SAVE} a b c d"),
        "added": Case("echo more >> a/b/f; touch a/b/g", between="mkdir -p a/b; touch a/b/f"),
        "private": Case("mkdir -m 700 data; touch data/f; await_watcher; stat -c %a data data/f"),
        "own-umask": Case("umask 077; touch f; mkdir d; umask 027; touch g"),
        "own-key": Case(
            "ssh-keygen -q -t ed25519 -N '' -f key; await_watcher; ssh-keygen -y -f key > /dev/null",
            ignore="key",
        ),
    }
    assert_same(alice, cases)
