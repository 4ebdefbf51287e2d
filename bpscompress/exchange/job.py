"""A worker's part in a job: checks each call, and turns it into operations for the pipeline."""

import math
import operator
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from threading import RLock
from typing import Any, NoReturn
from weakref import WeakMethod

import numpy as np

from .. import _limits
from .._errors import ConfigError, Error, JobError
from .._log import counted, log
from .._settings import Settings
from ..compression.dtypes import check_dtype
from ..compression.partition import Array, checked_rate
from ..compression.spec import PLAIN, Spec
from ..compression.state import State
from ..device.arrays import DeviceArray
from ..transport.link import WorkerLink
from . import objects
from .catalog import Catalog, Form
from .operations import Broadcast, Gather, Operation, Sum
from .pipeline import Pipeline
from .server import Server
from .signature import Signature
from .stats import Stats, TensorStats

_pid = os.getpid()  # asking the system on every call would cost a tenth of a small exchange


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class Job:
    def __init__(
        self,
        settings: Settings,
        link: WorkerLink,
        on_failure: Callable[[str], None],
        own_server: Callable[[], Server | None] = lambda: None,
    ) -> None:
        """`own_server` gives the one in this process, right after each joining."""
        self.pid = _pid
        self.resumes = self.loads = 0  # how often it was resumed, and loaded a checkpoint
        self._on_failure, self._own_server = on_failure, own_server
        self.before_loading: list[WeakMethod[Callable[[], None]]] = []  # they update declarations
        self._lock = RLock()
        self._rest = RLock()  # held while a checkpoint is saved or loaded
        self._catalog = Catalog(settings)
        self._names: set[str] = set()
        self._announced: set[Spec] = set()
        self._counters: Counter[str] = Counter()
        self._begin(settings, link)

    def resume(self, settings: Settings, link: WorkerLink) -> None:
        with self._lock:
            self._catalog.resume(settings)
            self.resumes += 1
            self._begin(settings, link)

    def _begin(self, settings: Settings, link: WorkerLink) -> None:
        self.place = settings.place
        self.suspended = self.failure_raised = False
        # What front ends need in a checkpoint beside the state. It is the same on every worker.
        self.notes: dict[str, dict[str, float]] = {}
        self._settings, self._server = settings, self._own_server()
        self.backend = settings.backend
        has_servers = self.backend == "ps" and (settings.cluster or self.place.size > 1)
        self._servers = len(link.servers) if has_servers else 0
        self._trusted = bool(settings.secret) or not self._servers
        self._calls: Counter[str] = Counter()
        self.pipeline = Pipeline(link, settings, self._on_failure)

    def check(self) -> None:
        """Raises if this process cannot exchange."""
        if _pid != self.pid:
            raise ConfigError("a forked process cannot exchange; only its parent is in the job")
        if self.suspended:
            raise ConfigError("this worker has suspended its job; call resume() first")
        if self.pipeline.failure is not None:
            self.failure_raised = True
            raise JobError(self.pipeline.failure)

    def fail(self, reason: str) -> NoReturn:
        """Fails the whole job, for a cause that a front end found."""
        self.pipeline.abort(reason)
        self.pipeline.close()
        self.failure_raised = True
        raise JobError(self.pipeline.failure or reason)

    def next_number(self, sequence: str) -> int:
        """Counts from 0 in each job, so that workers who make the same calls get the same names."""
        with self._lock:
            self._counters[sequence] += 1
            return self._counters[sequence] - 1

    def next_call(self, kind: str) -> int:
        """As `next_number`, but from 0 again after `resume`, as for a worker that is new."""
        with self._lock:
            self._calls[kind] += 1
            return self._calls[kind] - 1

    def declare(
        self, name: str, spec: Spec, *, revise: bool = False, size: int | None = None
    ) -> None:
        if not self.suspended:
            self.check()
        with self._lock:
            self._catalog.declare(self._admit(name), spec, revise, size)

    @contextmanager
    def at_rest(self) -> Iterator[Catalog]:
        """Inside, no exchange of a compressed name is under way, and no other thread starts one.
        Other calls go on, or a thread that reports metrics could bring on a deadlock."""
        self.check()
        with self._rest:
            for operation in self.pipeline.unfinished():
                if isinstance(operation, Sum) and operation.signature.layout.spec != PLAIN:
                    operation.outcome.wait()
            yield self._catalog

    @contextmanager
    def own_state(self, names: Container[str], tentative_too: bool) -> Iterator[Catalog]:
        """Waits for this worker's calls on these names, and lets no other begin. It works after
        the job has ended too."""
        with self._rest:
            for operation in self.pipeline.unfinished() if _pid == self.pid else ():
                if operation.signature.name in names and (
                    tentative_too or not operation.history.trial
                ):
                    operation.outcome.wait()
            with self._lock:
                yield self._catalog

    def served_states(self, name: str) -> dict[int, State]:
        """By partition, for those that are summed in this process."""
        number = self.pipeline.number_of(name)
        return self._server.states_of(number) if self._server and number is not None else {}

    def keep(self, names: Iterable[str]) -> None:
        """The results of these names' tentative rounds have been used."""
        with self._lock:
            for name in names:
                self._catalog.keep(name)

    def announce(self, forms: Mapping[str, Form | None]) -> None:
        """Says in one line how these tensors travel, unless all of that has been said."""
        with self._lock:
            specs = {name: self._catalog.foreseen(name, form) for name, form in forms.items()}
            if self._announced:
                news = {spec for spec in specs.values() if spec.lossy} - self._announced
                forms = {name: form for name, form in forms.items() if specs[name] in news}
            self._announced.update(specs.values())
            if forms and self.place.rank == 0:
                log.info(
                    "%s, %s, %s kernels; %s",
                    counted(self.place.size, "worker"),
                    counted(self._servers, "server") if self._servers else "no server",
                    self._catalog.kernels,
                    self._catalog.describe(forms),
                )

    def sum(
        self,
        name: str,
        form: Form,
        average: bool,
        lr: float | None = None,
        priority: int = 0,
        prescale: float = 1.0,
        postscale: float = 1.0,
        *,
        announce: bool = True,
        tentative: bool = False,
    ) -> Sum:
        """An operation to `submit`. The scales apply before the codec and after it.

        A `tentative` round counts only once it is kept. Until then no saved state has any of it,
        and the name's next round takes it back, on the workers and on the servers.
        """
        self.check()
        check_dtype(self._admit(name), form[0])
        rate, priority = checked_rate(name, lr), _integer(name, "priority", priority)
        with self._lock if self._catalog.spec(name) is PLAIN else self._rest, self._lock:
            plan = self._catalog.plan(name, form, bool(average))
            spec = plan.signature.layout.spec
            if announce and spec not in self._announced and (spec.lossy or not self._announced):
                self.announce(dict.fromkeys(self._catalog.declared()) | {name: form})
            scales = prescale, postscale
            operation = Sum(
                plan.signature, plan.partitions, self.place.size, rate, priority, *scales
            )
            if spec.lossy or spec.mu is not None:
                operation.history = self._catalog.next_round(name, tentative)
        return operation

    def broadcast(self, name: str, form: Form, root: int, priority: int = 0) -> Operation:
        """An operation to `submit`."""
        self.check()
        dtype, shape = form
        root = self.checked_root(self._admit(name), root)
        _limits.check_size(name, shape, dtype.itemsize or 1, self._settings.partition_bytes)
        signature = self._signature(name, "broadcast", _plain_dtype(name, dtype), shape, root)
        nbytes = math.prod(shape) * dtype.itemsize
        return Broadcast(signature, nbytes, root == self.place.rank, priority)

    def submit(self, operation: Operation) -> None:
        try:
            self.pipeline.submit(operation)
        except JobError:
            self.failure_raised = True
            raise

    def start(self, operation: Operation, array: Array | DeviceArray) -> None:
        """Submits it, to begin when the array's producer has done its work."""
        if isinstance(array, DeviceArray) and array.ready and not array.ready.done():
            self.submit(operation)
            array.ready.then(partial(_produced, self.pipeline, operation, array))
        else:
            operation.bind(array)
            self.submit(operation)

    def wait(self, operation: Operation) -> None:
        if not operation.outcome.done and _pid != self.pid:
            self.check()
        if (error := operation.outcome.wait()) is not None:
            self.failure_raised |= isinstance(error, JobError)
            raise type(error)(*error.args)

    def allgather(self, array: Array, name: str) -> Array:
        array = np.atleast_1d(array)
        dtype, rest = array.dtype.newbyteorder("="), array.shape[1:]
        signature = self._signature(name, "allgather", _plain_dtype(name, dtype), (-1, *rest))
        rows = self._gather_numbers(signature, len(array))
        row_bytes = math.prod(rest) * dtype.itemsize
        _limits.check_size(name, [sum(rows), row_bytes], 1, self._settings.partition_bytes)
        own = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
        gathered = self._gather(signature, own, [count * row_bytes for count in rows])
        return gathered.view(dtype).reshape(sum(rows), *rest)

    def gather_objects(self, value: Any, name: str, root: int | None = None) -> list[Any]:
        """Every worker's value in rank order, or the root's alone."""
        call = "allgather_object" if root is None else f"broadcast_object from worker {root}"
        senders = range(self.place.size) if root is None else [root]
        signature = self._signature(name, call, "object", ())
        data = objects.dumps(value, self._trusted) if self.place.rank in senders else b""
        lengths = self._gather_numbers(signature, len(data))
        _limits.check_size(name, [sum(lengths)], 1, self._settings.partition_bytes)
        gathered = self._gather(signature, np.frombuffer(data, np.uint8), lengths)
        bounds = list(pairwise([0, *accumulate(lengths)]))
        return [
            objects.loads(gathered[slice(*bounds[rank])].tobytes(), self._trusted, rank)
            for rank in senders
        ]

    def barrier(self) -> None:
        signature = self._signature("barrier()", "barrier", "object", ())
        self._gather(signature, np.empty(0, np.uint8), [0] * self.place.size)

    def stats(self) -> Stats:
        tensors = {
            name: TensorStats(**vars(tally), compression=str(self._catalog.applied(name)))
            for name, tally in self.pipeline.tallies().items()
        }
        return Stats(
            sum(tensor.raw_bytes for tensor in tensors.values()),
            sum(tensor.sent_bytes for tensor in tensors.values()),
            sum(tensor.received_bytes for tensor in tensors.values()) + self.pipeline.receipt_bytes,
            self._servers,
            tensors,
        )

    def checked_root(self, name: str, root: Any) -> int:
        if not 0 <= (rank := _integer(name, "root_rank", root)) < self.place.size:
            raise ConfigError(
                f"{name}: root_rank is {rank}, but the job has {counted(self.place.size, 'worker')}"
            )
        return rank

    def _admit(self, name: str) -> str:
        if not isinstance(name, str) or name not in self._names:
            _limits.check_name(name)
            if len(self._names) >= _limits.NAMES:
                raise ConfigError(
                    f"{name}: the job has reached its limit of {_limits.NAMES:,} names; "
                    "use the same names in every step"
                )
            self._names.add(name)
        return name

    def _signature(
        self, name: str, call: str, dtype: str, shape: tuple[int, ...], root: int | None = None
    ) -> Signature:
        bytes_per_partition = self._settings.partition_bytes
        return Signature(self._admit(name), call, dtype, shape, bytes_per_partition, root=root)

    def _gather(
        self, signature: Signature, own: Array, lengths: list[int], handed_in: bool = True
    ) -> Array:
        self.check()
        operation = Gather(signature, own, lengths, self.place.rank, handed_in)
        self.submit(operation)
        self.wait(operation)
        return operation.gathered

    def _gather_numbers(self, signature: Signature, number: int) -> list[int]:
        own = np.array([number], "<i8").view(np.uint8)
        gathered = self._gather(signature, own, [8] * self.place.size, handed_in=False)
        return [int(each) for each in gathered.view("<i8")]


def _produced(
    pipeline: Pipeline, operation: Operation, array: DeviceArray, error: Error | None
) -> None:
    if error is not None:
        pipeline.abort(f"could not compute {operation.signature.name!r}: {error}")
    elif not operation.outcome.done:
        pipeline.release(operation, array)


def _integer(name: str, argument: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ConfigError(f"{name}: {argument} must be a whole number, not {value!r}") from None


def _plain_dtype(name: str, dtype: np.dtype[Any]) -> str:
    if dtype.hasobject or not dtype.itemsize:
        raise ConfigError(f"{name}: an array of {dtype} needs broadcast_object or allgather_object")
    return str(dtype)
