"""One call on one name, as a worker's pipeline sees it: partitions to encode, results to decode."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from threading import get_ident

import numpy as np

from .._errors import Error
from ..compression import _kernels, cuda
from ..compression.dtypes import Floats
from ..compression.partition import Array, Partition
from ..compression.spec import PLAIN
from ..compression.state import RoundStart, State, TentativeRound
from ..device.arrays import DeviceArray
from ..transport.link import Bytes, Interrupted, room
from . import wire
from .future import Future
from .reductions import server_divides
from .signature import Signature


def server_load(payload_bytes: int, spanned_bytes: int) -> int:
    """The bytes that a server receives, and to a lesser degree those that it sums."""
    return payload_bytes + spanned_bytes // 16


class Operation(ABC):
    """`begin` runs once the name's earlier calls have ended. `encode` and `decode` may run on any
    thread, for several partitions at once."""

    counted = True  # in the statistics. Any other call is part of a checkpoint's work
    on_device = False  # if so, it is a `Sum`, and its `encoding` and `decoding` stand in for those
    first = 0  # the partitions before it take no part
    flags = 0  # for its pushes
    continues = False  # with another round, after `prepare_next_round`
    has_state = False  # so each partition is encoded only once, even if the call is withdrawn
    restores: Mapping[int, Bytes] | None = None  # records for the servers, by partition
    pushed: dict[int, memoryview] | None = None  # what the servers gave back of such a call
    uses_device = True  # for an array there, if its codec can
    stands_for: int | None = None  # bytes in the statistics, if not its array's
    weight = 0.0  # in an average that is weighted
    absent: Sequence[int] = ()  # the members, by position, that a gather has ended without
    _needs_copy = False

    def __init__(self, signature: Signature, count: int, priority: int = 0) -> None:
        self.signature, self.count, self.priority = signature, count, priority
        self.future = Future()
        self.lr: float | None = None
        self.thread: int | None = get_ident()  # None for a gradient, whichever thread brought it
        self._array: Array | DeviceArray | None = None

    @property
    def ready(self) -> bool:
        return self._array is not None

    @property
    def raw_bytes(self) -> int:
        assert self._array is not None
        return self._array.nbytes if self.stands_for is None else self.stands_for

    def bind(self, array: Array | DeviceArray) -> None:
        """A framework may have the array only some time after the call has joined its queue."""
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

    def end_alone(self) -> bool:
        """Ends it as if no other worker were there, if it can."""
        return False

    def prepare_next_round(self) -> None:
        """Raises `Error` if there can be none."""
        raise NotImplementedError

    def undo(self) -> None:
        """Removes the traces of a call that was withdrawn."""
        self.pushed = None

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
    trial: TentativeRound | None = None
    stays_on_host = False  # all its members are there, and no server takes part
    round_before = 0  # the count of rounds in the state that it began from
    _start: RoundStart | None = None

    def __init__(
        self,
        signature: Signature,
        partitions: Sequence[Partition],
        workers: int,
        lr: float | None,
        priority: int,
        prescale: float,
        postscale: float,
    ) -> None:
        super().__init__(signature, len(partitions), priority)
        self.lr, self._workers = lr, workers
        self.partitions, self.prescale, self._postscale = partitions, prescale, postscale
        self._divisor = workers if signature.average and not server_divides(signature) else 1
        # Integers that turn out not to fit must leave the array as it was.
        self._needs_copy = partitions[0].holds_integers
        self._overflowed = False
        self._out: Array | None = None
        self._totals: dict[int, Array] = {}  # what was encoded for the host, until its result
        self._own_states: dict[int, State] = {}  # from before `take_over`, as long

    def build_on_state(
        self, trial: TentativeRound | None, unsent: dict[str, dict[int, Bytes]]
    ) -> None:
        """`unsent` has, by name, the records that the servers are to go on from."""
        self.has_state, self.trial, self._unsent = True, trial, unsent

    def write_to(self, out: Array) -> None:
        """Leaves an array on the host as it is, and puts the result into this contiguous one."""
        self._out = out.reshape(-1)

    @property
    def has_cuda_kernel(self) -> bool:
        return self.partitions[0].has_cuda_kernel

    def begin(self) -> None:
        array = self._array
        self.on_device = (
            self.uses_device
            and isinstance(array, DeviceArray)
            and cuda.takes(array, self.partitions[0])
        )
        if not self.on_device:
            super().begin()
        if self.has_state and not self.pushed:
            # Settled here, by the pipeline's thread, since a call may be made and never submitted.
            state = self.partitions[0].state
            start = self._start = state.start_for(self.trial)
            old = state if start.extends else state.kept
            self._old_lr, self.round_before = old.lr, old.round
            self.flags &= wire.OPTIONAL
            self.flags |= wire.TAKES_BACK * start.takes_back | wire.EXTENDS * start.extends
            self.flags |= wire.TENTATIVE * bool(self.trial)
            self.restores, self._own_states = self._unsent.get(self.signature.name), {}

    def end_alone(self) -> bool:
        if self.signature.layout.spec != PLAIN:
            return False
        self.uses_device = False
        self.begin()
        for index in range(self.count):
            self.encode(index, payload := room(self.push_size(index)))
            self.decode(index, payload, 0)
        self.end()
        return True

    def states_before(self) -> Iterator[State]:
        """Each partition's, for a round that was withdrawn after it had been pushed."""
        assert self.pushed is not None
        if isinstance(self._array, DeviceArray) and not self.trial:
            self._flat = self._array.to_host().reshape(-1)
        for index, each in enumerate(self.partitions):
            if index not in self.pushed:  # its host's other workers had not all made the call
                yield each.state.kept
            elif index in self._own_states:
                yield self._own_states[index]
            elif self.trial:
                yield each.state.before or each.state
            elif not self.pushed[index]:  # another worker carries it
                yield replace(each.state, round=self.round_before, lr=self._old_lr)
            else:
                x = self._totals.get(index, self.elements(index))
                scale = 1.0 if index in self._totals else self.prescale
                work = partial(
                    each.state_before, x, self.pushed[index], self.lr, scale, self._old_lr
                )
                with np.errstate(all="ignore"):
                    state = _kernels.in_standard_mode(work)
                yield state

    def undo(self) -> None:
        for each, state in zip(self.partitions, self.states_before() if self.pushed else ()):  # noqa: B905
            each.state.become(state)
            if self.flags & (wire.TAKES_BACK | wire.EXTENDS):  # the servers have yet to go back
                each.state.open_round(RoundStart(trial=TentativeRound()))
        super().undo()

    def encoding(self, index: int, payload: memoryview) -> cuda.Encoding:
        array = self._array
        assert isinstance(array, DeviceArray)
        partition = self.partitions[index]
        old = partition.open_round(self._start, self.lr, array.device) if self._start else None
        return cuda.Encoding(partition, array, payload, self.lr, self.prescale, old)

    def decoding(self, index: int, payload: memoryview) -> cuda.Decoding:
        array = self._array
        assert isinstance(array, DeviceArray)
        partition = self.partitions[index]
        if self.has_state:
            partition.follow(payload)
        return cuda.Decoding(partition, array, payload, self._divisor, self._postscale)

    def push_size(self, index: int) -> int:
        return self.partitions[index].payload_size

    def cost(self, index: int) -> int:
        return self.partitions[index].nbytes

    def encode(self, index: int, payload: memoryview) -> None:
        if self.pushed and index in self.pushed:
            payload[:] = self.pushed[index]
            return
        x = self.elements(index)
        self.partitions[index].encode(x, payload, self.lr, self.prescale, start=self._start)

    def elements(self, index: int) -> Array:
        return self._flat[self.partitions[index].span]

    def take_over(self, index: int, momentum: Floats | None, residual: Floats | None) -> None:
        """Another worker's. It keeps them until the result, so a withdrawal must leave them out."""
        state = self.partitions[index].state
        if index not in self._own_states:
            self._own_states.setdefault(index, State()).become(state.kept)
        state.add(momentum, residual)

    def encode_total(self, index: int, payload: memoryview, total: Array) -> None:
        """In place of `encode`, for the sum of the scaled elements of all workers on this host."""
        divisor = self._workers if self.stays_on_host and self.signature.average else 1
        self.partitions[index].encode(total, payload, self.lr, 1.0, divisor, self._start)
        if self.has_state and not self.trial:
            self._totals[index] = total

    def sit_out(self, index: int) -> None:
        """In place of `encode`, where another worker on this host does that."""
        state = self.partitions[index].state
        if self._start:
            state.open_round(self._start)
        state.advance(self.lr, finite=True)

    def decode(self, index: int, payload: memoryview, flags: int) -> None:
        partition = self.partitions[index]
        self._totals.pop(index, None)
        self._own_states.pop(index, None)
        out = (self._flat if self._out is None else self._out)[partition.span]
        if not partition.decode(payload, out, self._divisor, self._postscale):
            partition.state.restart()
        if self.has_state:
            partition.follow(payload)
        if flags & wire.OVERFLOW:
            self._overflowed = True

    def end(self) -> None:
        if self.restores is not None:
            self._unsent.pop(self.signature.name, None)
        if self._overflowed:
            raise Error(
                f"{self.signature.name}: the sum does not fit {self.signature.dtype}, so the array "
                "is unchanged; use a wider type"
            )
        if not self.on_device and self._out is None:
            super().end()


