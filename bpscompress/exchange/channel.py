"""A name's line of calls on one worker. They run one at a time, in the order they were made."""

from collections import deque
from dataclasses import dataclass, field

from . import wire
from .operations import Operation
from .signature import Signature
from .stats import Tally
from .timeline import Marks


@dataclass(eq=False, slots=True)
class Channel:
    name: str
    line: deque[Operation] = field(default_factory=deque)
    counts: Tally | None = None  # from its first call that is counted
    tensor: int = 0
    servers: list[int] = field(default_factory=list)  # for each partition
    defined: dict[int, Signature] = field(default_factory=dict)  # what each server was last told

    # These describe the first call in line.
    current: Operation = field(init=False)  # from when it begins until it ends
    tally: Tally = field(init=False)  # where it is counted, if it is
    turn: int = 0
    since: float = 0.0
    placing: bool = False
    results_due: int = 0  # above 0 once the call has begun
    results_unheard: int = 0  # those of them that have not arrived
    rate: float | None = None  # set on rank 0 alone
    rate_readers: frozenset[int] = frozenset()
    marks: list[Marks] | None = None  # for each partition, if the call is traced

    def write_header(self, message: memoryview, offset: int, index: int, length: int) -> None:
        """That of a partition's push."""
        flags, rate = 0, 0.0
        if self.servers[index] in self.rate_readers:
            flags = wire.RATE_IN_FILE
        elif self.rate is not None:
            flags, rate = wire.RATE_HERE, self.rate
        if self.marks:
            flags |= wire.TRACED
        flags |= self.current.history.flags
        wire.HEADER.pack_into(
            message, offset, wire.PUSH, flags, self.tensor, index, self.turn, length, rate
        )
