"""Merging two versions of a text, as `accept` does."""

from hypothesis import given, settings
from hypothesis import strategies as st

from agentuser.git import program
from agentuser.git.program import merge_file

TEXTS = st.lists(st.sampled_from([b"%d\n" % number for number in range(12)]), max_size=30).map(b"".join)


@settings(max_examples=25)
@given(TEXTS, TEXTS)
def test_a_change_by_one_side_or_the_same_by_both_is_taken(old, new):
    assert merge_file(old, old, new) == merge_file(old, new, old) == merge_file(old, new, new) == new


def test_changes_to_the_same_or_neighbouring_lines_conflict():
    assert merge_file(b"a\nb\nc\n", b"A\nb\nc\n", b"a\nb\nC\n") == b"A\nb\nC\n"
    assert merge_file(b"a\nb\nc\n", b"A\nb\nc\n", b"a\nB\nc\n") is None
    assert merge_file(b"a\n", b"a\nb\n", b"a\nc\n") is None


def test_a_conflict_gets_markers_when_they_are_asked_for():
    marked = merge_file(b"a\nb\n", b"a\no\n", b"a\nt\n", markers=True)
    assert marked == b"a\n<<<<<<< ours\no\n=======\nt\n>>>>>>> theirs\n"


def test_a_line_that_both_sides_added_is_not_doubled():
    base, ours, theirs = (
        b"".join(b"%c\n" % line for line in text) for text in (b"aabcbc", b"aabcbbc", b"xabcbbc")
    )
    assert merge_file(base, ours, theirs) == b"".join(b"%c\n" % line for line in b"xabcbbc")


def test_bytes_and_line_ends_stay_as_they_are():
    assert merge_file(b"a\r\nb\r\n\xff", b"A\r\nb\r\n\xff", b"a\r\nb\r\n\xfe") == b"A\r\nb\r\n\xfe"


def test_the_repository_around_the_current_folder_has_no_say(tmp_path, monkeypatch):
    for name in ("refs", "objects"):
        (tmp_path / ".git" / name).mkdir(parents=True)
    (tmp_path / ".git/HEAD").write_text("ref: refs/heads/main\n")
    (tmp_path / ".git/config").write_text("this is no config [")
    monkeypatch.chdir(tmp_path)
    assert merge_file(b"a\n", b"a\n", b"b\n") == b"b\n"


def test_without_git_it_is_a_conflict(tmp_path, monkeypatch):
    assert program.is_installed() and merge_file(b"a\n", b"a\n", b"b\n") == b"b\n"
    monkeypatch.setitem(program._ENVIRONMENT, "PATH", str(tmp_path))
    assert not program.is_installed() and merge_file(b"a\n", b"a\n", b"b\n") is None
