"""SSH user certificates, signed with the owner's CA key for a key that is made for the purpose."""

import math
import os
import time

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from agentuser.errors import usage
from agentuser.tokens.order import Minted, MintOrder

_CLOCK_DRIFT = 60


def check(order: MintOrder) -> serialization.SSHCertPrivateKeyTypes:
    openssh = "BEGIN OPENSSH" in order.value
    load = serialization.load_ssh_private_key if openssh else serialization.load_pem_private_key
    try:
        key = load(order.value.encode() + b"\n", None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ed25519.Ed25519PrivateKey | ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
        raise usage(
            "the value is not an Ed25519, ECDSA or RSA private key without a passphrase",
            "make one with: ssh-keygen -t ed25519 -N '' -f agent-ca",
        )
    return key


def mint(order: MintOrder) -> Minted:
    """The credential is the private key in hex, a space, and the certificate as OpenSSH writes it."""
    key, expires = ed25519.Ed25519PrivateKey.generate(), math.ceil(order.until)
    certificate = (
        serialization.SSHCertificateBuilder()
        .public_key(key.public_key())
        .type(serialization.SSHCertificateType.USER)
        .serial(int.from_bytes(os.urandom(7)))
        .key_id(f"agentuser:{order.owner.name}:{order.label}".encode())
        .valid_principals([name.encode() for name in order.settings["principals"].split()])
        .valid_after(int(time.time()) - _CLOCK_DRIFT)
        .valid_before(expires)
        .add_extension(b"permit-pty", b"")  # and no forwarding, which would lead past the host grants
        .sign(check(order))
    )
    return Minted(f"{key.private_bytes_raw().hex()} {certificate.public_bytes().decode()}", expires)
