"""What passes between a supervisor and the process that becomes its session's container engine."""

from agentuser.protocol.wire import Message


class StartEngine(Message, tag="StartEngine"):
    """With the listening socket. The answer is one byte, once the engine has its copy of the mounts."""

    script: str
    environment: dict[str, str]
    max_tasks: int
    cores: list[int]
