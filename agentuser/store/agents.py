"""The owner's agents, in the state file."""

from agentuser.model.records import Agent
from agentuser.store.database import Store


def every(store: Store) -> list[Agent]:
    """All agents, half-made and half-destroyed ones too, by name."""
    return [Agent(*row) for row in store.rows("SELECT * FROM agents ORDER BY name")]


def named(store: Store, name: str) -> Agent | None:
    rows = store.rows("SELECT * FROM agents WHERE name = ?", name)
    return Agent(*rows[0]) if rows else None


def by_uid(store: Store, uid: int) -> Agent | None:
    rows = store.rows("SELECT * FROM agents WHERE uid = ?", uid)
    return Agent(*rows[0]) if rows else None


def uids_ever(store: Store) -> set[int]:
    """Every uid that the owner's agents have had, destroyed ones included."""
    return {uid for (uid,) in store.raw_rows("SELECT uid FROM uids")}


def add(store: Store, agent: Agent) -> None:
    with store:
        store.insert("uids", uid=agent.uid)
        store.insert("agents", **agent._asdict())


def mark_live(store: Store, uid: int, user: str) -> None:
    store.change("UPDATE agents SET state = 'live', user = ? WHERE uid = ?", user, uid)


def mark_dropping(store: Store, uid: int) -> None:
    store.change("UPDATE agents SET state = 'dropping' WHERE uid = ?", uid)


def set_terms(store: Store, uid: int, ttl: int | None, expires: float | None, profiles: str) -> None:
    store.change(
        "UPDATE agents SET ttl = ?, expires = ?, profiles = ? WHERE uid = ?", ttl, expires, profiles, uid
    )


def delete(store: Store, uid: int) -> None:
    """Delete an agent with all that it holds. Its review, its traffic and its row in `uids` stay."""
    store.change("DELETE FROM agents WHERE uid = ?", uid)


def next_deadline(store: Store, uid: int, after: float = 0) -> float | None:
    """When the agent or one of its grants expires next."""
    both = "SELECT expires FROM grants WHERE agent = ?1 UNION SELECT expires FROM agents WHERE uid = ?1"
    moment: float | None = store.value(f"SELECT min(expires) FROM ({both}) WHERE expires > ?2", uid, after)
    return moment
