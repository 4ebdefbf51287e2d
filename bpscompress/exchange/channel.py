"""A name's queue of calls on one worker. They run one at a time, in the order they were made."""

import struct
from collections import deque
from dataclasses import dataclass, field

from . import wire
from .operations import Operation
from .relays import Relay
from .signature import Signature
from .stats import ByteCounts
from .timeline import Marks

# So many of the names that have been used just once stay ready for a second call.
_READY_NAMES = 512
_RETIRED = struct.Struct("<4Q")  # what is left of the others: the sequence number and the counts


@dataclass(eq=False, slots=True)
class Channel:
    name: str
    queue: deque[Operation] = field(default_factory=deque)
    counts: ByteCounts | None = None  # from its first call that is counted
    made: int = 0  # its calls so far, with those in the queue
    tensor: int = 0
    servers: list[int] = field(default_factory=list)  # for each partition
    defined: dict[int, Signature] = field(default_factory=dict)  # what each server was last told

    # These describe the first call in the queue.
    current: Operation = field(init=False)  # from when it begins until it ends
    relay: Relay | None = None  # if it shares its payloads with others on this host
    tally: ByteCounts = field(init=False)  # where it is counted, if it is
    sequence: int = 0
    since: float = 0.0
    placing: bool = False
    results_due: int = 0  # above 0 once the call has begun
    results_unheard: int = 0  # those of them that have not arrived
    lr: float | None = None  # set on the first member alone
    lr_readers: frozenset[int] = frozenset()
    marks: list[Marks] | None = None  # for each partition, if the call is traced

    def pushed(self) -> list[int]:
        """The partitions that have gone to their servers, once nothing is left to go."""
        if self.relay and self.relay.stays_on_host:
            return []
        waiting = self.relay.waiting if self.relay else ()
        return [index for index in range(self.current.count) if index not in waiting]

    def write_header(self, message: memoryview, offset: int, index: int, length: int) -> None:
        """That of a partition's push."""
        flags, lr = 0, self.current.weight
        if self.servers[index] in self.lr_readers:
            flags = wire.LR_IN_FILE
        elif self.lr is not None:
            flags, lr = wire.LR_HERE, self.lr
        if self.marks:
            flags |= wire.TRACED
        if self.relay and not self.relay.carries(index):
            flags |= wire.CARRIED
        flags |= self.current.flags
        wire.HEADER.pack_into(
            message, offset, wire.PUSH, flags, self.tensor, index, self.sequence, length, lr
        )


class Channels:
    """Only the pipeline's thread changes them."""

    def __init__(self) -> None:
        self.by_tensor: dict[int, Channel] = {}
        self.busy: set[Channel] = set()
        self.most_calls = 0  # on one name
        self.total = 0  # of calls that have joined a queue
        self._by_name: dict[str, Channel | bytes] = {}
        self._used_once: deque[Channel] = deque()

    def find(self, name: str) -> Channel | None:
        found = self._by_name.get(name)
        return found if isinstance(found, Channel) else None

    def made(self, name: str) -> int:
        found = self._by_name.get(name)
        return found.made if isinstance(found, Channel) else int(found is not None)

    def tallies(self) -> dict[str, ByteCounts]:
        found = (
            (name, each.counts if isinstance(each, Channel) else _revived(name, each).counts)
            for name, each in self._by_name.copy().items()
        )
        return {name: counts for name, counts in found if counts}

    def append(self, operation: Operation, now: float) -> Channel:
        name = operation.signature.name
        if not isinstance(channel := self._by_name.get(name), Channel):
            channel = self._by_name[name] = _revived(name, channel) if channel else Channel(name)
        if not channel.queue:
            channel.since = now
        if operation.counted and channel.counts is None:
            channel.counts = ByteCounts()
        channel.queue.append(operation)
        channel.made += 1
        self.total += 1
        if channel.made > self.most_calls:
            self.most_calls = channel.made
        self.busy.add(channel)
        return channel

    def clear(self, channel: Channel) -> list[Operation]:
        """Takes its calls out of the queue, as if they had not been made."""
        taken = list(channel.queue)
        channel.queue.clear()
        channel.made -= len(taken)
        channel.results_due = channel.results_unheard = 0
        channel.relay = None
        self.busy.remove(channel)
        return taken

    def used_once(self, channel: Channel) -> Channel | None:
        """Returns an older one, if that is now to be retired."""
        self._used_once.append(channel)
        if len(self._used_once) <= _READY_NAMES:
            return None
        oldest = self._used_once.popleft()
        return oldest if oldest.made == 1 and not oldest.placing else None

    def retire(self, channel: Channel) -> None:
        """The scheduler remembers its number and its servers, should it be used again."""
        counts = channel.tally.raw_bytes, channel.tally.sent_bytes, channel.tally.received_bytes
        self._by_name[channel.name] = _RETIRED.pack(channel.sequence, *counts)
        del self.by_tensor[channel.tensor]


def _revived(name: str, retired: bytes) -> Channel:
    sequence, *counts = _RETIRED.unpack(retired)
    return Channel(name, counts=ByteCounts(*counts), made=1, sequence=sequence)