class Broadcast(Operation):
    """The root pushes its bytes and the others push nothing."""

    _has_lost_root = False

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
        if flags & wire.PARTIAL:
            self._has_lost_root = True
        elif not self._is_root:
            self._bytes(index)[:] = payload

    def end(self) -> None:
        if self._has_lost_root:
            name, root = self.signature.name, self.signature.root
            raise Interrupted(f"{name}: worker {root} has dropped out before it had sent all this")
        super().end()

    def end_alone(self) -> bool:
        return self._is_root


class Transfer(Operation):
    """Fetches or installs the servers' records of some partitions, for a checkpoint."""

    counted = False

    def __init__(
        self,
        signature: Signature,
        pushes: Sequence[Bytes],
        loads: Sequence[int],
        first: int,
    ) -> None:
        """`pushes` are those from the partition `first` on, but `loads` start at 0."""
        super().__init__(signature, first + len(pushes))
        self.first, self._pushes, self._loads = first, pushes, loads
        self.results: list[Bytes] = [b""] * len(pushes)
        self.bind(np.empty(0, np.uint8))

    def load(self, index: int) -> int:
        return self._loads[index]

    def push_size(self, index: int) -> int:
        return len(self._pushes[index - self.first])

    def cost(self, index: int) -> int:
        return self.push_size(index)

    def encode(self, index: int, payload: memoryview) -> None:
        payload[:] = self._pushes[index - self.first]

    def decode(self, index: int, payload: memoryview, flags: int) -> None:
        self.results[index - self.first] = payload

    def end(self) -> None:
        self._pushes = ()
