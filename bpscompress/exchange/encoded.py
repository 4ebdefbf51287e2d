"""An average whose payloads the caller encodes and decodes, when it chooses."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from ..compression.partition import Array, Partition
from ..transport.link import Bytes
from .operations import Operation, server_load
from .signature import Signature


def spans_of(partitions: Sequence[Partition]) -> list[slice]:
    """Where each one's payload lies, if they all follow each other in one array."""
    ends = accumulate((each.payload_size for each in partitions), initial=0)
    return [slice(*pair) for pair in pairwise(ends)]


class EncodedSum(Operation):
    """While it is under way it holds only payloads, and touches none of the caller's tensors."""

    def __init__(
        self,
        signature: Signature,
        counters: Sequence[Partition],
        unsent: dict[str, dict[int, Bytes]],
    ) -> None:
        """The `counters` follow the servers' rounds, so that a checkpoint knows of their state.
        `unsent` has, by name, the records that the servers are to go on from."""
        super().__init__(signature, len(counters))
        self._counters, self._unsent = counters, unsent

    def carry(
        self, sent: Array, result: Array, done: Array, spans: list[slice], raw_bytes: int
    ) -> None:
        """Makes it ready to submit. `done` is set once all of `result` has been filled."""
        self._sent, self._result, self._done, self._spans = sent, result, done, spans
        self.stands_for = raw_bytes
        self.bind(np.empty(0, np.uint8))

    def begin(self) -> None:
        self.restores = self._unsent.get(self.signature.name)

    def push_size(self, index: int) -> int:
        return int(self._spans[index].stop - self._spans[index].start)

    def cost(self, index: int) -> int:
        return self.push_size(index)

    def load(self, index: int) -> int:
        return server_load(self.push_size(index), self._counters[index].nbytes)

    def encode(self, index: int, payload: memoryview) -> None:
        payload[:] = self._sent[self._spans[index]].data

    def decode(self, index: int, payload: memoryview, flags: int) -> None:
        self._result[self._spans[index]].data[:] = payload
        self._counters[index].follow(payload)

    def end(self) -> None:
        if self.restores is not None:
            self._unsent.pop(self.signature.name, None)
        self._done[...] = True
