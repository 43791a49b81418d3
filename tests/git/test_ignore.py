"""Our reading of ignore files, against git's."""

import random
import subprocess

from agentuser.git import ignore

PARTS = ("build", "a", "b", "*", "**", "b*", "[ab]", "?", "*d", "[!a]uild")
FOLDERS = ("build", "a/build", "a/b/build", "b/a/build")


def test_a_folder_is_named_exactly_when_git_ignores_it_for_its_own_sake(tmp_path):
    rng, cases = random.Random(0), {}

    def line():
        pattern = "/".join(rng.choices(PARTS, (6, 3, 2, 1, 2, 1, 1, 1, 1, 1), k=rng.randint(1, 3)))
        ends = rng.choice(("", "/")) + rng.choice(("", " ", "\r"))
        return rng.choice(("", "", "", "!", "#")) + rng.choice(("", "/")) + pattern + ends

    for number in range(300):
        cases[str(number)] = text = "\n".join(line() for _ in range(3)) + "\n"
        for folder in FOLDERS:
            (tmp_path / str(number) / folder).mkdir(parents=True)
        (tmp_path / str(number) / ".gitignore").write_text(text)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    asked = [f"{case}/{path}" for case in cases for path in (*FOLDERS, "a", "b", "a/b", "b/a")]
    said = subprocess.run(["git", "-C", tmp_path, "check-ignore", *asked], capture_output=True, text=True)
    ignored, named = set(said.stdout.split()), 0
    for case, text in cases.items():
        for folder in FOLDERS:
            if f"{case}/{folder}".rpartition("/")[0] not in ignored:
                found = ignore.names_folder([(folder, text.encode())])
                assert found == (f"{case}/{folder}" in ignored), (text, folder)
                named += found
    assert named > 100


def test_an_ignored_folder_above_and_an_exception_that_cannot_be_read_name_nothing():
    assert ignore.names_folder([("data/build", b"build\n")])
    for sources in ([b"data/\n"], [b"build\n!\\build\n"], [b"build\n", b"!build\n"]):
        assert not ignore.names_folder(("data/build", text) for text in sources)
