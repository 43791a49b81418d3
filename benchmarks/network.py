"""Rows about the gateway. The client is curl, and the server nginx in a network namespace of its own."""

import functools
import statistics
import subprocess

from benchmarks.measure import OURS, Failed, Line, expect, in_turns, part, timed
from benchmarks.stage import DOWNLOAD, HOST, MITMDUMP, SECRET
from support import internet, wait_for

CURL = 'curl -sS --http1.1 -H "Authorization: Bearer $KEY"'

_REQUESTS, _CONNECTIONS, _IN_A_ROW = 2000, 8, 500
_MITM_PORT = 8081
_ADDON = f"""
def request(flow):
    if flow.request.headers.get("authorization") == "Bearer stand-in":
        flow.request.headers["authorization"] = "Bearer {SECRET}"
"""


def tunnel(stage, rounds):
    """One download of 1 GiB, as curl times it. It is not encrypted, so the relay is the bottleneck.

    Under srt, curl asks for a CONNECT tunnel, as it does for HTTPS.
    """
    project, _ = stage.user.home / "proj", stage.web
    curl = "curl", "-sSfpo", "/dev/null", "-w", "%{size_download} %{time_total}", f"http://{HOST}:8080/large"

    def sample(*wrapper):
        size, seconds = timed(stage.user, *wrapper, *curl, cwd=project).output.split()
        expect(int(size) == DOWNLOAD, "the download was cut short")
        return DOWNLOAD / (1 << 20) / float(seconds)

    with stage.agent("tunnel", project, f"{HOST}:8080") as ours:
        wrappers = {OURS: ours, "srt": stage.srt(project, HOST), "direct": ()}
        found = in_turns(rounds or 7, {name: functools.partial(sample, *w) for name, w in wrappers.items()})
    yield Line("Tunnel throughput", "MiB/s", found[OURS], "srt", found["srt"], at_least=3)
    yield Line("Tunnel throughput", "MiB/s", found[OURS], "no sandbox", found["direct"])


def swap(stage, rounds):
    """HTTPS requests to an API that answers 200 only to the real secret; the client has a stand-in.

    The rate is for 2,000 requests over 8 kept-alive connections, after one request to warm up. The delay
    is the median of 500 requests in a row on one connection, less that of a client that has the secret
    and no proxy. mitmdump runs quietly, with an addon of three lines.
    """
    user, project, _ = stage.user, stage.user.home / "proj", stage.web
    user.au("secret", "add", "api", "--host", HOST, "--env", "KEY", input=SECRET)
    curl = f"{CURL} --no-progress-meter -w '=%{{http_code}} %{{time_total}}\\n'"
    script = f"""{CURL} -o /dev/null https://{HOST}/; {curl} 'https://{HOST}/[1-{_IN_A_ROW}]' >"$1"
        date +@%s.%N; {curl} -Z --parallel-max {_CONNECTIONS} 'https://{HOST}/[1-{_REQUESTS}]' >>"$1"
        date +@%s.%N; cat "$1" """

    def sample(wrapper=(), **env):
        run = timed(user, *wrapper, "sh", "-ec", script, "sh", "/dev/shm/replies", cwd=project, env=env)
        began, ended = (float(line[1:]) for line in run.output.split() if line.startswith("@"))
        replies = [line.split() for line in run.output.splitlines() if line.startswith("=")]
        expect([code for code, _ in replies] == ["=200"] * (_IN_A_ROW + _REQUESTS), "requests were refused")
        return _REQUESTS / (ended - began), statistics.median(float(t) for _, t in replies[:_IN_A_ROW]) * 1000

    def mitmproxy():
        expect(proxy.poll() is None, f"mitmdump ended with code {proxy.poll()}")
        authority = f"{user.home}/.mitmproxy/mitmproxy-ca-cert.pem"
        return sample(KEY="stand-in", https_proxy=f"http://127.0.0.1:{_MITM_PORT}", CURL_CA_BUNDLE=authority)

    options = "-q", "--listen-host", "127.0.0.1", "-p", _MITM_PORT, "-s", user.write("addon.py", _ADDON)
    trust = "--set", f"ssl_verify_upstream_trusted_ca={internet.CA}"
    proxy = user.spawn(MITMDUMP, *options, *trust, stdout=subprocess.DEVNULL, stderr=None)
    wait_for(lambda: proxy.poll() is not None or internet.listens("127.0.0.1", _MITM_PORT))
    with stage.agent("swap", project) as ours:
        stage.au("token", "issue", "-a", "swap", "api", "--ttl", "1h")
        contenders = {
            OURS: lambda: sample(ours),
            "mitmproxy": mitmproxy,
            "direct": lambda: sample(KEY=SECRET),
        }
        found = in_turns(rounds or 5, contenders)
    user.end_processes()

    def added(name):
        failure = next((found[one] for one in (name, "direct") if isinstance(found[one], Failed)), None)
        return failure or found[name][1] - found["direct"][1]

    rates = {name: part(result, 0) for name, result in found.items()}
    yield Line("Credential swap", "requests/s", rates[OURS], "mitmproxy", rates["mitmproxy"], at_least=4.5)
    yield Line("Credential swap: delay added", "ms", added(OURS), at_most=1)
    yield Line("Credential swap: delay added", "ms", added(OURS), "mitmproxy", added("mitmproxy"))
