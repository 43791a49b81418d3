"""The findings of `doctor`."""

from collections.abc import Callable, Mapping
from typing import TypedDict

from agentuser.errors import Error

OK, WARN, FAIL, SKIP = "ok", "warn", "fail", "skip"
SETUP = "sudo agentuser setup"

Check = Callable[[], str]  # says what it found, or raises Error with the fix as its hint


class Finding(TypedDict):
    name: str
    status: str
    detail: str
    fix: str


class Caution(Error):
    """A finding with which agents can still run, though something is missing or left over."""


def finding(name: str, status: str, detail: str, fix: str = "") -> Finding:
    return {"name": name, "status": status, "detail": detail, "fix": fix}


def run(checks: Mapping[str, Check]) -> list[Finding]:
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
