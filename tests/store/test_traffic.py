from types import SimpleNamespace

from agentuser.model.traffic import TrafficEvent
from agentuser.store import traffic
from agentuser.store.database import Store


def add(store, host, denied, times=1, agent="default"):
    event = TrafficEvent("connect", host, 443, "", "ok", denied, 0, 0, 1)
    traffic.append(store, SimpleNamespace(name=agent), [event] * times)


def test_a_flood_of_denials_pushes_out_no_connection(tmp_path):
    store = Store(f"{tmp_path}/state.db")
    add(store, "mine.test", False)
    add(store, "flood.test", True, traffic.KEPT + 500)
    traffic.trim(store)
    kept = dict(store.rows("SELECT host, count(*) FROM traffic GROUP BY host"))
    assert kept == {"mine.test": 1, "flood.test": traffic.KEPT}


def test_the_log_is_read_from_its_end_or_onward_from_a_record(tmp_path):
    store = Store(f"{tmp_path}/state.db")
    for host, denied in zip("abcde", (False, True, True, False, False), strict=True):
        add(store, host, denied, agent="second" if host == "c" else "default")

    def hosts(*query):
        return "".join(record.host for record in traffic.read(store, *query))

    assert hosts(None, None, 2, False) == "de"
    assert hosts("default", 1, 2, False) == "bd"
    assert hosts(None, None, 9, True) == "bc"
    assert hosts("other", None, 9, False) == ""
