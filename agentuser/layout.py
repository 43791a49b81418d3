"""Where agentuser keeps its files on a host."""

import os
import sys

GROUP = "agentuser"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/sbin:/usr/local/bin"

INSTALL = "/opt/agentuser"
MONITOR = INSTALL + "/bin/agentuser-helper"  # sudo rules that admins keep elsewhere name this path
LAUNCHER = "/usr/local/bin/agentuser"
SUDOERS = "/etc/sudoers.d/agentuser"
GITCONFIG = "/etc/gitconfig"
PAM_FILE = "/etc/pam.d/agentuser"

CONFIG_DIR = "/etc/agentuser"
CONFIG = CONFIG_DIR + "/config.toml"
OWNER_CONFIG_DIR = ".config/agentuser"  # relative to the owner's home

STATE_DIR = "/var/lib/agentuser"
LEDGER = STATE_DIR + "/ledger.json"
AUDIT_DIR = STATE_DIR + "/audit"
OWNERS_DIR = STATE_DIR + "/owners"
FORMAT_1_STATE = STATE_DIR + "/state.db"
AGENTS_DIR = STATE_DIR + "/agents"

RUN_DIR = "/run/agentuser"
OWNERS_RUN_DIR = RUN_DIR + "/owners"

# Addresses in a session's network. With nothing but 127.0.0.1, glibc answers no look-up for IPv4
# that has AI_ADDRCONFIG.
OWN_ADDRESS = "198.18.0.1"
RESOLVER = "127.0.0.53"
GATEWAY_PORT = 954  # below 1024, so that it is never a port that the agent wants for itself
# The users and groups of containers, on the host. systemd, sssd and subordinate ids leave these alone.
CONTAINER_IDS = range(2147418112, 1 << 31)

DATA_DIR = __file__.rpartition("/")[0] + "/data"


def home_of(user: str) -> str:
    """Inside a folder of root's, so that no chmod by the agent opens its home to anyone else."""
    return f"{AGENTS_DIR}/{user}/home"


def shell() -> str:
    return "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


def python_command(module: str) -> list[str]:
    """Runs `main` of one of our modules in a fresh interpreter, on the very code that we run."""
    search = [DATA_DIR.rsplit("/", 2)[0], *(path for path in sys.path[1:] if path.startswith("/"))]
    boot = f"import sys; sys.path[:] = sys.argv[1:]; from agentuser.{module} import main; main()"
    return [sys.executable, "-I", "-S", *["-B"] * sys.dont_write_bytecode, "-c", boot, *search]
