"""A session's network namespace: loopback only, with sockets in it that the gateway will serve."""

import os
import socket
from collections.abc import Iterable

from agentuser.errors import Error
from agentuser.linux import netlink, process, sockets
from agentuser.model import addresses, hosts
from agentuser.model.hosts import Rule
from agentuser.monitor.pam_holder import no_namespaces
from agentuser.session.files import SessionFiles

# With nothing but 127.0.0.1, glibc answers no look-up for IPv4 that has AI_ADDRCONFIG.
OWN_ADDRESS = "198.18.0.1"
RESOLVER = "127.0.0.53"
# Below 1024, so that it is never a port that the agent wants for itself.
GATEWAY_PORT = 954

_NFT = ("/usr/sbin/nft", "/sbin/nft", "/usr/bin/nft", "/usr/local/sbin/nft")


class Inside:
    """Within `with Inside(fd):` the sockets and children that this thread makes belong to that namespace."""

    def __init__(self, namespace: int | None) -> None:
        self._namespace = namespace  # None makes a new one

    def __enter__(self) -> None:
        self._host = _current()
        try:
            if self._namespace is None:
                process.unshare(process.NEW_NET)
            else:
                process.setns(self._namespace, process.NEW_NET)
        except OSError:
            os.close(self._host)
            raise

    def __exit__(self, *_: object) -> None:
        process.setns(self._host, process.NEW_NET)
        os.close(self._host)


class Namespace:
    """Until the first `redirect` it has no route, so a connection to anywhere else fails at once."""

    def __init__(self, gateway_uid: int) -> None:
        self._gateway_uid = gateway_uid
        self._ruleset = ""
        self._nft: tuple[int, int] | None = None  # its pid, and what it prints
        try:
            with Inside(None):
                self.fd = _current()
                netlink.raise_loopback(OWN_ADDRESS)
                self.listeners = sockets.listen_on_loopback(GATEWAY_PORT)
                self.resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
                self.resolver.bind((RESOLVER.encode(), 53))
        except OSError as error:
            raise no_namespaces(error) from None
        self._families = [listener.family for listener in self.listeners]

    def redirect(self, rules: list[Rule]) -> None:
        """Start sending the agent's connections to the gateway, which alone decides. See `wait`."""
        ruleset = _ruleset(rules, self._gateway_uid)
        if ruleset == self._ruleset or not (rules or self._ruleset):
            return
        self.wait()
        program = next(filter(os.path.exists, _NFT), None)
        if program is None:
            raise Error("network grants need the program nft", "ask an admin to install nftables")
        script, output = os.memfd_create("ruleset"), os.memfd_create("nft")
        os.pwrite(script, ruleset.encode(), 0)
        actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((script, 0), (output, 1), (output, 2))]
        with Inside(self.fd):
            self._nft = os.posix_spawn(program, ["nft", "-f", "-"], {}, file_actions=actions), output
            for family in self._families if not self._ruleset else ():
                netlink.route_all_to_loopback(family)
        os.close(script)
        self._ruleset = ruleset

    def wait(self) -> None:
        """Return when the last `redirect` is in force."""
        if self._nft is None:
            return
        (pid, output), self._nft = self._nft, None
        status = os.waitpid(pid, 0)[1]
        said = os.pread(output, 500, 0).decode(errors="replace").partition("\n")[0]
        os.close(output)
        if status:
            raise Error(
                f"nft could not set up the session's network: {said or 'it was killed'}",
                "the kernel needs nftables with NAT (the modules nft_chain_nat and nft_redir)",
            )


def overlay_resolver(files: SessionFiles) -> None:
    """Send look-ups to the gateway. The host's settings may name sockets that the session lacks."""
    try:
        with open("/etc/nsswitch.conf", "rb") as lines:
            others = b"".join(line for line in lines if not line.lstrip().lower().startswith(b"hosts"))
    except FileNotFoundError:
        others = b""
    own = socket.gethostname()
    names = "".join(f"127.0.0.1 {name}\n::1 {name}\n" for name in (hosts.LOCALHOST, own))
    # Without a search list, glibc would try each refused name again under the host's own domain.
    search = "search .\n" if "." in own else ""
    files.overlay("/etc/nsswitch.conf", "nsswitch.conf", b"hosts: files dns\n" + others)
    files.overlay("/etc/hosts", "hosts", os.fsencode(names))
    files.overlay("/etc/resolv.conf", "resolv.conf", f"nameserver {RESOLVER}\n{search}".encode())


def _current() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _ruleset(rules: Iterable[Rule], gateway_uid: int) -> str:
    """Replaces the table in one transaction. Loopback stays the agent's own, but for granted ports."""
    to_gateway = f"redirect to :{GATEWAY_PORT}"
    loopback = set()
    for rule in rules:
        if rule.host == hosts.LOCALHOST:
            loopback |= {f"{to} tcp dport {rule.port}" for to in ("ip daddr 127.0.0.1", "ip6 daddr ::1")}
        elif (block := rule.block) and addresses.is_loopback(block):
            loopback.add(f"ip daddr {block.text} tcp dport {rule.port}")
    lines = [
        "table inet agentuser",
        "flush table inet agentuser",
        "table inet agentuser { chain output {",
        "type nat hook output priority -100",
        f"meta skuid {gateway_uid} return",  # on its way to a published port
        *(f"{match} {to_gateway}" for match in sorted(loopback)),
        "ip daddr 127.0.0.0/8 return",
        f"ip daddr {OWN_ADDRESS} return",
        "ip6 daddr ::1 return",
        f"meta l4proto tcp {to_gateway}",
        f"meta l4proto udp {to_gateway}",  # nothing listens there, so QUIC and the like give up at once
        "}\n}\n",
    ]
    return "\n".join(lines)
