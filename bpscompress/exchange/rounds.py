"""One partition's round on a server: its pushes, and what each worker gets of them."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress

from ..compression.partition import Partition
from ..compression.state import RoundStart, TentativeRound
from ..transport.link import Bytes, room
from . import records, reductions, wire
from .signature import ALLTOALL, FOLDS, LOAD, SAVE, SUM, Signature

_SOME_TRIAL = TentativeRound()  # only workers know which are kept


@dataclass(slots=True)
class Round:
    """One partition's pushes in one call."""

    tensor: int
    index: int
    sequence: int
    signature: Signature
    members: Sequence[int]  # the ranks that take part
    opened: float
    payloads: dict[int, memoryview] = field(default_factory=dict)  # by rank
    carried: set[int] = field(default_factory=set)  # the ranks whose host sends for them
    weights: dict[int, float] = field(default_factory=dict)  # by rank
    absent: Sequence[int] = ()  # the members that it has ended without
    lr: float | None = None
    lr_from: float = math.inf  # the rank whose learning rate that is
    flags: int = 0  # those that any push has
    needed: bool = False  # by a call that is not optional
    partition: Partition | None = None  # for a call with a layout, once all have pushed
    traced: dict[int, float] = field(default_factory=dict)  # by rank: when its push came
    closed: float = 0.0
    summed: tuple[float, float] = 0.0, 0.0  # from when to when
    askers: Sequence[int] = ()  # in a SAVE, the ranks that want the record
    cost: int = 0  # the bytes that its sum spans
    dispute: str | None = None  # how the workers disagree. Such a round never ends
    checkers: frozenset[int] = frozenset()  # those that are in the call, but cannot push yet
    shares: dict[int, memoryview] | None = None  # of an alltoall, by rank

    def header(self, length: int, flags: int = 0) -> bytes:
        return wire.header(wire.RESULT, length, self.tensor, self.index, self.sequence, flags)

    def times(self, rank: int) -> bytes:
        """The entry that tells a worker who traces this round what took how long here."""
        body = wire.MOMENTS.pack(self.traced[rank], self.closed, *self.summed)
        return wire.header(wire.TIMES, len(body), self.tensor, self.index, self.sequence) + body

    def reduce(self, allocate: Callable[[int], memoryview] = room) -> memoryview:
        """The result's entry. Any thread may run this: no other round touches the partition."""
        payloads, self.payloads = self._in_order(), {}
        if self.partition is None:
            return self._without_layout(payloads)
        state, takes_back = self.partition.state, bool(self.flags & wire.TAKES_BACK)
        if self.signature.call == SAVE:
            self.askers = [*compress(self._present, payloads)]
            if not self.askers:
                return self._joined([])
            return self._joined(records.pack((takes_back and state.before) or state, self._record))
        if self.signature.call == LOAD:
            self.partition.load(records.unpack(max(payloads, key=len), self._record))
            return self._joined([])
        entry = allocate(wire.HEADER_BYTES + self.partition.payload_size)
        body = entry[wire.HEADER_BYTES :]
        began = time.monotonic()
        trial = _SOME_TRIAL if self.flags & wire.TENTATIVE else None
        state.open_round(RoundStart(takes_back, bool(self.flags & wire.EXTENDS), trial))
        weights = [self.weights[rank] for rank in sorted(self.weights)]
        turnout = reductions.Turnout(
            len(self.members), len(self._present), weights * (len(weights) == len(payloads))
        )
        flags = reductions.add_up(self.signature, self.partition, payloads, turnout, self.lr, body)
        self.summed = began, time.monotonic()
        entry[: wire.HEADER_BYTES] = self.header(len(body), flags)
        return entry

    def share(self, entry: memoryview, rank: int) -> Bytes:
        """What one worker gets of the result's entry."""
        signature = self.signature
        if self.shares:
            return self.shares[rank]
        has_asked = signature.call != SAVE or rank in self.askers
        if rank == signature.root or rank in self.carried or not has_asked:
            return self.header(0)
        return entry

    def restore(self, by_rank: dict[int, bytearray]) -> None:
        """Goes on from the workers' saved states. Only the worker that summed this partition has
        its residual. Without that, the one here stays if it is of the same round."""
        assert self.partition is not None
        record = max((by_rank[rank] for rank in sorted(by_rank)), key=len)
        layout = self._record
        layout = layout if len(record) == layout.size else layout._replace(residual=False)
        if len(record) != layout.size:
            raise ValueError(f"the saved state for {self} has the wrong length")
        saved, own = records.unpack(record, layout), self.partition.state
        if not 0 <= (saved.lr or 0) < math.inf:
            raise ValueError(f"the saved learning rate for {self} is past the limits")
        same = (each for each in (own.before, own) if each and each.round == saved.round)
        self.partition.state = saved if layout.residual else next(same, saved)

    def check_carried(self) -> None:
        """Once all have pushed. Raises `ValueError` for what no worker sends."""
        own = {wire.RANK.pack(rank) for rank in self.payloads.keys() - self.carried}
        allowed = {b"", *own} if self.signature.call == SUM else {b""}
        are_sound = all(bytes(self.payloads[rank][:8]) in allowed for rank in self.carried)
        if not (own and are_sound) or self.signature.call in (SAVE, LOAD):
            raise ValueError("no worker carries that push")

    def due(self) -> tuple[int, ...]:
        """The lengths that a push may have, for a call with a layout."""
        assert self.partition is not None
        if self.signature.call == SUM:
            return (self.partition.payload_size,)
        return 0, self._record.size if self.signature.call == LOAD else 1

    def _without_layout(self, payloads: list[memoryview]) -> memoryview:
        if self.signature.call in FOLDS.values():
            result, flags = reductions.fold(self.signature, payloads)
            return self._joined([result], flags)
        if self.absent and self.signature.root in (None, *self.absent):
            return self._joined([wire.packed_ranks(self.absent), *payloads], wire.PARTIAL)
        if self.signature.call == ALLTOALL:
            shares = map(self._joined, reductions.sorted_by_receiver(payloads))
            self.shares, payloads = dict(zip(self.members, shares, strict=True)), []
        return self._joined(payloads)

    def _in_order(self) -> list[memoryview]:
        """A carried push is part of another's payload, or names one that it repeats."""
        found = []
        for rank in self._present:
            if rank not in self.carried:
                found.append(self.payloads[rank])
            elif stub := self.payloads[rank]:
                found.append(self.payloads[wire.RANK.unpack(stub)[0]])
        return found

    @property
    def _present(self) -> Sequence[int]:
        return [x for x in self.members if x not in self.absent] if self.absent else self.members

    @property
    def _record(self) -> records.RecordLayout:
        assert self.partition is not None
        return records.RecordLayout.of(
            self.signature.layout.spec, self.partition.size, on_server=True
        )

    def _joined(self, parts: Sequence[Bytes], flags: int = 0) -> memoryview:
        return memoryview(b"".join([self.header(sum(map(len, parts)), flags), *parts]))

    def __str__(self) -> str:
        return f"{self.signature.name!r} in round {self.sequence}"
