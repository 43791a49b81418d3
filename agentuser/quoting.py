"""Words of a command that the user may paste into a shell."""

from agentuser.errors import printable


def quote(word: str) -> str:
    if word and all(char.isalnum() or char in "@%+=:,./-_" for char in word):
        return word
    if word.isprintable():
        return "'" + word.replace("'", "'\\''") + "'"
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + "".join(char if char.isprintable() else _as_bytes(char) for char in escaped) + "'"


def _as_bytes(char: str) -> str:
    """To a shell, \\xa0 is one byte, and the meaning of \\u depends on its locale."""
    if char.isascii():
        return printable(char)
    raw = char.encode(errors="surrogateescape" if "\udc80" <= char <= "\udcff" else "surrogatepass")
    return "".join(f"\\x{byte:02x}" for byte in raw)
