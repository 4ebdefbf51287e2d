"""What a worker pushes next: the highest priority first, with a bound on the bytes in flight."""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from ..transport.link import Bytes, WorkerLink
from . import launches, wire
from .channel import Channel
from .tasks import Tasks

# Small partitions share a message until they span this much memory.
BATCH_BYTES = 262144
# For each server: enough to keep a link busy, and little enough for a priority to overtake.
_WINDOW_BYTES = 1 << 20
_WINDOW_MESSAGES = 2


@dataclass
class _Batch:
    parts: list[tuple[Channel, int]] = field(default_factory=list)
    size: int = 0
    cost: int = 0
    on_device: bool = False  # any of it


class Outbound:
    def __init__(self, link: WorkerLink, tasks: Tasks, threads: int) -> None:
        self._link, self._tasks, self._threads = link, tasks, threads
        self._heap: list[tuple[int, int, int, Channel]] = []
        self._order = itertools.count()
        self._encoding = 0
        # A push counts until the server has it, not until its result is back: else workers that
        # push in different orders would each wait for the other.
        self._unacknowledged: list[deque[int]] = [deque() for _ in link.servers]
        self._bytes_in_flight = self._messages_in_flight = 0

    @property
    def idle(self) -> bool:
        return not self._heap and not self._encoding

    @property
    def can_push(self) -> bool:
        servers = len(self._unacknowledged)
        has_credit = (
            self._bytes_in_flight < _WINDOW_BYTES * servers
            or self._messages_in_flight < _WINDOW_MESSAGES * servers
        )
        return bool(self._heap) and has_credit and self._encoding < self._threads

    def add(self, channel: Channel) -> None:
        heapq.heappush(self._heap, (-channel.current.priority, next(self._order), 0, channel))

    def acknowledge(self, server: int) -> None:
        self._bytes_in_flight -= self._unacknowledged[server].popleft()
        self._messages_in_flight -= 1

    def push_some(self) -> None:
        """Sends what is next, until one message is full. The loop gets a turn between calls."""
        if not self.can_push:
            return
        batches: dict[int, _Batch] = {}
        while self._heap:
            priority, order, index, channel = heapq.heappop(self._heap)
            operation = channel.current
            if index + 1 < operation.count:
                heapq.heappush(self._heap, (priority, order, index + 1, channel))
            batch = batches.setdefault(channel.servers[index], _Batch())
            batch.parts.append((channel, index))
            size = wire.HEADER.size + operation.push_size(index)
            channel.tally.sent_bytes += size
            batch.size += size
            batch.on_device |= operation.on_device
            # A device's partitions share a launch, and leave the host only their payloads.
            batch.cost += size if operation.on_device else operation.cost(index)
            if batch.cost >= BATCH_BYTES:
                break
        for server, batch in batches.items():
            self._encoding += 1
            cost = BATCH_BYTES if batch.on_device else batch.cost  # the loop waits for no device
            self._tasks.run(cost, partial(_encode, batch), partial(self._encoded, server))

    def send(self, server: int, message: Bytes) -> None:
        if len(message) >= wire.ACKNOWLEDGED_BYTES:
            self._unacknowledged[server].append(len(message))
            self._bytes_in_flight += len(message)
            self._messages_in_flight += 1
        self._link.send(server, message)

    def _encoded(self, server: int, message: memoryview) -> None:
        self._encoding -= 1
        self.send(server, message)


def _encode(batch: _Batch) -> memoryview:
    message = wire.allocate(batch.size)
    offset, on_device = 0, []
    for channel, index in batch.parts:
        start = offset + wire.HEADER.size
        message[offset:start] = channel.push_header(index)
        offset = start + channel.current.push_size(index)
        if channel.current.on_device:
            on_device.append(launches.Part(channel, index, message[start:offset]))
            continue
        encode = partial(channel.current.encode, index, message[start:offset])
        if channel.marks:
            channel.marks[index].time("encode", encode)
        else:
            encode()
    if on_device:
        launches.encode(on_device)
    return message
