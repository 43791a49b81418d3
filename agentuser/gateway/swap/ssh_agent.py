"""An ssh-agent that lists the session's certificates and signs logins with them, and does nothing else."""

import io
import socket
import threading
import time
from base64 import b64decode
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from agentuser.protocol.gateway import SshKey

MAX_CLIENTS = 64
MAX_MESSAGE = 64 << 10

# From the SSH agent protocol, and RFC 4252.
_FAILURE, _LIST, _LISTED, _SIGN, _SIGNED = (bytes([number]) for number in (5, 11, 12, 13, 14))
_USERAUTH_REQUEST = bytes([50])


class _CertifiedKey(NamedTuple):
    private: Ed25519PrivateKey
    comment: bytes
    expires: float


class SshAgent:
    def __init__(self) -> None:
        self._keys: dict[bytes, _CertifiedKey] = {}  # by certificate
        self._room = threading.Semaphore(MAX_CLIENTS)

    def configure(self, keys: list[SshKey]) -> None:
        found = {}
        for key in keys:
            private, _, certificate = key.credential.split()
            signer = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(private))
            found[b64decode(certificate)] = _CertifiedKey(signer, key.name.encode(), key.expires)
        self._keys = found

    def start(self, listener: socket.socket) -> None:
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def answer(self, request: bytes) -> bytes:
        keys = {certificate: key for certificate, key in self._keys.items() if key.expires > time.time()}
        fields = io.BytesIO(request)
        kind = fields.read(1)
        if kind == _LIST:
            listed = b"".join(
                _string(certificate) + _string(key.comment) for certificate, key in keys.items()
            )
            return _LISTED + len(keys).to_bytes(4) + listed
        if kind == _SIGN and (key := keys.get(_take(fields))) and _is_login(data := _take(fields)):
            return _SIGNED + _string(_string(b"ssh-ed25519") + _string(key.private.sign(data)))
        return _FAILURE

    def _accept(self, listener: socket.socket) -> None:
        while self._room.acquire():
            try:
                threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads for now
                self._room.release()
                time.sleep(0.1)

    def _serve(self, client: socket.socket) -> None:
        try:
            with client, client.makefile("rb") as stream:
                while 0 < (size := int.from_bytes(stream.read(4))) <= MAX_MESSAGE:
                    client.sendall(_string(self.answer(stream.read(size))))
        except OSError:
            pass
        finally:
            self._room.release()


def _string(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def _take(fields: io.BytesIO) -> bytes:
    return fields.read(min(int.from_bytes(fields.read(4)), MAX_MESSAGE))


def _is_login(data: bytes) -> bool:
    """Whether the data to sign is an SSH login. A signature on a commit or file would outlast the token."""
    fields = io.BytesIO(data)
    _take(fields)  # the SSH session's id
    return fields.read(1) == _USERAUTH_REQUEST
