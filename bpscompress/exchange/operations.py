"""One call on one name, as a worker's pipeline sees it: partitions to encode, results to decode."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from .._errors import Error
from ..compression import cuda
from ..compression.partition import Array, Partition
from ..device.arrays import DeviceArray
from ..transport.link import Bytes
from . import wire
from .outcome import Outcome
from .reductions import server_divides
from .signature import Signature


def server_load(payload_bytes: int, spanned_bytes: int) -> int:
    """The bytes that a server receives, and to a lesser degree those that it sums."""
    return payload_bytes + spanned_bytes // 16


@dataclass(frozen=True, slots=True)
class History:
    """Which state a call builds on, where that is not simply the last round's."""

    takes_back: bool = False  # the last round, which was tentative and has not been kept
    trial: object = None  # if this round is tentative, stands for it and for those it takes back
    restores: Mapping[int, Bytes] | None = None  # records for the servers, by partition

    @property
    def flags(self) -> int:
        return wire.TAKES_BACK * self.takes_back | wire.TENTATIVE * bool(self.trial)


class Operation(ABC):
    """`begin` runs once the name's earlier calls have ended. `encode` and `decode` may run on any
    thread, for several partitions at once."""

    counted = True  # in the statistics
    on_device = False  # if so, it is a `Sum`, and its `encoding` and `decoding` stand in for those
    history = History()
    _needs_copy = False

    def __init__(self, signature: Signature, count: int, priority: int = 0) -> None:
        self.signature, self.count, self.priority = signature, count, priority
        self.outcome = Outcome()
        self.rate: float | None = None
        self._array: Array | DeviceArray | None = None

    @property
    def ready(self) -> bool:
        return self._array is not None

    @property
    def raw_bytes(self) -> int:
        assert self._array is not None
        return self._array.nbytes

    def bind(self, array: Array | DeviceArray) -> None:
        """A framework may have the array only some time after the call took its place in line."""
        self._array = array

    def begin(self) -> None:
        assert self._array is not None
        array = self._array
        if isinstance(array, DeviceArray):
            self._flat = array.to_host().reshape(-1)
            return
        self._copied = not (array.flags.c_contiguous and array.dtype.isnative) or self._needs_copy
        if self._copied:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        self._flat = array.reshape(-1)

    def end(self) -> None:
        """Raises `Error` if the call has no result."""
        assert self._array is not None
        if isinstance(self._array, DeviceArray):
            self._array.fill(self._flat)
        elif self._copied:
            self._array[...] = self._flat.reshape(self._array.shape)

    def load(self, index: int) -> int:
        """What the partition means to the server that gets it for good."""
        return server_load(self.push_size(index), self.cost(index))

    @abstractmethod
    def push_size(self, index: int) -> int: ...

    @abstractmethod
    def cost(self, index: int) -> int:
        """The bytes of memory that the partition spans."""

    @abstractmethod
    def encode(self, index: int, payload: memoryview) -> None: ...

    @abstractmethod
    def decode(self, index: int, payload: memoryview, flags: int) -> None: ...


class Sum(Operation):
    def __init__(
        self,
        signature: Signature,
        partitions: Sequence[Partition],
        workers: int,
        rate: float | None,
        priority: int,
        prescale: float,
        postscale: float,
    ) -> None:
        super().__init__(signature, len(partitions), priority)
        self.rate = rate
        self._partitions, self._prescale, self._postscale = partitions, prescale, postscale
        self._divisor = workers if signature.average and not server_divides(signature) else 1
        # Integers that turn out not to fit must leave the array as it was.
        self._needs_copy = partitions[0].holds_integers
        self._overflowed = False
        self._out: Array | None = None

    def write_to(self, out: Array) -> None:
        """Leaves an array on the host as it is, and puts the result into this contiguous one."""
        self._out = out.reshape(-1)

    @property
    def has_cuda_kernel(self) -> bool:
        return self._partitions[0].has_cuda_kernel

    def begin(self) -> None:
        array = self._array
        self.on_device = isinstance(array, DeviceArray) and cuda.takes(array, self._partitions[0])
        if not self.on_device:
            super().begin()

    def encoding(self, index: int, payload: memoryview) -> cuda.Encoding:
        array = self._array
        assert isinstance(array, DeviceArray)
        return cuda.Encoding(self._opened(index), array, payload, self.rate, self._prescale)

    def decoding(self, index: int, payload: memoryview) -> cuda.Decoding:
        array = self._array
        assert isinstance(array, DeviceArray)
        partition = self._partitions[index]
        return cuda.Decoding(partition, array, payload, self._divisor, self._postscale)

    def push_size(self, index: int) -> int:
        return self._partitions[index].payload_size

    def cost(self, index: int) -> int:
        return self._partitions[index].nbytes

    def encode(self, index: int, payload: memoryview) -> None:
        partition = self._opened(index)
        partition.encode(self._flat[partition.span], payload, self.rate, self._prescale)

    def decode(self, index: int, payload: memoryview, flags: int) -> None:
        partition = self._partitions[index]
        out = (self._flat if self._out is None else self._out)[partition.span]
        if not partition.decode(payload, out, self._divisor, self._postscale):
            partition.state.restart()
        if flags & wire.OVERFLOW:
            self._overflowed = True

    def end(self) -> None:
        if self._overflowed:
            raise Error(
                f"{self.signature.name}: the sum does not fit {self.signature.dtype}, so the array "
                "is unchanged; use a wider type"
            )
        if not self.on_device and self._out is None:
            super().end()

    def _opened(self, index: int) -> Partition:
        partition = self._partitions[index]
        partition.state.open_round(self.history.takes_back, self.history.trial)
        return partition


