"""Signing an agent's commits with the owner's key, which never enters the session."""

import os
import re
import tempfile

from agentuser import layout
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.linux import programs
from agentuser.model import names
from agentuser.model.records import Agent, SessionRecord
from agentuser.model.rights import W
from agentuser.protocol.requests import Signing
from agentuser.store import grants

# A tag starts with `object`, a push certificate with `certificate`, and an SSH login with a length.
_ID, _PERSON = rb"(?:[0-9a-f]{40}|[0-9a-f]{64})", rb"[^\0\n<>]*<[^\0\n<>]*> \d+ [+-]\d{4}"
_COMMIT = re.compile(
    rb"tree (%b)\n(?:parent %b\n)*author %b\ncommitter %b\n" % (_ID, _ID, _PERSON, _PERSON)
    + rb"(?:(?!gpgsig)[^\0\n]+\n)*\n([^\0\n]*)[^\0]*"
)
_MAX_SIGNATURES, _MAX_SIGNATURE = 10_000, 1 << 16  # more would push other records out of the log
_PATIENCE = 120  # the key may want a touch or a passphrase


class Signer:
    def __init__(self, ctx: Context, agent: Agent, session: SessionRecord, signing: Signing | None) -> None:
        self._ctx, self._agent, self._session, self._signing = ctx, agent, session, signing
        self._left = _MAX_SIGNATURES

    def sign(self, commit: bytes) -> str:
        """Sign a commit. The signature is returned only once the audit log has a record of it."""
        ctx, signing = self._ctx, self._signing
        if signing is None:
            raise Error("this session cannot sign; your owner can start it with --sign")
        if not (found := _COMMIT.fullmatch(commit)):
            raise Error("only a commit is signed")
        if not self._left:
            raise Error(f"a session gets at most {_MAX_SIGNATURES:,} signatures")
        self._left -= 1
        try:
            check(ctx, signing)
            signature = _signature(signing, commit)
        except Error as error:
            ctx.notice(error.message, error.hint)
            raise Error("your owner's key did not sign") from None
        detail = {
            "session": self._session.id,
            "tree": found[1].decode(),
            "subject": os.fsdecode(found[2][:200]),
        }
        ctx.record(self._agent.name, "sign", detail)
        return os.fsdecode(signature)


def check(ctx: Context, signing: Signing) -> None:
    """An agent that could replace the program would run as the owner, and one that could replace the key
    would choose among the owner's."""
    writable = [layout.AGENTS_DIR, *(grant.path for grant in grants.every(ctx.store) if grant.rights & W)]
    for path in filter(os.path.isabs, (signing.program, signing.key)):
        forms = {os.path.normpath(path), os.path.realpath(path)}
        if any(names.inside(form, top) for form in forms for top in writable):
            raise Error(f"cannot sign with {path}: an agent can change it", "move it out of the grant")


def _signature(signing: Signing, commit: bytes) -> bytes:
    environment = {**signing.environment, "PATH": layout.SYSTEM_PATH}
    with tempfile.NamedTemporaryFile("w", prefix="agentuser-key-") as public:
        if signing.format != "ssh":
            argv = [signing.program, "-bsau", signing.key]
        else:  # a key that is not a path is the public half of one in the owner's ssh-agent
            print(signing.key, file=public, flush=True)
            key = signing.key if os.path.isabs(signing.key) else public.name
            argv = [signing.program, "-Y", "sign", "-n", "git", "-f", key]
        signature = programs.output(argv, environment, commit, _PATIENCE, _MAX_SIGNATURE)
    if not signature:
        raise Error(
            f"{signing.program} did not sign the agent's commit",
            "see that `git commit -S` works for you without a prompt in the terminal",
        )
    return signature
