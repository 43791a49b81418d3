"""The checks of host policy that root need not make. Until they pass, access can only be taken away."""

from agentuser import layout
from agentuser.errors import Error
from agentuser.model import names
from agentuser.model.policy import Policy

_CHECKPOINT_SIZES = ("checkpoint_size", "checkpoint_file_size", "checkpoint_store_size")
_SMALLEST_CHECKPOINT = 1 << 20


def check(policy: Policy) -> None:
    """Refuse what would otherwise fail only once a session needs it, or be ignored."""
    if not any(names.inside("/usr/bin", path) for path in policy.system_paths):
        hint = "it replaces the default list, so name /usr, /etc, /bin and /lib too"
        raise _fault("system_paths", "without /usr, a session can run no program", hint)
    for key in _CHECKPOINT_SIZES:
        if (size := getattr(policy, key)) < _SMALLEST_CHECKPOINT:
            raise _fault(
                key, f"{size:,} bytes leave almost nothing to undo", "write at least 1M, with a unit"
            )
    if policy.forbidden_hosts or policy.no_proxy or policy.proxy:
        _check_network(policy)


def _check_network(policy: Policy) -> None:
    from agentuser.gateway import proxy  # most hosts set none of these keys
    from agentuser.model import hosts

    exceptions = " ".join(policy.no_proxy).replace(",", " ").split()
    for key, texts in (("forbidden_hosts", policy.forbidden_hosts), ("no_proxy", exceptions)):
        for text in texts:
            try:
                hosts.parse_pattern(text)
            except Error as error:
                raise _fault(key, error.message, f"{error.hint}; a block is like 10.0.0.0/8") from None
    if policy.no_proxy and not policy.proxy:
        raise _fault("no_proxy", "it names exceptions to `proxy`, which is not set", "set both, or neither")
    try:
        proxy.Settings({"https_proxy": policy.proxy}).choose("example.com", 443)
    except ValueError as error:
        raise _fault("proxy", str(error), 'write it like "http://proxy.example.com:3128"') from None


def _fault(key: str, why: str, hint: str) -> Error:
    return Error(f"host policy: {key}: {why}", f"have an admin correct {layout.CONFIG}: {hint}")
