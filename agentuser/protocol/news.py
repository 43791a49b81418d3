"""What a service sends its caller. A `Result` or a `Failure` comes last."""

from agentuser.protocol.wire import AnyText, Message


class News(Message):
    pass


class Notice(News, tag="Notice"):
    """For the caller's stderr."""

    text: AnyText
    hint: AnyText


class Progress(News, tag="Progress"):
    done: int


class CutMade(News, tag="CutMade"):
    """Running sessions have lost what the request takes from them. The rest of its work follows."""


class Streams(News, tag="Streams"):
    """The session is ready, and these are the descriptors that come along. See `session/supervisor.py`."""

    names: list[str]


class Up(News, tag="Up"):
    """The command is running, and others can join it."""

    owner: int
    agent: str
    session: int
    output: str  # of a detached session, which has no more to say


class Stopped(News, tag="Stopped"):
    """The command was suspended."""


class Asked(News, tag="Asked"):
    """A request waits for the owner."""

    text: AnyText


class Over(News, tag="Over"):
    """The session has no process left, so its last output can be passed on."""

    code: int


class Partial(News, tag="Partial"):
    """One of many results, for a request that goes on until the caller hangs up."""

    value: object


class Result(News, tag="Result"):
    value: object  # of the type that the request declares
    takes_more: bool = False  # the service waits for another request