class Broadcast(Operation):
    """The root pushes its bytes and the others push nothing."""

    def __init__(self, signature: Signature, nbytes: int, is_root: bool, priority: int) -> None:
        self._nbytes, self._step, self._is_root = nbytes, signature.partition_bytes, is_root
        super().__init__(signature, max(-(-nbytes // self._step), 1), priority)

    def _bytes(self, index: int) -> memoryview:
        return self._flat.view(np.uint8)[index * self._step : (index + 1) * self._step].data

    def push_size(self, index: int) -> int:
        return self.cost(index) if self._is_root else 0

    def cost(self, index: int) -> int:
        return min(self._step, self._nbytes - index * self._step)

    def encode(self, index: int, payload: memoryview) -> None:
        if self._is_root:
            payload[:] = self._bytes(index)

    def decode(self, index: int, payload: memoryview, flags: int) -> None:
        if not self._is_root:
            self._bytes(index)[:] = payload


class Gather(Operation):
    """Each partition holds the next stretch of every worker's bytes, whose lengths all know."""

    def __init__(
        self, signature: Signature, own: Array, lengths: list[int], rank: int, handed_in: bool
    ) -> None:
        self._lengths, self._rank, self._handed_in = lengths, rank, handed_in
        self._step = max(signature.partition_bytes // len(lengths), 1024)
        self._starts = [0, *accumulate(lengths)]
        super().__init__(signature, max(-(-max(lengths) // self._step), 1))
        self.bind(own)
        self.gathered = np.empty(self._starts[-1], np.uint8)

    @property
    def raw_bytes(self) -> int:
        return self._flat.nbytes if self._handed_in else 0

    def _share(self, rank: int, index: int) -> int:
        return min(max(self._lengths[rank] - index * self._step, 0), self._step)

    def push_size(self, index: int) -> int:
        return self._share(self._rank, index)

    def cost(self, index: int) -> int:
        return sum(self._share(rank, index) for rank in range(len(self._lengths)))

    def encode(self, index: int, payload: memoryview) -> None:
        payload[:] = self._flat[index * self._step :][: len(payload)].data

    def decode(self, index: int, payload: memoryview, flags: int) -> None:
        for rank in range(len(self._lengths)):
            start, share = self._starts[rank] + index * self._step, self._share(rank, index)
            self.gathered.data[start : start + share] = payload[:share]
            payload = payload[share:]


class Transfer(Operation):
    """Moves a checkpoint's bytes. The signature's call tells the server what to do with them."""

    counted = False

    def __init__(
        self, signature: Signature, pushes: Sequence[Bytes], loads: Sequence[int], size: int
    ) -> None:
        """`size` is the bytes that it moves, all workers' together."""
        super().__init__(signature, len(pushes))
        self.size, self._pushes, self._loads = size, pushes, loads
        self.results: list[Bytes] = [b""] * self.count
        self.bind(np.empty(0, np.uint8))

    def load(self, index: int) -> int:
        return self._loads[index]

    def push_size(self, index: int) -> int:
        return len(self._pushes[index])

    def cost(self, index: int) -> int:
        return self.push_size(index)

    def encode(self, index: int, payload: memoryview) -> None:
        payload[:] = self._pushes[index]

    def decode(self, index: int, payload: memoryview, flags: int) -> None:
        self.results[index] = payload
