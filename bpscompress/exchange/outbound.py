"""What a worker pushes next: the highest priority first, with a bound on the bytes in flight."""

import heapq
import itertools
import time
from dataclasses import dataclass, field
from functools import partial

from ..transport.link import Bytes, WorkerLink
from . import launches, wire
from .channel import Channel
from .tasks import Tasks
from .window import Window

# Partitions share a message until it is as long as its window asks, or they span this much memory
# for all kernel threads together. Long kernels push Python out of the cache, so each message costs
# several times what it would without them.
BATCH_SPAN = 12 << 20
# Of payloads, for all servers. Onebit's for ResNet-50 fit one launch.
_LAUNCH_BYTES = 4 << 20
_WINDOW_MESSAGES = 2  # for each server, however large they are


@dataclass(slots=True)
class _Batch:
    server: int
    parts: list[tuple[Channel, int, int]] = field(default_factory=list)  # index and length
    size: int = 0
    cost: int = 0
    on_device: bool = False  # any of it


class Outbound:
    def __init__(self, link: WorkerLink, tasks: Tasks, threads: int) -> None:
        self._link, self._tasks, self._threads = link, tasks, threads
        self._span = BATCH_SPAN // min(threads, 4)
        self._heap: list[tuple[int, int, int, int, Channel]] = []
        self._order = itertools.count()
        self._encoding = 0
        self._launching = False  # what comes meanwhile is to share the next launch
        # A push counts until the server has it, not until its result is back: else workers that
        # push in different orders would each wait for the other.
        self._windows = [Window(link.window_bytes) for _ in link.servers]
        self._room = link.window_bytes * len(link.servers)  # of all those, less what is in flight
        self._messages_in_flight = 0

    @property
    def idle(self) -> bool:
        return not self._heap and not self._encoding

    @property
    def can_push(self) -> bool:
        most_messages = _WINDOW_MESSAGES * len(self._windows)
        has_credit = self._room > 0 or self._messages_in_flight < most_messages
        has_time = self._encoding < self._threads and not self._launching
        return bool(self._heap) and has_credit and has_time

    def add(self, channel: Channel, first: int, stop: int) -> None:
        """Those partitions of its current call."""
        priority = -channel.current.priority
        heapq.heappush(self._heap, (priority, next(self._order), first, stop, channel))

    def recall(self, channel: Channel) -> bool:
        """Pushes no more of it. Returns False while some of it may be with a kernel."""
        self._heap = [each for each in self._heap if each[-1] is not channel]
        heapq.heapify(self._heap)
        return not self._encoding

    def acknowledge(self, server: int) -> None:
        before = (window := self._windows[server]).size
        self._room += window.acknowledge(time.monotonic()) + window.size - before
        self._messages_in_flight -= 1

    def push_some(self) -> None:
        """Sends what is next, until one message is full, or for a device one launch. The loop gets
        to run between calls."""
        if not self.can_push:
            return
        batches = self._next_batches()
        if on_device := [batch for batch in batches if batch.on_device]:
            self._encoding += 1
            self._launching = True
            self._tasks.run(BATCH_SPAN, partial(_encode, self._link, on_device), self._encoded)
        for batch in (batch for batch in batches if not batch.on_device):
            self._encoding += 1
            self._tasks.run(batch.cost, partial(_encode, self._link, [batch]), self._encoded)

    def _next_batches(self) -> list[_Batch]:
        full: list[_Batch] = []
        filling: dict[int, _Batch] = {}
        heap, total = self._heap, 0
        while heap and total < _LAUNCH_BYTES:
            priority, order, index, stop, channel = heapq.heappop(heap)
            operation, server = channel.current, channel.servers[index]
            if index + 1 < stop:
                heapq.heappush(heap, (priority, order, index + 1, stop, channel))
            batch = filling.get(server) or filling.setdefault(server, _Batch(server))
            length = (channel.relay or operation).push_size(index)
            batch.parts.append((channel, index, length))
            size = wire.HEADER_BYTES + length
            channel.tally.sent_bytes += size
            batch.size += size
            if operation.on_device:  # its partitions leave the host only their payloads
                batch.on_device, total = True, total + size
            else:
                batch.cost += (channel.relay or operation).cost(index)
            if batch.size >= self._windows[server].message_bytes or batch.cost >= self._span:
                if not operation.on_device:
                    break
                full.append(filling.pop(server))
        return [*full, *filling.values()]

    def send(self, server: int, message: Bytes) -> None:
        if len(message) >= wire.ACKNOWLEDGED_BYTES:
            self._windows[server].add(len(message), time.monotonic())
            self._room -= len(message)
            self._messages_in_flight += 1
        self._link.send(server, message)

    def _encoded(self, messages: list[tuple[_Batch, memoryview]]) -> None:
        self._encoding -= 1
        for batch, message in messages:
            self._launching &= not batch.on_device
            self.send(batch.server, message)


def _encode(link: WorkerLink, batches: list[_Batch]) -> list[tuple[_Batch, memoryview]]:
    messages, on_device = (
        [(batch, link.allocate(batch.server, batch.size)) for batch in batches],
        [],
    )
    for batch, message in messages:
        offset = 0
        for channel, index, length in batch.parts:
            channel.write_header(message, offset, index, length)
            offset += wire.HEADER_BYTES + length
            operation, payload = channel.current, message[offset - length : offset]
            encode = (channel.relay or operation).encode
            if operation.on_device and not operation.pushed:
                on_device.append(launches.Part(channel, index, payload))
            elif channel.marks:
                channel.marks[index].time("encode", partial(encode, index, payload))
            else:
                encode(index, payload)
    if on_device:
        launches.encode(on_device)
    return messages
