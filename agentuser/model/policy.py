"""Host policy: what /etc/agentuser/config.toml can set."""

from typing import Any, NamedTuple

from agentuser import layout
from agentuser.errors import Error
from agentuser.model import tomlfile, units
from agentuser.model.owner import Owner

# NVIDIA's, AMD's and Intel's compute nodes. /dev/dri/card* is left out, since it shows the screen.
GPU_NODES = (
    "/dev/nvidia[0-9]*",
    "/dev/nvidiactl",
    "/dev/nvidia-uvm",
    "/dev/nvidia-uvm-tools",
    "/dev/kfd",
    "/dev/dri/renderD*",
)


class Policy(NamedTuple):
    """The settings of host policy. Durations are seconds and sizes bytes; 0 means no limit."""

    uid_range: tuple[int, ...] = ()  # first and last; empty picks a range that the host maps
    system_paths: tuple[str, ...] = ("/usr", "/etc", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
    max_agents: int = 256
    max_agent_ttl: int = 0
    max_grant_ttl: int = 0
    max_net_ttl: int = 0
    max_token_ttl: int = 12 * 3600
    forbidden_paths: tuple[str, ...] = ()
    socket_paths: tuple[str, ...] = ()  # those of root's sockets that may be granted
    device_paths: tuple[str, ...] = (*GPU_NODES, "/dev/kvm")  # the devices that may be granted
    forbidden_hosts: tuple[str, ...] = ()
    allow_bare: bool = True
    allow_nested: bool = True
    allow_containers: bool = True
    allow_any_host: bool = True
    proxy: str = ""
    no_proxy: tuple[str, ...] = ()
    timeout: int = 0
    memory: int = 0  # 0 is three quarters of the host's
    max_procs: int = 2048
    cpus: float = 0
    tmp_size: int = 4 << 30
    checkpoint_files: int = 250_000
    checkpoint_size: int = 2 << 30
    checkpoint_file_size: int = 1 << 60  # so that only the budget limits a checkpoint
    checkpoint_store_size: int = 10 << 30
    checkpoint_ttl: int = 14 * 86400

    def check_session(self, bare: bool, nested: bool, read_all: bool, owner: int) -> None:
        """Refuse a kind of session that host policy does not allow.

        The service calls this early, for a clean refusal, and the monitor calls it again.
        """
        for flag, refused in (("--bare", bare > self.allow_bare), ("--nested", nested > self.allow_nested)):
            if refused:
                hint = f"leave it out, or ask an admin ({layout.CONFIG})"
                raise Error(f"host policy does not allow {flag}", hint)
        if read_all and owner != 0:
            raise Error("only root's own agents can read the whole filesystem", "use sudo, without --owner")

    def check_containers(self, bare: bool, read_all: bool) -> None:
        """Refuse containers unless --nested is allowed too: they reach as much of the kernel."""
        if not (self.allow_containers and self.allow_nested):
            hint = f"leave it out, or ask an admin ({layout.CONFIG})"
            raise Error("host policy does not allow --containers", hint)
        if self.uid_range and self.uid_range[1] >= layout.CONTAINER_IDS.start:
            hint = f"have an admin end it below {layout.CONTAINER_IDS.start} in {layout.CONFIG}"
            raise Error("the host's uid_range holds the ids of containers", hint)
        if bare or read_all:
            raise Error("a session that is bare or reads everything has no containers", "leave one out")

    def too_many_agents(self, owner: str) -> Error:
        message = f"host policy allows {owner} at most {self.max_agents} agents"
        return Error(message, "see `agentuser list`, and destroy one")


class CallerInfo(NamedTuple):
    """What a monitor knows before it forks its service. None of it comes from a member."""

    owner: Owner
    by_root: bool  # the caller is root, acting for itself or for the owner
    policy: Policy
    host_lists: bytes | None  # the host's paths.toml, which may be readable by root alone


def parse(raw: bytes, source: str) -> Policy:
    table = tomlfile.parse(raw, source)
    tomlfile.check_keys(table, Policy._fields, source)
    return Policy(**{key: _value(table, key, source) for key in table})


def _value(table: dict[str, Any], key: str, source: str) -> Any:
    default = Policy._field_defaults[key]
    if key == "uid_range":
        return _uid_range(table[key], source)
    if key == "cpus" and type(table[key]) is float and 0.01 <= table[key] < 1 << 31:
        return table[key]
    if key.endswith("_paths"):
        return tuple(_path(path, key, source) for path in tomlfile.strings(table, key, source))
    if isinstance(default, tuple):
        return tuple(tomlfile.strings(table, key, source))
    if key.endswith(("_ttl", "_size", "timeout", "memory")):
        text = tomlfile.get(table, key, "", source)
        try:
            if key in ("memory", "tmp_size"):
                return units.parse_memory(text)
            return units.parse_size(text) if key.endswith("_size") else units.parse_duration(text)
        except Error as error:
            raise Error(f"{source}: {key}: {error.message}", error.hint) from None
    value = tomlfile.get(table, key, default, source)
    if type(value) is int and not 0 < value < 1 << 31:
        raise Error(f"{source}: '{key}' must be a positive number", "correct its value")
    return value


def _uid_range(value: Any, source: str) -> tuple[int, ...]:
    pair = isinstance(value, list) and len(value) == 2 and all(type(uid) is int for uid in value)
    if not (pair and 1000 <= value[0] < value[1] < 1 << 31):
        hint = "like uid_range = [70000, 99999]"
        raise Error(f"{source}: 'uid_range' must be a first and a last uid", hint)
    return tuple(value)


def _path(path: str, key: str, source: str) -> str:
    """Check one of host policy's paths, which must be absolute.

    A forbidden one may be a glob, with `~` for each owner's home and $USER for its name.
    """
    text = path.strip()
    if key == "forbidden_paths":
        text = text.replace("${USER}", "$USER").replace("${HOME}", "~").replace("$HOME", "~")
    parts = [part for part in text.split("/") if part not in ("", ".")]
    in_home = key == "forbidden_paths" and parts[:1] == ["~"]
    if not (in_home or text.startswith("/")) or ".." in parts or not parts:
        raise Error(f"{source}: {key}: '{path}' is not an absolute path below /", "write it like /srv/data")
    if key == "forbidden_paths" and parts[-1] == "**":
        parts[-1] = "*"
    if key == "device_paths" and (parts[0] != "dev" or len(parts) < 2):
        raise Error(f"{source}: {key}: '{path}' is not a device in /dev", "write it like /dev/ttyUSB*")
    unknown = ("**", "{", "$", "\\") if key in ("forbidden_paths", "device_paths") else ("*", "?", "{", "$")
    if any(
        sign in "/".join(parts).replace("$USER", "" if key == "forbidden_paths" else "$") for sign in unknown
    ):
        hint = "list each path. forbidden_paths and device_paths may have *, ? and [a-z], and the first $USER"
        raise Error(f"{source}: {key}: '{path}' has a pattern or a variable that is not supported", hint)
    return ("" if in_home else "/") + "/".join(parts)
