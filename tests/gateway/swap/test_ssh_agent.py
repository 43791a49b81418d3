import base64
import time

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from agentuser.gateway.swap.ssh_agent import SshAgent
from agentuser.protocol.gateway import SshKey

KEY = Ed25519PrivateKey.generate()
FAILURE = b"\x05"


def string(data):
    return len(data).to_bytes(4) + data


def agent(seconds=600):
    credential = f"{KEY.private_bytes_raw().hex()} kind {base64.b64encode(b'certificate').decode()}"
    made = SshAgent()
    made.configure([SshKey("deploy", credential, time.time() + seconds)])
    return made


def sign(data):
    return b"\x0d" + string(b"certificate") + string(data) + bytes(4)


def test_it_signs_logins_while_the_token_lasts_and_nothing_else():
    login = string(bytes(32)) + bytes([50]) + string(b"deploy")
    KEY.public_key().verify(agent().answer(sign(login))[-64:], login)
    assert agent().answer(sign(b"SSHSIG" + string(b"git") + bytes([50]))) == FAILURE
    assert agent(-1).answer(sign(login)) == FAILURE
    assert agent(-1).answer(b"\x0b") == b"\x0c" + bytes(4)


@given(st.integers(0, 255).filter(lambda kind: kind != 11), st.binary(max_size=40))
def test_any_other_message_fails_plainly(kind, rest):
    assert agent().answer(bytes([kind]) + rest) == FAILURE
