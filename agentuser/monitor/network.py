"""A session's network namespace: loopback only, with sockets in it that the gateway will serve."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import netlink, process, sockets
from agentuser.monitor import programs
from agentuser.monitor.call import require
from agentuser.monitor.pam_holder import no_namespaces

_LOCALHOST = 0x7F000001


class Namespace:
    """Until the first `redirect` it has no route, so a connection to anywhere else fails at once."""

    def __init__(self, gateway_uid: int, made: int | None = None) -> None:
        """`made` is a new namespace to use. `gateway_uid` is as the owner of that namespace sees it."""
        self._gateway_uid = gateway_uid
        self._ruleset = ""
        self._nft: tuple[int, int] | None = None  # its pid, and what it prints
        try:
            with _inside(made):
                self.fd = _current()
                netlink.raise_loopback(layout.OWN_ADDRESS)
                listeners = sockets.listen_on_loopback(layout.GATEWAY_PORT)
                resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
                resolver.bind((layout.RESOLVER.encode(), 53))
        except OSError as error:
            raise no_namespaces(error) from None
        self.sockets = [resolver, *listeners]
        self._families = [listener.family for listener in listeners]

    def redirect(self, loopback: list[tuple[int, int, int]], wait: bool) -> None:
        """The gateway alone decides what becomes of a connection."""
        if (ruleset := _ruleset(loopback, self._gateway_uid)) != self._ruleset:
            self._wait()
            if (program := programs.find("nft")) is None:
                raise Error("network grants need the program nft", "ask an admin to install nftables")
            script, output = os.memfd_create("ruleset"), os.memfd_create("nft")
            os.pwrite(script, ruleset.encode(), 0)
            actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((script, 0), (output, 1), (output, 2))]
            with _inside(self.fd):
                self._nft = os.posix_spawn(program, ["nft", "-f", "-"], {}, file_actions=actions), output
                for family in self._families if not self._ruleset else ():
                    netlink.route_all_to_loopback(family)
            os.close(script)
            self._ruleset = ruleset
        if wait:
            self._wait()

    def _wait(self) -> None:
        if self._nft is None:
            return
        (pid, output), self._nft = self._nft, None
        status = os.waitpid(pid, 0)[1]
        said = os.pread(output, 500, 0).decode(errors="replace").partition("\n")[0]
        os.close(output)
        if status:
            hint = "the kernel needs nftables with NAT (the modules nft_chain_nat and nft_redir)"
            raise Error(f"nft could not set up the session's network: {said or 'it was killed'}", hint)


@contextmanager
def _inside(namespace: int | None) -> Iterator[None]:
    """The sockets and children that are made meanwhile belong to that namespace, or to a new one."""
    with open(_current()) as host:
        if namespace is None:
            process.unshare(process.CLONE_NEWNET)
        else:
            process.setns(namespace, process.CLONE_NEWNET)
        try:
            yield
        finally:
            process.setns(host.fileno(), process.CLONE_NEWNET)


def _current() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _ruleset(loopback: list[tuple[int, int, int]], gateway_uid: int) -> str:
    """Replaces the table in one transaction. Loopback stays the agent's own, but for granted ports."""
    to_gateway, granted = f"redirect to :{layout.GATEWAY_PORT}", set()
    for address, prefix, port in loopback:
        is_loopback = address >> 24 == 127 and 8 <= prefix <= 32
        require(is_loopback and 0 < port < 65536, "a redirect outside loopback")
        granted.add(f"ip daddr {socket.inet_ntoa(address.to_bytes(4))}/{prefix} tcp dport {port}")
        if (address, prefix) == (_LOCALHOST, 32):
            granted.add(f"ip6 daddr ::1 tcp dport {port}")
    lines = [
        "table inet agentuser",
        "flush table inet agentuser",
        "table inet agentuser { chain output {",
        "type nat hook output priority -100",
        f"meta skuid {gateway_uid} return",  # on its way to a published port
        'oifname != "lo" return',  # to a container, since there is no other interface
        *(f"{match} {to_gateway}" for match in sorted(granted)),
        "ip daddr 127.0.0.0/8 return",
        f"ip daddr {layout.OWN_ADDRESS} return",
        "ip6 daddr ::1 return",
        f"meta l4proto tcp {to_gateway}",
        f"meta l4proto udp {to_gateway}",  # nothing listens there, so QUIC and the like give up at once
        "}\n}\n",
    ]
    return "\n".join(lines)
