"""What an owner is to hear only once."""

from agentuser.store.database import Store


def is_news(store: Store, subject: str) -> bool:
    """True the first time only."""
    if store.value("SELECT 1 FROM told WHERE subject = ?", subject):
        return False
    return bool(store.change("INSERT OR IGNORE INTO told VALUES (?)", subject))
