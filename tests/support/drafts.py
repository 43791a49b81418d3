"""Working in a draft of ~/proj, and accepting it."""

import json


def draft(user, script, name="one", *run_options, cwd="proj", **options):
    return user.run(script, "--draft", "-a", name, *run_options, cwd=cwd, **options)


def accept(user, *args, code=0, cwd="proj"):
    result = user.au("accept", *args, "--json", cwd=cwd, check=False)
    assert result.returncode == code, result.stdout + result.stderr
    return json.loads(result.stdout)


def git(user, words, cwd="proj"):
    return user.sh(f"git {words}", cwd=cwd).stdout


def is_kept(user, name="one"):
    """Whether the agent's draft holds work, so that `destroy` refuses."""
    result = user.au("destroy", name, "--dry-run", check=False)
    assert result.returncode == 0 or "not accepted" in result.stderr, result.stderr
    return bool(result.returncode)
