"""Between a session's service and its gateway. The gateway handles an agent's bytes, so it is not trusted."""

from collections.abc import Mapping, Sequence

from agentuser.model.hosts import Rule
from agentuser.protocol.wire import AnyText, Message

Outlets = list[tuple[Rule, str]]  # each rule, with the label under which its bytes are counted
OpenHosts = list[tuple[Rule, str, float | None]]  # the same, and when each expires


class SwappedToken(Message, tag="SwappedToken"):
    name: str  # its secret's
    token: str
    hosts: list[Rule]
    allow: list[str]
    header: str
    username: str
    expires: float | None
    revoked: bool
    credential: AnyText
    good_until: float
    patience: int  # how long a new credential may still take; 0 after a failure


class SshKey(Message, tag="SshKey"):
    name: str
    credential: str  # as `tokens/ssh.py` mints it
    expires: float


class SwapSettings(Message, tag="SwapSettings"):
    tokens: list[SwappedToken]
    keys: list[SshKey]
    open: OpenHosts  # where the agent may send anything, without a token


class GatewayStart(Message, tag="Start"):
    """Comes first, and is answered too. Brings the resolver's socket, and then the listeners."""

    forbidden: Sequence[AnyText]
    proxy: Mapping[str, AnyText]
    authorities: str = ""  # what the owner trusts beside the host's roots, as PEM
    plain_http: Sequence[tuple[str, int]] = ()  # the owner's own settings send a key to these without TLS
    sites: Sequence[tuple[str, int]] = ()  # the owner's endpoints at NAME.localhost, each with its port


class ToGateway(Message):
    """The gateway sends one `GatewayAnswer` to each, in order."""


class Configure(ToGateway, tag="Configure"):
    """Replaces the rules. Once in a session, it brings the listener for the ssh-agent."""

    granted: Outlets
    tokens: Outlets
    ports: list[int]  # those that stay published
    swap: SwapSettings | None  # None leaves the swap as it is


class PublishPort(ToGateway, tag="PublishPort"):
    """Brings the listeners on the host's loopback, unless it only changes `inside`."""

    port: int
    inside: int
    outlet: str


class Finish(ToGateway, tag="Finish"):
    """The agent is gone: pass on its last bytes, and report the rest."""


class FromGateway(Message):
    """A `Failure` in place of one is the gateway's last word."""


class GatewayAnswer(FromGateway, tag="Answer"):
    certificates: str = ""  # of the swap's authorities, as PEM


class TrafficReport(FromGateway, tag="Report"):
    # The fields of `model.traffic.Event`. An agent chooses the text, and must not get a report refused by it.
    events: Sequence[tuple[AnyText, AnyText, int, AnyText, AnyText, bool, int, int, int]]
    sent: dict[str, int]  # bytes for each outlet, since the last report
