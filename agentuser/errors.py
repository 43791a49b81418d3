"""The one error type, and the way untrusted text is made safe to print."""


class Error(Exception):
    """A refusal or failure: what and why in `message`, what to type next in `hint`."""

    def __init__(self, message: str, hint: str = "", code: int = 1) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.code = code

    @property
    def reason(self) -> str:
        """The message without its "nothing was changed", for a command that goes on with other work."""
        return self.message.removesuffix("; nothing was changed")


class Refused(Error):
    """The request itself is wrong, so nothing of it is to take effect.

    Running sessions get back what was cut for such a request. After any other error the cut holds.
    """


def usage(message: str, hint: str = "") -> Error:
    """An error in what was typed (exit code 2)."""
    return Refused(message, hint, 2)


def explain(error: BaseException) -> Error:
    """Any exception, in a form that a user can act on."""
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        hint = "mend that; the next command finishes or undoes this one"
        return Error(f"{where}{error.strerror or error}", hint)
    place, trace = "", error.__traceback__
    while trace:
        place = f"{trace.tb_frame.f_code.co_filename.rpartition('/')[2]}:{trace.tb_lineno}"
        trace = trace.tb_next
    message = f"internal error at {place}: {type(error).__name__}: {error}"
    return Error(message, "please report it, and run `agentuser gc`")


def printable(text: str) -> str:
    """Escape control characters and bytes that are not UTF-8, so that text stays on its one line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()
