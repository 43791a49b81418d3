"""The system files that send a session's look-ups to its gateway."""

import os
import socket

from agentuser.layout import RESOLVER
from agentuser.model import hosts
from agentuser.running.files import SessionFiles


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
