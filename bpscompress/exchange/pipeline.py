"""A worker's loop: takes calls from any thread, pushes their partitions and applies the results."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from threading import Lock, Thread

from .._errors import ConfigError, Error, JobError
from .._log import log
from .._settings import Settings
from ..compression.partition import Array
from ..device.arrays import DeviceArray
from ..transport.link import Departure, Message, PeerLost, WorkerLink
from ..transport.placement import Placement, PlacementRequest
from . import launches, wire
from .aggregator import left_early
from .channel import Channel
from .operations import Operation, Sum
from .outbound import BATCH_BYTES, Outbound
from .signature import WITH_LAYOUT
from .stats import Tally
from .tasks import Tasks
from .timeline import Timeline

# Servers know whom a round waits for, so their timeout gets a head start on ours.
_GRACE_SECONDS = 2.0
_NOBODY: frozenset[int] = frozenset()


class Pipeline:
    def __init__(
        self, link: WorkerLink, settings: Settings, on_failure: Callable[[str], None]
    ) -> None:
        self.failure: str | None = None
        self.receipt_bytes = 0
        self._link, self._settings, self._on_failure = link, settings, on_failure
        self._tasks = Tasks(settings.compute.threads, link.wake)
        self._outbound = Outbound(link, self._tasks, settings.compute.threads)
        self._timeline = settings.trace and Timeline(settings.trace, settings.place.local_rank)
        self._channels: dict[str, Channel] = {}
        self._by_tensor: dict[int, Channel] = {}
        self._busy: set[Channel] = set()
        self._requests: list[PlacementRequest] = []
        self._definitions: defaultdict[int, list[bytes]] = defaultdict(list)
        self._for_devices: list[launches.Part] = []  # this turn's results, which share a launch
        self._leaving = False
        self._departed: str | None = None  # a worker whose server has gone with it
        self._said_goodbye: float | None = None  # when
        self._unanswered = set(range(len(link.servers)))  # the servers that have yet to reply to it

        self._lock = Lock()  # for these three and `failure`, so that no call is left unanswered
        self._unfinished: set[Operation] = set()
        self._submitted: deque[Operation] = deque()
        self._accepting = True

        self._thread = Thread(target=self._run, name="bpscompress-pipeline", daemon=True)
        self._thread.start()

    def submit(self, operation: Operation) -> None:
        with self._lock:
            if self.failure is not None:
                raise JobError(self.failure)
            if not self._accepting:
                raise ConfigError(f"{operation.signature.name}: shutdown() has been called")
            self._unfinished.add(operation)
            self._submitted.append(operation)
        self._link.wake()

    def release(self, operation: Operation, array: Array | DeviceArray) -> None:
        """Gives a submitted operation the array that it was waiting for."""

        def bind() -> None:
            self._enqueue_submitted()
            operation.bind(array)
            self._advance(self._channels[operation.signature.name])

        self._tasks.post(bind)

    def tallies(self) -> dict[str, Tally]:
        channels = self._channels.copy().items()
        return {name: channel.counts for name, channel in channels if channel.counts}

    def number_of(self, name: str) -> int | None:
        """What stands for the name on the wire, once it has been placed."""
        channel = self._channels.get(name)
        return channel.tensor if channel and channel.servers else None

    def unfinished(self) -> list[Operation]:
        with self._lock:
            return list(self._unfinished)

    def abort(self, reason: str) -> None:
        """Fails the whole job, with `reason` following this worker's name."""

        def fail() -> None:
            raise JobError(f"{self._link.label} {reason}")

        self._tasks.post(fail)

    def close(self) -> None:
        """Finishes the calls that are under way, and leaves the job."""
        with self._lock:
            self._accepting = False
            self._tasks.post(partial(setattr, self, "_leaving", True))
        self._thread.join()

    def _run(self) -> None:
        failure = None
        try:
            next_check = 0.0
            while self._unanswered or self._busy:
                self._turn()
                if (now := time.monotonic()) >= next_check:
                    next_check = now + 0.25
                    self._check_deadline(now)
                    if self._timeline:
                        self._timeline.write_if_due()
            self._link.leave()
        except JobError as error:
            cause = self._link.fail(str(error), isinstance(error, PeerLost))
            # If this worker's leaving is what fails the job, its own exit status says more.
            if isinstance(cause, PeerLost) or self._said_goodbye is None or self._busy:
                failure = str(cause)
        except Exception as error:
            log.debug("the pipeline failed", exc_info=True)
            failure = str(self._link.fail(f"{self._link.label} failed: {error!r}"))
        finally:
            # No kernel may still be writing to an array when its caller gets it back.
            self._tasks.stop()
            if failure is not None:
                self._on_failure(failure)
            with self._lock:
                self.failure = failure
            for operation in self._unfinished:
                operation.outcome.settle(JobError(failure))
            self._link.close()
            if self._timeline:
                self._timeline.close()

    def _turn(self) -> None:
        for event in self._link.poll(0 if self._outbound.can_push else 0.25):
            if isinstance(event, Placement):
                self._placed(event)
            elif isinstance(event, Departure):
                self._departed = event.worker
            else:
                self._receive(event)
        if self._for_devices:
            parts, self._for_devices = self._for_devices, []
            self._tasks.run(BATCH_BYTES, partial(launches.decode, parts), self._all_decoded)
        self._tasks.run_posted()
        self._enqueue_submitted()
        if self._requests:
            self._link.place(self._requests)
            self._requests = []
        while self._definitions:
            server, definitions = self._definitions.popitem()
            self._outbound.send(server, b"".join(definitions))
        self._link.busy = bool(self._busy)
        self._outbound.push_some()
        if self._leaving and self._said_goodbye is None and self._all_pushed():
            # Said before the results are back, so that a server can tell a round that never ends.
            self._said_goodbye = time.monotonic()
            for server in range(len(self._link.servers)):
                self._link.send(server, b"")
        if self._departed:
            self._go_on_without_servers()

    def _go_on_without_servers(self) -> None:
        for channel in self._busy:
            if channel.results_unheard or channel.placing:
                raise JobError(left_early(str(self._departed), channel.name, channel.turn))
        if self._said_goodbye is not None:
            self._unanswered.clear()

    def _all_pushed(self) -> bool:
        return self._outbound.idle and all(
            channel.results_due and len(channel.line) == 1 for channel in self._busy
        )

    def _enqueue_submitted(self) -> None:
        while self._submitted:
            self._enqueue(self._submitted.popleft())

    def _enqueue(self, operation: Operation) -> None:
        name = operation.signature.name
        if (channel := self._channels.get(name)) is None:
            channel = self._channels[name] = Channel(name)
        if not channel.line:
            channel.since = time.monotonic()
        if operation.counted and channel.counts is None:
            channel.counts = Tally()
        channel.line.append(operation)
        self._busy.add(channel)
        self._advance(channel)

    def _advance(self, channel: Channel) -> None:
        """Begins the first call in line, once it has its servers and its array."""
        if not channel.line or channel.results_due or channel.placing:
            return
        operation = channel.line[0]
        if operation.count > len(channel.servers):
            costs = [operation.load(index) for index in range(operation.count)]
            recurring = operation.signature.call in WITH_LAYOUT
            self._requests.append(PlacementRequest(channel.name, costs, recurring))
            channel.placing = True
        elif operation.ready:
            self._begin(channel, operation)

    def _placed(self, placement: Placement) -> None:
        channel = self._by_tensor[placement.tensor] = self._channels[placement.name]
        channel.tensor, channel.servers, channel.placing = (
            placement.tensor,
            placement.servers,
            False,
        )
        self._advance(channel)

    def _begin(self, channel: Channel, operation: Operation) -> None:
        operation.begin()
        channel.since, channel.results_due = time.monotonic(), operation.count
        channel.results_unheard = operation.count
        channel.current = operation
        channel.tally = (operation.counted and channel.counts) or Tally()
        channel.tally.raw_bytes += operation.raw_bytes
        channel.rate, channel.rate_readers = None, _NOBODY
        if operation.rate is not None and self._settings.place.rank == 0:
            channel.rate = operation.rate
            channel.rate_readers = self._link.publish_rate(
                channel.tensor, channel.turn, channel.rate
            )
        channel.marks = None
        if self._timeline and isinstance(operation, Sum):
            channel.marks = self._timeline.begin(channel.name, channel.servers[: operation.count])
        signature = operation.signature
        for server in channel.servers[: operation.count]:
            known = channel.defined.get(server)
            if known is signature:
                continue
            channel.defined[server] = signature
            if known != signature:
                header = wire.header(wire.DEFINE, len(signature.encoded), channel.tensor)
                self._definitions[server].append(header + signature.encoded)
                channel.tally.sent_bytes += len(header) + len(signature.encoded)
        for index, record in (operation.history.restores or {}).items():
            header = wire.header(wire.RESTORE, len(record), channel.tensor, index)
            self._outbound.send(channel.servers[index], header + record)
        self._outbound.add(channel)

    def _receive(self, message: Message) -> None:
        if not message.data:
            self._unanswered.discard(message.peer)
        for entry in wire.entries(message.data):
            if entry.kind == wire.NOTE:
                log.warning("%s", str(entry.body, errors="replace"))
                continue
            if entry.kind == wire.RECEIPT:
                self.receipt_bytes += wire.HEADER_BYTES
                self._outbound.acknowledge(message.peer)
                continue
            channel = self._by_tensor.get(entry.tensor)
            if channel is None or not channel.results_due or entry.turn != channel.turn:
                raise JobError(f"{self._link.servers[message.peer]} sent a result that is not due")
            channel.tally.received_bytes += wire.HEADER_BYTES + len(entry.body)
            operation, index = channel.current, entry.partition
            if channel.marks:
                if entry.kind == wire.TIMES:
                    channel.marks[index].at_server = wire.MOMENTS.unpack(entry.body)
                    continue
                channel.marks[index].received = time.monotonic()
            channel.results_unheard -= 1
            if operation.on_device:
                self._for_devices.append(launches.Part(channel, index, entry.body))
            elif channel.marks or self._tasks.has_threads:
                decode = partial(operation.decode, index, entry.body, entry.flags)
                if channel.marks:
                    decode = partial(channel.marks[index].time, "decode", decode)
                self._tasks.run(operation.cost(index), decode, partial(self._decoded, channel))
            else:
                operation.decode(index, entry.body, entry.flags)
                self._decoded(channel)

    def _all_decoded(self, channels: list[Channel]) -> None:
        for channel in channels:
            self._decoded(channel)

    def _decoded(self, channel: Channel, _: None = None) -> None:
        channel.since = time.monotonic()
        channel.results_due -= 1
        if channel.results_due:
            return
        operation = channel.line.popleft()
        del channel.current  # it holds the caller's array
        channel.turn = (channel.turn + 1) % 2**32
        problem = None
        try:
            operation.end()
        except Error as error:
            problem = error
        self._unfinished.remove(operation)
        operation.outcome.settle(problem)
        if channel.line:
            self._advance(channel)
        else:
            self._busy.remove(channel)

    def _check_deadline(self, now: float) -> None:
        timeout = self._settings.timeout
        for channel in self._busy:
            if now - channel.since > timeout + _GRACE_SECONDS:
                raise JobError(
                    f"{self._link.label} waited {timeout:g} s (BPSCOMPRESS_TIMEOUT) for "
                    f"{channel.name!r} in round {channel.turn}"
                )
        if self._unanswered and not self._busy and now - (self._said_goodbye or now) > timeout:
            raise PeerLost(
                f"{self._link.label} waited {timeout:g} s (BPSCOMPRESS_TIMEOUT) to take its leave "
                f"of {self._link.servers[min(self._unanswered)]}"
            )
