"""The findings of `doctor`."""

from collections.abc import Callable, Mapping

from agentuser.errors import Error
from agentuser.protocol.wire import Message

OK, WARN, FAIL, SKIP = "ok", "warn", "fail", "skip"
SETUP = "sudo agentuser setup"

Check = Callable[[], str]  # says what it found, or raises Error with the fix as its hint


class Caution(Error):
    """Agents can run, but something is missing or left over."""


def finding(name: str, status: str, detail: str, fix: str = "") -> Message:
    return {"name": name, "status": status, "detail": detail, "fix": fix}


def run(checks: Mapping[str, Check]) -> list[Message]:
    found = []
    for name, check in checks.items():
        try:
            found.append(finding(name, OK, check()))
        except Error as error:
            found.append(
                finding(name, WARN if isinstance(error, Caution) else FAIL, error.message, error.hint)
            )
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            found.append(finding(name, FAIL, f"{where}{error.strerror}", "mend that, and run doctor again"))
    return found
