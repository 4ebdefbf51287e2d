"""The bound on the bytes in flight, on a simulated link."""

from collections import deque

import pytest

from bpscompress.exchange.window import Window

MESSAGE, LEAST = 250_000, 1_000_000


def seconds_for(messages, window, speed, round_trip, now):
    """Until the last is acknowledged. The link takes one message at a time."""
    began, free_at, receipts = now, now, deque()
    while messages or receipts:
        while messages and len(receipts) * MESSAGE < window.size:
            window.add(MESSAGE, now)
            free_at, messages = max(free_at, now) + MESSAGE / speed, messages - 1
            receipts.append(free_at + round_trip)
        now = receipts.popleft()
        assert window.acknowledge(now) == MESSAGE
    return now - began


@pytest.mark.parametrize("speed", [1.25e6, 12.5e6, 125e6, 1.25e9])
@pytest.mark.parametrize("round_trip", [0.0001, 0.02, 0.1, 0.3])
def test_it_keeps_the_link_busy_and_holds_no_more_than_two_round_trips(speed, round_trip):
    window, messages = Window(LEAST), 400
    times = [seconds_for(messages, window, speed, round_trip, 1000.0 * i) for i in range(3)]
    assert times[-1] == pytest.approx(messages * MESSAGE / speed + round_trip, 0.01)
    assert window.size <= max(LEAST, 2 * (speed * round_trip + MESSAGE))


@pytest.mark.parametrize(
    ("speed", "expected"), [(12.5e6, 1 << 18), (125e6, 1 << 18), (1.25e9, 1_000_000)]
)
def test_messages_grow_only_on_a_fast_link(speed, expected):
    seconds_for(400, window := Window(LEAST), speed, 0.0001, 0)
    assert window.message_bytes == expected
