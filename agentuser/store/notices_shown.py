"""The notices that an owner has been shown, and is not to be shown again."""

from agentuser.store.database import Store


def is_news(store: Store, subject: str) -> bool:
    """Whether the notice is yet to be shown. Asking counts as showing it."""
    if store.value("SELECT 1 FROM told WHERE subject = ?", subject):
        return False
    return bool(store.change("INSERT OR IGNORE INTO told VALUES (?)", subject))
