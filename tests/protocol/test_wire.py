import os
import socket
import threading
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentuser.errors import Error
from agentuser.protocol import wire
from agentuser.protocol.news import Result
from support.strategies import JSON, NAMES

MESSAGES = st.builds(Result, st.dictionaries(NAMES, JSON, max_size=4))


def receive_all(data, limit=wire.MAX_REQUEST):
    left, right = socket.socketpair()

    def send():
        with suppress(OSError):  # the receiver may give up early
            left.sendall(data)
            left.shutdown(socket.SHUT_WR)

    sender = threading.Thread(target=send)
    with left:
        sender.start()
        try:
            with right:
                return list(iter(partial(wire.Channel(right, limit).receive, wire.Message), None))
        finally:
            sender.join()


def sent(messages):
    left, right = wire.Channel.pair()
    with left.sock, right.sock, right.sock.makefile("rb") as arrived:
        for message in messages:
            left.send(message)
        left.close()
        return arrived.read()


def frame(body):
    return len(body).to_bytes(4, "big") + body


@given(st.lists(MESSAGES, max_size=4))
def test_messages_arrive_as_they_were_sent(messages):
    assert receive_all(sent(messages)) == messages


@given(MESSAGES, MESSAGES, st.data())
def test_half_a_message_is_never_delivered(first, second, data):
    whole = sent([second])
    assert receive_all(sent([first]) + whole[: data.draw(st.integers(0, len(whole) - 1))]) == [first]


@given(st.binary() | st.binary().map(frame) | st.text('{}[]":,01e-\\u ').map(str.encode).map(frame))
def test_any_bytes_give_objects_or_an_error(data):
    try:
        assert all(isinstance(message, wire.Message) for message in receive_all(data))
    except Error as error:
        assert any(word in error.message for word in ("limit", "not a JSON object", "no kind"))


@pytest.mark.parametrize("value", [b"[" * 100_000, b"9" * 100_000, b'"\xff"'], ids=["deep", "long", "binary"])
def test_what_json_cannot_take_is_refused(value):
    assert receive_all(frame(b'{"type": "Result", "value": 1}')) == [Result(1)]
    with pytest.raises(Error, match="not a JSON object"):
        receive_all(frame(b'{"type": "Result", "value": %s}' % value))


def test_too_large_a_message_is_refused_before_it_is_read():
    assert receive_all(frame(b'{"type":"Done"}'), limit=15) == [wire.Done()]
    with pytest.raises(Error, match="over the limit of 15"):
        receive_all(frame(b'{"type": "Done"}')[:4], limit=15)


def test_a_peer_cannot_pile_up_descriptors():
    left, right = wire.Channel.pair()
    with left.sock, right.sock:
        left.send(wire.Done(), [0] * 64)
        assert right.receive(wire.Done) == wire.Done() and not any(map(os.get_inheritable, right.fds))
        left.send(wire.Done(), [0])
        with pytest.raises(Error, match="more than 64 descriptors"):
            right.receive(wire.Done)
    for fd in right.take_fds():
        os.close(fd)
