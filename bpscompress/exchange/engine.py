"""A worker's way into the exchange: checks each call, and makes an operation for the pipeline."""

import math
import operator
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from threading import RLock
from typing import NoReturn

from .. import _limits
from .._errors import ConfigError, Error, JobError
from .._log import counted
from ..compression.dtypes import check_dtype
from ..compression.partition import Array, checked_lr
from ..compression.spec import PLAIN, Spec
from ..compression.state import State, TentativeRound
from ..device.arrays import DeviceArray
from ..settings import Settings
from ..transport.crew import Regrouping
from ..transport.link import Interrupted, WorkerLink
from .announcements import Announcer
from .catalog import Catalog, TensorMetadata
from .encoded import EncodedSum
from .formations import Formations
from .gathers import Gather, Gathers, Value, plain_dtype
from .meetings import Meeting, Meetings
from .members import members_of, prefix_for, prefix_of
from .operations import Broadcast, Operation, Sum
from .pipeline import Pipeline
from .server import Server
from .signature import Signature
from .stats import Stats, Tallies

_pid = os.getpid()  # asking the system on every call would cost a tenth of a small exchange


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class Engine:
    def __init__(
        self,
        settings: Settings,
        link: WorkerLink,
        on_failure: Callable[[str], None],
        server: Server | None = None,
        formations: Formations | None = None,
    ) -> None:
        """`server` is the one in this process, if there is one. A job has `formations` if its
        workers may come and go."""
        self.formations = formations
        self._earlier = Tallies({}, 0)  # of earlier formations
        self.pid = _pid
        self.resumes = 0
        self.surrenders = 0  # how often all workers have given up the calls that not all had made
        self.lock = RLock()  # for the catalog
        self.catalog = Catalog(settings)
        self._rest = RLock()  # held while a front end reads or replaces state
        self._names: set[str] = set()
        self._announcer = Announcer(self.catalog)
        self._counters: Counter[str] = Counter()
        self._begin(settings, link, on_failure, server)

    def resume(
        self,
        settings: Settings,
        link: WorkerLink,
        on_failure: Callable[[str], None],
        server: Server | None,
    ) -> None:
        with self.lock:
            self.catalog.resume(settings)
            self.resumes += 1
            self._names = {name for name in self._names if not prefix_of(name)}
            self._begin(settings, link, on_failure, server)

    def _begin(
        self,
        settings: Settings,
        link: WorkerLink,
        on_failure: Callable[[str], None],
        server: Server | None,
    ) -> None:
        self.rank_info = settings.rank_info
        self.rank, self.size = self.rank_info.rank, self.rank_info.size
        self.suspended = self.failure_raised = False
        self._settings, self._link, self._server = settings, link, server
        self.timeout, self.partition_bytes = settings.timeout, settings.partition_bytes
        self.backend, self.progress, self._on_failure = settings.backend, link.progress, on_failure
        has_servers = self.backend == "ps" and (settings.cluster or self.size > 1)
        self._servers = len(link.servers) if has_servers else 0
        self.trusts_peers = bool(settings.secret) or not self._servers
        self._calls: Counter[str] = Counter()
        self.pipeline = Pipeline(link, settings, on_failure)
        self._cut_short = False  # the last wait was, by an exception
        self._gathers = Gathers(settings, self.trusts_peers, self._run)
        self._uncounted = Gathers(settings, False, self._run_uncounted)
        self._meetings = Meetings(self.pipeline, self._uncounted)

    def regroup(self, asked: Regrouping) -> None:
        """Finishes the calls that it can, and returns once the job's next formation has started.
        The names keep their state."""
        assert self.formations is not None
        old = self.pipeline
        old.close()
        if old.failure is not None and not old.is_interrupted:
            self._raise(JobError(old.failure))
        self.progress.begin_wait()
        try:
            link = self.formations.crew.regroup(asked)
        except JobError as error:
            old.failure, old.is_interrupted, self.failure_raised = str(error), False, True
            raise
        finally:
            self.progress.end_wait()
        with self.lock:
            self._earlier = self._earlier.plus(old.tallies())
            settings = replace(self._settings, rank_info=link.rank_info)
            self._begin(settings, link, self._on_failure, None)

    @property
    def awaits_state(self) -> bool:
        """Whether this worker has joined a running job, and has yet to get the others' state."""
        return self.formations is not None and self.formations.awaits_state

    def serve_groups(self) -> None:
        if self.formations:
            raise ConfigError("a job with a minimum of workers has no groups, since ranks change")
        self._link.serves_groups = True

    def members(self, name: str) -> Sequence[int]:
        return members_of(name, self.size)

    def neighbours(self, name: str) -> Sequence[int]:
        """The members on this host that send one payload between them, with this worker."""
        return host.members(name) if (host := self.pipeline.host) else [self.rank]

    def check(self) -> None:
        """Raises if this process cannot exchange."""
        if _pid != self.pid:
            raise ConfigError("a forked process cannot exchange; only its parent is in the job")
        if self.suspended:
            raise ConfigError("this worker has suspended its job; call resume() first")
        if self.formations:
            if lack := self.formations.lack_of_workers():
                self.fail(f"cannot go on: {lack}")
            if self.pipeline.is_interrupted and self.pipeline.failure:
                if self.formations.goes_alone(is_interrupted=True):
                    return
                self._raise(Interrupted(self.pipeline.failure))
        if self.pipeline.failure is not None:
            self._raise(JobError(self.pipeline.failure))

    def fail(self, reason: str) -> NoReturn:
        """Fails the whole job, for a cause that a front end found."""
        self.pipeline.abort(reason)
        self.pipeline.close()
        self.failure_raised = True
        raise JobError(self.pipeline.failure or reason)

    def next_number(self, sequence: str) -> int:
        """Counts from 0 in each job, so that workers who make the same calls get the same names."""
        with self.lock:
            self._counters[sequence] += 1
            return self._counters[sequence] - 1

    def next_call(self, kind: str) -> int:
        """As `next_number`, but from 0 again after `resume`, as for a worker that is new."""
        with self.lock:
            self._calls[kind] += 1
            return self._calls[kind] - 1

    def restart_unnamed_calls(self) -> None:
        """The workers have made different numbers of those, which are matched by their counts."""
        self._calls.clear()

    def declare(
        self, name: str, spec: Spec, *, revise: bool = False, size: int | None = None
    ) -> None:
        if not (self.suspended or self.pipeline.is_interrupted):
            self.check()
        with self.lock:
            self.catalog.declare(self.admit(name), spec, revise, size)

    def meet(self, kind: str, work: Callable[[Meeting], None]) -> None:
        """Has `work` run on every worker, with no other call under way."""

        def in_step(meeting: Meeting) -> None:
            if meeting.given_up:
                self.surrenders += 1
                self.restart_unnamed_calls()
            work(meeting)

        error = self._meetings.attend(kind, in_step, self._cut_short)
        self._cut_short = False
        self._raise(error)

    def withdraw_unmatched(self, occasion: str) -> None:
        """After an exception, cancels this thread's calls that not every worker has made."""
        self._cut_short = True
        self.meet(occasion, lambda meeting: None)

    @contextmanager
    def own_state(self, names: Container[str], tentative_too: bool) -> Iterator[Catalog]:
        """Waits for this worker's calls on these names, and lets no other begin. It works after
        the job has ended too."""
        with self._rest:
            for operation in self.pipeline.unfinished() if _pid == self.pid else ():
                if isinstance(operation, Sum) and operation.signature.name in names:
                    counts = not operation.trial or operation.trial.kept
                    if operation.has_state and (counts or tentative_too):
                        operation.future.wait()
            with self.lock:
                yield self.catalog

    def served_states(self, name: str, count: int) -> dict[int, State]:
        """By partition, for those that are summed in this process."""
        number = self.pipeline.number_of(name)
        return self._server.states_of(number, count) if self._server and number is not None else {}

    def keep(self, names: Iterable[str]) -> None:
        """The results of these names' tentative rounds have been used."""
        with self.lock:
            for name in names:
                self.catalog.keep(name)

    def try_round(self, name: str, when_kept: Callable[[], None]) -> TentativeRound:
        """For a tentative round whose state an algorithm holds itself."""
        with self.lock:
            return self.catalog.try_round(name, when_kept)

    def extend(self, name: str) -> None:
        """The name's next round builds on its tentative one, and is kept or taken back with it."""
        with self.lock:
            self.catalog.extend(name)

    def announce(self, tensors: Mapping[str, TensorMetadata | None]) -> None:
        """Says in one line how these tensors travel, unless all of that has been said."""
        with self.lock:
            self._announcer.announce(tensors, self._settings, self._servers)

    def sum(
        self,
        name: str,
        metadata: TensorMetadata,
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
        known = len(self._names)
        check_dtype(self.admit(name), metadata[0])
        lr, priority = checked_lr(name, lr), _integer(name, "priority", priority)
        with self.lock if self.catalog.spec(name) is PLAIN else self._rest, self.lock:
            plan = self.catalog.plan(name, metadata, bool(average), len(self._names) > known)
            spec = plan.signature.layout.spec
            if announce and self._announcer.is_news(spec):
                self.announce(dict.fromkeys(self.catalog.declared()) | {name: metadata})
            scales = prescale, postscale
            operation = Sum(
                plan.signature, plan.partitions, len(self.members(name)), lr, priority, *scales
            )
            if spec.lossy or spec.mu is not None:
                self.catalog.next_round(operation, tentative)
        if tentative:
            operation.thread = None
        return operation

    def encoded_signature(self, name: str, metadata: TensorMetadata, spec: Spec) -> Signature:
        """For an average of payloads that the caller makes. The `spec` may differ from the declared
        one if both have a codec, and the servers' residual then carries over."""
        with self._rest, self.lock:
            signature = self.catalog.plan(self.admit(name), metadata, True).signature
        return signature if spec == self.catalog.spec(name) else replace(signature, spec=str(spec))

    def encoded_sum(self, name: str, metadata: TensorMetadata, spec: Spec) -> EncodedSum:
        """An operation with that signature, to fill and `submit`."""
        self.check()
        signature = self.encoded_signature(name, metadata, spec)
        with self._rest, self.lock:
            counters = self.catalog.plan(name, metadata, True).partitions
            return EncodedSum(signature, counters, self.catalog.next_encoded_round(name))

    def check_sum(
        self, name: str, metadata: TensorMetadata, average: bool, lr: float | None
    ) -> None:
        """Raises what `sum` would, but starts no round."""
        check_dtype(self.admit(name), metadata[0])
        checked_lr(name, lr)
        with self._rest, self.lock:
            self.catalog.plan(name, metadata, average)

    def broadcast(
        self, name: str, metadata: TensorMetadata, root: int, priority: int = 0
    ) -> Operation:
        """An operation to `submit`."""
        self.check()
        dtype, shape = metadata
        root = self.checked_root(self.admit(name), root)
        root = self.members(name)[root]
        _limits.check_size(name, shape, dtype.itemsize or 1, self._settings.partition_bytes)
        step = self._settings.partition_bytes
        signature = Signature(name, "broadcast", plain_dtype(name, dtype), shape, step, root=root)
        nbytes = math.prod(shape) * dtype.itemsize
        return Broadcast(signature, nbytes, root == self.rank, priority)

    def submit(self, operation: Operation) -> None:
        if self.formations and self.formations.goes_alone(self.pipeline.is_interrupted):
            self.formations.end_alone(operation)
            return
        try:
            self.pipeline.submit(operation)
        except JobError:
            self.failure_raised = True
            raise

    def start(self, operation: Operation, array: Array | DeviceArray) -> None:
        """Submits it, to begin when the array's producer has done its work."""
        if isinstance(array, DeviceArray) and array.ready and not array.ready.done():
            array.ready.then(partial(_produced, self.pipeline, operation, array))
        else:
            operation.bind(array)
        self.submit(operation)  # last, so that an interrupt leaves no call without its array

    def wait(self, operation: Operation) -> None:
        future = operation.future
        if not future.done:
            if _pid != self.pid:
                self.check()
            self.progress.begin_wait()
            try:
                future.wait()
            except BaseException:
                self._cut_short = True
                raise
            finally:
                self.progress.end_wait()
        self._cut_short = False
        formations = self.formations if isinstance(future.error, Interrupted) else None
        if formations and formations.goes_alone(self.pipeline.is_interrupted):
            formations.end_alone(operation)
        self._raise(future.error)

    def gather(self, array: Array, name: str) -> tuple[Gather, Callable[[], Array]]:
        """An operation to `submit`, and a function that gives its result once it has ended."""
        return self._gathers.of_arrays(array, self.admit(name))

    def allgather(self, array: Array, name: str) -> Array:
        operation, joined = self.gather(array, name)
        self._run(operation)
        return joined()

    def gather_objects(self, value: Value, name: str, root: int | None = None) -> list[Value]:
        """Every worker's value in rank order, or the root's alone."""
        return self._gathers.objects(value, self.admit(name), root)

    def gather_quietly(self, value: Value, name: str) -> list[Value]:
        """For plain data that the statistics leave out."""
        return self._uncounted.objects(value, name)

    def average_on_host(self, name: str, array: Array) -> None:
        """In place, among the name's `neighbours`. None of it leaves the host."""
        own = prefix_for(self.neighbours(name)) + name.removeprefix(prefix_of(name)) + "/host()"
        operation = self.sum(own, (array.dtype, array.shape), True, announce=False)
        operation.stays_on_host, operation.stands_for = True, 0
        self.start(operation, array)
        self.wait(operation)

    def barrier(self, name: str) -> None:
        if not self.awaits_state:  # the others have passed it
            self._gathers.barrier(self.admit(name))

    def stats(self) -> Stats:
        return self._earlier.plus(self.pipeline.tallies()).stats(
            self.catalog.applied, self._servers
        )

    def checked_root(self, name: str, root: int) -> int:
        """It counts among the workers that exchange under that name."""
        rank, size = _integer(name, "root_rank", root), len(self.members(name))
        if not 0 <= rank < size:
            whole = "group" if prefix_of(name) else "job"
            raise ConfigError(
                f"{name}: root_rank is {rank}, but the {whole} has {counted(size, 'worker')}"
            )
        return rank

    def admit(self, name: str) -> str:
        """Raises unless this worker may make calls under that name."""
        if not isinstance(name, str) or name not in self._names:
            if self.rank not in self.members(_limits.check_name(name)):
                raise ConfigError(f"{name}: worker {self.rank} is not a member of that group")
            if len(self._names) >= _limits.NAMES:
                raise ConfigError(
                    f"{name}: the job has reached its limit of {_limits.NAMES:,} names; "
                    "use the same names in every step"
                )
            self._names.add(name)
        return name

    def _run(self, operation: Operation) -> None:
        self.check()
        self.submit(operation)
        self.wait(operation)

    def _run_uncounted(self, operation: Operation) -> None:
        operation.counted = False
        self.pipeline.submit(operation)
        error = operation.future.wait()
        if operation.absent or isinstance(error, Interrupted):  # these count on every worker
            error = error or Interrupted("a worker has dropped out")
            self.pipeline.interrupt(str(error))
        if error:
            self.pipeline.disputes.unread.discard(str(error))
            raise type(error)(*error.args)

    def _raise(self, error: Error | None) -> None:
        if error is not None:
            self.failure_raised |= isinstance(error, JobError)
            self.pipeline.disputes.unread.discard(str(error))
            raise type(error)(*error.args)


def _produced(
    pipeline: Pipeline, operation: Operation, array: DeviceArray, error: Error | None
) -> None:
    if error is not None:
        pipeline.abort(f"could not compute {operation.signature.name!r}: {error}")
    elif not operation.future.done:
        pipeline.release(operation, array)


def _integer(name: str, argument: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ConfigError(f"{name}: {argument} must be a whole number, not {value!r}") from None
