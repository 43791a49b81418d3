import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentuser.errors import Error
from agentuser.model import hosts
from agentuser.model.hosts import HostLimits, parse


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("pypi.org", "pypi.org"),
        ("  PyPI.Org.\n", "pypi.org"),
        ("pypi.org.:8443", "pypi.org:8443"),
        ("pypi.org/simple/", "pypi.org"),
        ("HTTPS://pypi.org/simple?x=a:b#c", "pypi.org"),
        ("https://registry.npmjs.org/@scope/name", "registry.npmjs.org"),
        ("https://user:p@ss@example.com:8443/x", "example.com:8443"),
        ("https://good.com\\@evil.com/", "good.com"),
        ("http://10.0.0.5/", "10.0.0.5:80"),
        ("git@github.com:org/repo.git", "github.com:22"),
        ("git+ssh://git@github.com/org/repo", "github.com:22"),
        ("postgresql://me:pw@db.example.com/app", "db.example.com:5432"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("straße.de", "xn--strae-oqa.de"),
        ("例え。テスト。", "xn--r8jz45g.xn--zckzah"),
        ("*.Example.com.", "*.example.com"),
        (".example.com:22", "*.example.com:22"),
        ("*", "*"),
        ("*:443", "*:443"),
        ("10.1.2.3/8:5432", "10.0.0.0/8:5432"),
        ("[2001:DB8:0::1]:443", "[2001:db8::1]:443"),
        ("[2001:db8::]/32:443", "[2001:db8::/32]:443"),
        ("[::ffff:10.0.0.5]:22", "10.0.0.5:22"),
        ("127.0.0.1:3000", "localhost:3000"),
        ("http://[::1]:3000/", "localhost:3000"),
        ("http://0.0.0.0:3000", "localhost:3000"),
        ("app.localhost:3000", "localhost:3000"),
    ],
)
def test_a_host_means_what_the_user_meant(typed, meant):
    assert parse(typed).text == meant


@pytest.mark.parametrize(
    "typed",
    [
        *("", ".", "a..b", "a b", "-x.com", "a.*.com", "*example.com", "x" * 64 + ".com", "a." * 9000),
        *(
            "a.com:0",
            "a.com:65536",
            "a.com:http",
            "a.com:",
            "a.com:٤٤٣",
            "gopher://a.com",
            "a\0.com",
            "\udcff.com",
        ),
        *("localhost", "10.0.0.5", "10.0.0.0/8", "2001:db8::1", "10.0.0.0/33:1", "29.254.0.7:443"),
        *("0x7f.1:80", "2130706433:80", "127.1:80", "010.0.0.1:80", "1.0x1:80"),
    ],
)
def test_what_is_not_a_host_is_refused_with_a_hint(typed):
    with pytest.raises(Error) as refusal:
        parse(typed)
    assert refusal.value.code == 2
    assert refusal.value.hint


@pytest.mark.parametrize(
    "url", ["https://me:hunter2@bad host/", "https://me:hunter2/x@a.com", "x://me:hunter2@a.com"]
)
def test_an_error_never_repeats_a_password(url):
    with pytest.raises(Error) as refusal:
        parse(url)
    assert "hunter2" not in refusal.value.message + refusal.value.hint


@given(st.text() | st.text("ab.:*/[]@-01x\\ü", max_size=20) | st.from_regex(r"(ssh://)?[a-c0-9.*]+:[0-9]+"))
def test_any_text_is_refused_or_has_a_canonical_form(text):
    try:
        rule = parse(text)
    except Error:
        return
    assert parse(rule.text) == rule
    assert rule.text.isascii()


@pytest.mark.parametrize(
    ("grant", "covered", "not_covered"),
    [
        ("a.com", "a.com:80 a.com:443", "a.com:22 x.a.com:443 aa.com:443"),
        ("a.com:22", "a.com:22", "a.com:443"),
        ("*.a.com", "x.a.com:443 x.y.a.com:80", "a.com:443 xa.com:443 x.a.com.evil.com:443"),
        ("10.0.0.0/24:22", "10.0.0.9:22", "10.0.1.9:22 10.0.0.9:80 a.com:22"),
        ("localhost:80", "localhost:80", "localhost:81 127.0.0.2:80"),
        ("*", "a.com:22 203.0.113.1:9", "localhost:80 127.0.0.2:80"),
        ("0.0.0.0/0:80", "203.0.113.1:80", "localhost:80 127.0.0.2:80 [2001:db8::1]:80"),
    ],
)
def test_a_grant_covers_what_it_names_and_no_more(grant, covered, not_covered):
    rule = parse(grant)
    assert all(rule.covers(*hosts.parse_target(target)) for target in covered.split())
    assert not any(rule.covers(*hosts.parse_target(target)) for target in not_covered.split())


def test_only_a_grant_that_says_so_reaches_the_local_network():
    for rule in (
        parse("a.com", local=True),
        parse("10.0.0.5:22"),
        parse("10.0.0.0/8:22"),
        parse("localhost:1"),
    ):
        assert rule.reaches("private")
        assert rule.reaches("on-link")
    for rule in map(parse, ("a.com", "*.a.com", "*", "0.0.0.0/0:80", "[::/0]:80")):
        assert rule.reaches("public")
        assert not any(map(rule.reaches, ("private", "link-local", "loopback", "on-link", "reserved")))
    with pytest.raises(Error, match="never opens"):
        parse("*", local=True)


def test_a_wider_grant_does_not_hide_a_local_one():
    local, exact = parse("*.a.com", local=True), parse("x.a.com")
    assert hosts.best([parse("*"), exact, local], "x.a.com", 443) == local
    assert hosts.best([parse("*"), exact], "x.a.com", 443) == exact
    assert hosts.best([exact], "y.a.com", 443) is None


def test_host_policy_forbids_every_way_of_writing_a_host():
    limits = HostLimits(["Evil.com.", "*.bad.com", "mail.com:25", "192.0.2.0/24", "localhost:5432"], True)
    forbidden = "evil.com evil.com:22 x.bad.com *.x.bad.com mail.com:25 192.0.2.7:1 [64:ff9b::192.0.2.7]:1"
    for text in [*forbidden.split(), "[::ffff:192.0.2.7]:1", "127.0.0.2:5432"]:
        with pytest.raises(Error, match="host policy forbids"):
            limits.check(parse(text))
    for text in ("x.evil.com", "bad.com", "mail.com", "*.com", "*", "localhost:80"):
        limits.check(parse(text))


def test_a_vast_block_counts_as_the_whole_internet():
    limits = HostLimits([], allow_any=False)
    for text in ("*", "*:443", "0.0.0.0/0:443", "128.0.0.0/1:443", "[2000::/3]:443"):
        with pytest.raises(Error, match="whole internet"):
            limits.check(parse(text))
    for text in ("10.0.0.0/8:443", "[fc00::/7]:443", "*.a.com"):
        limits.check(parse(text))


def test_a_mistake_in_host_policy_refuses_rather_than_forbids_nothing():
    with pytest.raises(Error, match="forbidden_hosts: 'a b' is not a host"):
        HostLimits(["a b"], True)
