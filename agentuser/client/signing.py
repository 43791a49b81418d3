"""Finding out how the owner's git signs."""

import os
import shlex
import shutil
import subprocess

from agentuser import layout
from agentuser.client.caller import FrontEndUser
from agentuser.errors import Error
from agentuser.git.config_format import Settings
from agentuser.protocol.requests import Signing

_PROGRAMS = {"openpgp": "gpg", "x509": "gpgsm", "ssh": "ssh-keygen"}
# What leads to the owner's ssh-agent, gpg-agent and their dialogs. No terminal is among them.
_KEPT = (
    *("SSH_AUTH_SOCK", "SSH_ASKPASS", "GNUPGHOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"),
    *("DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "LANG"),
)


def find(settings: Settings, caller: FrontEndUser) -> Signing:
    def setting(name: str) -> str:
        return settings.get(name, [""])[-1] or ""

    def whole(path: str) -> str:
        return caller.home + path[1:] if path.startswith("~/") else path

    kind = setting("gpg.format") or "openpgp"
    if kind not in _PROGRAMS:
        raise Error(f"git's gpg.format '{kind}' is not known", "set it to ssh, openpgp or x509")
    name = setting(f"gpg.{kind}.program") or setting("gpg.program") * (kind == "openpgp") or _PROGRAMS[kind]
    program = shutil.which(whole(name), path=layout.SYSTEM_PATH)
    if not (program and os.path.isabs(program)):
        raise Error(
            f"cannot sign: {name} is not installed", f"install it, or set gpg.{kind}.program to a full path"
        )
    key = setting("user.signingkey")
    if kind != "ssh":
        key = key or (setting("user.email") and f"{setting('user.name')} <{setting('user.email')}>".strip())
    elif not key and (command := setting("gpg.ssh.defaultkeycommand")) and not caller.is_switched:
        key = _first_line(command)
    if not key:
        raise Error(
            "cannot sign: your git has no signing key", "set one: git config --global user.signingkey KEY"
        )
    if kind == "ssh":
        is_literal = key.startswith(("key::", "ssh-", "ecdsa-", "sk-")) and " " in key
        key = key.removeprefix("key::") if is_literal else os.path.abspath(whole(key))
    environment = {name: os.environ[name] for name in _KEPT if name in os.environ}
    return Signing(kind, program, key, environment | {"HOME": caller.home})


def _first_line(command: str) -> str:
    environment = dict(os.environ, PATH=layout.SYSTEM_PATH)
    try:
        done = subprocess.run(shlex.split(command), env=environment, cwd="/", capture_output=True, text=True)
    except (OSError, ValueError):
        return ""
    return done.stdout.partition("\n")[0] if done.returncode == 0 else ""
