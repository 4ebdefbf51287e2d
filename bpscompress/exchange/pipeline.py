"""A worker's loop: takes calls from any thread, pushes their partitions and applies the results.

Callers share no lock with the loop, and hand a call over in one step. So an exception may strike
them anywhere, and a signal's handler may wait for the loop wherever it runs.
"""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from threading import Thread

from .._errors import ConfigError, Error, JobError
from .._log import log
from ..compression.partition import Array
from ..device.arrays import DeviceArray
from ..settings import Settings
from ..transport.host import HostLink
from ..transport.link import Departure, Interrupted, Message, PeerLost, WorkerLink
from ..transport.placement import Placement, PlacementRequest
from . import launches, wire, withdrawals
from .channel import Channel, Channels
from .disputes import Disputes
from .future import Future, Waiters
from .holds import Hold
from .host import Host
from .joins import Joins, left_without_joining
from .leaving import Leaving
from .members import members_of
from .operations import Operation, Sum
from .outbound import BATCH_SPAN, Outbound
from .signature import WITH_LAYOUT
from .stalls import StallReporter
from .stats import ByteCounts, Tallies
from .tasks import Tasks
from .timeline import Timeline

# Servers know whom a round waits for, so their timeout gets a head start on ours.
_GRACE_SECONDS = 2.0
_NOBODY: frozenset[int] = frozenset()
_CHECK_SECONDS = 2.0


class Pipeline:
    def __init__(
        self, link: WorkerLink, settings: Settings, on_failure: Callable[[str], None]
    ) -> None:
        self.failure: str | None = None
        self.is_interrupted = False  # by a failure that the job may outlast
        self._receipt_bytes = 0
        self._link, self._settings, self._on_failure = link, settings, on_failure
        self._tasks = Tasks(settings.compute.threads, link.wake)
        self._outbound = Outbound(link, self._tasks, settings.compute.threads)
        trace, own = settings.trace, settings.rank_info
        self._timeline = trace and Timeline.of_job(trace, own.local_rank)
        self.ended = Future()  # its error is the one for a call that comes too late
        self._channels = Channels()
        self._busy = self._channels.busy
        self.stall_reporter = StallReporter(self._channels)
        self._requests: list[PlacementRequest] = []
        self._definitions: defaultdict[int, list[bytes]] = defaultdict(list)
        self._for_devices: list[launches.Part] = []  # results that will share a launch
        self._leaving = Leaving(link, self._channels, self._outbound, self.refuse)
        self.disputes = Disputes(self._outbound, len(link.servers), self._end_call)
        self._joins = Joins(own.size, self._channels, self._tell_first_server)
        self.host: Host | None = None  # if it has other workers that this one sums with first
        self.hold = Hold(self, self._channels, self._outbound)
        self._waiters = Waiters()

        self._unfinished: set[Operation] = set()
        self._submitted: deque[Operation] = deque()
        self._accepting = True

        self._thread = Thread(target=self._run, name="bpscompress-pipeline", daemon=True)
        self._thread.start()

    def submit(self, operation: Operation) -> None:
        if self.failure is not None:
            raise (Interrupted if self.is_interrupted else JobError)(self.failure)
        if not self._accepting and operation.counted:
            raise _too_late(operation)
        self._submitted.append(operation)
        self._link.wake()
        if self.ended.done:  # the loop may have missed it
            operation.future.settle(self.ended.error)

    def release(self, operation: Operation, array: Array | DeviceArray) -> None:
        """Gives a submitted operation the array that it was waiting for."""

        def bind() -> None:
            self.enqueue_submitted()
            operation.bind(array)
            if channel := self._channels.find(operation.signature.name):
                self._advance(channel)

        self._tasks.post(bind)

    def use_host(self, link: HostLink, ranks: Sequence[int]) -> None:
        """Before any call that those workers could share. The pipeline closes the link."""

        def begin(done: Future) -> None:
            parts = self._channels, self._outbound, self._tasks
            self.host = Host(link, ranks, self._settings.rank_info, *parts, self._decode)
            done.settle()

        self.ask(begin)

    def join(self) -> Joins:
        """Has the other workers describe their calls from now on."""
        self._tasks.post(self._joins.join)
        return self._joins

    def start_timeline(self, path: str | os.PathLike[str]) -> None:
        if self._timeline:
            raise ConfigError("a timeline is being recorded already; call stop_timeline() first")
        self._swap_timeline(Timeline.at(path))

    def stop_timeline(self) -> None:
        self._swap_timeline(None)

    def _swap_timeline(self, new: Timeline | None) -> None:
        def swap(done: Future) -> None:
            if self._timeline:
                self._timeline.close()
            self._timeline = new
            done.settle()

        self.ask(swap)

    def tallies(self) -> Tallies:
        return Tallies(self._channels.tallies(), self._receipt_bytes)

    def number_of(self, name: str) -> int | None:
        """What stands for the name on the wire, once it has been placed."""
        channel = self._channels.find(name)
        return channel.tensor if channel and channel.servers else None

    def servers_of(self, name: str) -> list[int]:
        """For each partition that has been placed."""
        channel = self._channels.find(name)
        return channel.servers if channel else []

    def unfinished(self) -> list[Operation]:
        return [*self._submitted.copy(), *self._unfinished.copy()]  # in the order they move

    def made(self, names: list[str]) -> list[int]:
        """The number of calls on each, while further ones are deferred."""
        return list(map(self._channels.made, names))

    def abort(self, reason: str) -> None:
        """Fails the whole job, with `reason` following this worker's name."""

        def fail() -> None:
            raise JobError(f"{self._link.label} {reason}")

        self._tasks.post(fail)

    def interrupt(self, reason: str) -> None:
        """Gives up all calls, so that the workers can regroup. It returns once the loop has."""

        def give_up() -> None:
            raise Interrupted(reason)

        self._tasks.post(give_up)
        self._thread.join()

    def close(self) -> None:
        """Finishes the calls that are under way, and leaves the job."""
        self._accepting = False
        self._tasks.post(partial(setattr, self._leaving, "is_wanted", True))
        self._thread.join()

    def ask(self, action: Callable[[Future], None]) -> None:
        """Has the loop run `action`, and returns once the future that it is given has ended."""
        done = Future()
        self._tasks.post(partial(action, done))
        while not done.done:
            done.wait(0.25)
            if self.ended.error:
                raise type(self.ended.error)(*self.ended.error.args)

    def _run(self) -> None:
        failure = None
        try:
            next_check = next_comparison = 0.0
            while self._leaving.unanswered or self._busy:
                self._run_once()
                if (now := time.monotonic()) >= next_check:
                    next_check = now + 0.25
                    self._check_deadline(now)
                    self._link.progress.count_calls(self._channels.most_calls)
                    self._tell_first_server(self.stall_reporter.look(now, self._leaving.is_wanted))
                    if self._timeline:
                        self._timeline.write_if_due()
                if self.host and now >= next_comparison:
                    next_comparison = now + _CHECK_SECONDS
                    self.host.compare_signatures(now - _CHECK_SECONDS)
            if self.host:
                self.host.link.close(self._settings.timeout)
            self._link.leave()
        except Interrupted as error:
            failure, self.is_interrupted = str(error), True
        except JobError as error:
            cause = self._link.fail(str(error), isinstance(error, PeerLost))
            # If this worker's leaving is what fails the job, its own exit status says more.
            if isinstance(cause, PeerLost) or self._leaving.said_goodbye is None or self._busy:
                failure = str(cause)
        except Exception as error:
            log.debug("the pipeline failed", exc_info=True)
            failure = str(self._link.fail(f"{self._link.label} failed: {error!r}"))
        finally:
            # No kernel may still be writing to an array when its caller gets it back.
            self._tasks.stop()
            if self.host:
                self.host.link.close()
            if failure is not None and not self.is_interrupted:
                self._on_failure(failure)
            self.failure, kind = failure, Interrupted if self.is_interrupted else JobError
            self.ended.settle(
                kind(failure) if failure else ConfigError("shutdown() has been called")
            )
            self._waiters.wake(is_at_rest=True)
            for operation in self.unfinished():
                if not operation.future.done:
                    operation.future.settle(self.ended.error)
            self._link.close()
            if self._timeline:
                self._timeline.close()

    def _run_once(self) -> None:
        can_push = self._outbound.can_push
        events = self._link.poll(0 if can_push or self._waiters else 0.25)
        for event in events:
            if isinstance(event, Placement):
                self._placed(event)
            elif isinstance(event, Departure):
                self._leaving.departed = event.worker
            else:
                self._receive(event)
        if self._for_devices:
            parts, self._for_devices = self._for_devices, []
            self._tasks.run(BATCH_SPAN, partial(launches.decode, parts), self._all_decoded)
        self._tasks.run_posted()
        self.enqueue_submitted()
        if self._requests:
            self._link.place(self._requests)
            self._requests = []
        while self._definitions:
            server, definitions = self._definitions.popitem()
            self._outbound.send(server, b"".join(definitions))
        if self.disputes.reasons:
            self.disputes.advance()
        if self._joins.is_standing_by and self._leaving.departed:
            raise JobError(left_without_joining(self._leaving.departed))
        self._link.busy = bool(self._busy) or self._joins.is_standing_by
        self._outbound.push_some()
        self.hold.advance()
        self._leaving.advance(self.host, is_in_meeting=self.hold.deferred is not None)
        self._waiters.wake(is_at_rest=not (self._busy and (events or can_push)))

    def refuse(self, operations: list[Operation]) -> None:
        self._unfinished.difference_update(operations)
        withdrawals.refuse(operations)

    def _tell_first_server(self, entry: bytes | None) -> None:
        if entry and self._leaving.said_goodbye is None:
            self._outbound.send(0, entry)

    def enqueue_submitted(self) -> None:
        while self._submitted:
            self._unfinished.add(operation := self._submitted[0])
            self._submitted.popleft()
            if self._leaving.begins_no_more:
                self._unfinished.remove(operation)
                operation.future.settle(_too_late(operation))
            elif self.hold.deferred is not None and operation.counted:
                self.hold.deferred.append(operation)
            else:
                self.enqueue(operation)

    def enqueue(self, operation: Operation) -> None:
        self._advance(self._channels.append(operation, time.monotonic()))

    def _advance(self, channel: Channel) -> None:
        """Begins the first call in the queue, once it has its servers and its array."""
        if (
            not channel.queue
            or channel.results_due
            or channel.placing
            or self._leaving.begins_no_more
        ):
            return
        operation = channel.queue[0]
        if operation.count > len(channel.servers):
            costs = [operation.load(index) for index in range(operation.count)]
            recurring = operation.signature.call in WITH_LAYOUT
            self._requests.append(PlacementRequest(channel.name, costs, recurring))
            channel.placing = True
        elif operation.ready:
            self._begin(channel, operation)

    def _placed(self, placement: Placement) -> None:
        channel = self._channels.find(placement.name)
        assert channel is not None
        channel.tensor, channel.servers = placement.tensor, placement.servers
        channel.placing, self._channels.by_tensor[placement.tensor] = False, channel
        self._advance(channel)

    def _begin(self, channel: Channel, operation: Operation) -> None:
        relay = channel.relay = self.host.relay_for(channel) if self.host else None
        operation.begin()
        channel.since = time.monotonic()
        channel.results_due = channel.results_unheard = operation.count - operation.first
        channel.current = operation
        channel.tally = (operation.counted and channel.counts) or ByteCounts()
        channel.tally.raw_bytes += operation.raw_bytes
        channel.lr, channel.lr_readers = None, _NOBODY
        if operation.lr is not None and self._leads(channel.name):
            channel.lr = operation.lr
            channel.lr_readers = self._link.publish_lr(channel.tensor, channel.sequence, channel.lr)
        channel.marks = None
        if self._joins.joined:
            self._joins.describe(channel)
        if self.host and relay and relay.stays_on_host:
            channel.results_unheard = 0
            self.host.begin(channel, relay)
            return
        if self._timeline and isinstance(operation, Sum):
            channel.marks = self._timeline.begin(channel.name, channel.servers[: operation.count])
        signature = operation.signature
        for server in channel.servers[operation.first : operation.count]:
            known = channel.defined.get(server)
            if known is signature:
                continue
            channel.defined[server] = signature
            if known != signature:
                body = signature.encoded
                self._tell(
                    server, channel, wire.header(wire.DEFINE, len(body), channel.tensor) + body
                )
        for index, record in (operation.restores or {}).items():
            header = wire.header(wire.RESTORE, len(record), channel.tensor, index)
            self._outbound.send(channel.servers[index], header + record)
        if self.host and relay:
            self.host.begin(channel, relay)
        else:
            self._outbound.add(channel, operation.first, operation.count)

    def _leads(self, name: str) -> bool:
        """Whether this may be the worker whose learning rate the servers go by."""
        own = self._settings.rank_info
        return self._link.is_elastic or own.rank == members_of(name, own.size)[0]

    def _tell(self, server: int, channel: Channel, entry: bytes) -> None:
        self._definitions[server].append(entry)
        channel.tally.sent_bytes += len(entry)

    def _receive(self, message: Message) -> None:
        if not message.data:
            self._leaving.unanswered.discard(message.peer)
        for entry in wire.entries(message.data):
            if entry.kind == wire.RECEIPT:
                self._receipt_bytes += wire.HEADER_BYTES
                self._outbound.acknowledge(message.peer)
                continue
            if entry.kind not in (wire.RESULT, wire.TIMES):
                self._hear(entry)
                continue
            channel = self._channels.by_tensor.get(entry.tensor)
            if channel is None or not channel.results_due or entry.sequence != channel.sequence:
                raise JobError(f"{self._link.servers[message.peer]} sent a result that is not due")
            if self.disputes.reasons and channel in self.disputes.reasons:
                continue
            channel.tally.received_bytes += wire.HEADER_BYTES + len(entry.body)
            index = entry.partition
            if channel.marks:
                if entry.kind == wire.TIMES:
                    channel.marks[index].at_server = wire.MOMENTS.unpack(entry.body)
                    continue
                channel.marks[index].received = time.monotonic()
            channel.results_unheard -= 1
            if self.host and channel.relay:
                self.host.take_result(channel, index, entry.body)
            else:
                self._decode(channel, index, entry.body, entry.flags)

    def _decode(self, channel: Channel, index: int, payload: memoryview, flags: int = 0) -> None:
        operation = channel.current
        if operation.on_device:
            self._for_devices.append(launches.Part(channel, index, payload))
        elif channel.marks or self._tasks.has_threads:
            decode = partial(operation.decode, index, payload, flags)
            if channel.marks:
                decode = partial(channel.marks[index].time, "decode", decode)
            self._tasks.run(operation.cost(index), decode, partial(self._decoded, channel))
        else:
            operation.decode(index, payload, flags)
            self._decoded(channel)

    def _hear(self, entry: wire.Entry) -> None:
        if entry.kind == wire.NOTE:
            log.warning("%s", str(entry.body, errors="replace"))
        elif entry.kind == wire.QUESTION:
            answer = self.stall_reporter.answer(
                entry.body, time.monotonic(), self._leaving.is_wanted
            )
            self._tell_first_server(answer)
        elif entry.kind in (wire.DISPUTED, wire.RETRACTED):
            self.disputes.hear(self._channels.by_tensor[entry.tensor], entry)
        elif entry.kind in (wire.JOINED, wire.BEGUN):
            self._joins.hear(entry)
        elif entry.kind == wire.DROPPED:
            self._leaving.dropped.add((entry.tensor, entry.sequence))
        elif entry.kind == wire.RETURNED and self.hold.withdrawal:
            self.hold.withdrawal.returned(self._channels.by_tensor[entry.tensor], entry)
        else:
            raise JobError(f"a server sent {self._link.label} a message that makes no sense")

    def _all_decoded(self, channels: list[Channel]) -> None:
        for channel in channels:
            self._decoded(channel)

    def _decoded(self, channel: Channel, _: None = None) -> None:
        channel.since = time.monotonic()
        channel.results_due -= 1
        if not channel.results_due:
            self._end_call(channel)

    def _end_call(self, channel: Channel, problem: Error | None = None) -> None:
        operation, channel.results_due = channel.current, 0
        del channel.current  # it holds the caller's array
        if self.host and (channel.relay or problem):
            self.host.end(channel)
        channel.sequence = (channel.sequence + 1) % 2**32
        try:
            if not problem and operation.continues:
                operation.prepare_next_round()
                self._advance(channel)
                return
            if not problem:
                operation.end()
        except Error as error:
            problem = error
        channel.queue.popleft()
        self._unfinished.remove(operation)
        self._waiters.settle(operation.future, problem)
        if channel.queue:
            self._advance(channel)
            return
        self._busy.remove(channel)
        if channel.made == 1 and operation.counted and not operation.has_state:
            self._retire(self._channels.used_once(channel))

    def _retire(self, channel: Channel | None) -> None:
        if channel and not self._leaving.is_wanted:
            for server in channel.defined:
                count = len(channel.servers)
                self._tell(server, channel, wire.header(wire.FORGET, 0, channel.tensor, count))
            self._channels.retire(channel)

    def _check_deadline(self, now: float) -> None:
        timeout = self._settings.timeout
        for channel in self._busy:
            if now - channel.since > timeout + _GRACE_SECONDS:
                raise JobError(
                    f"{self._link.label} waited {timeout:g} s (BPSCOMPRESS_TIMEOUT) for "
                    f"{channel.name!r} in round {channel.sequence}"
                )
        self._leaving.check_deadline(now, timeout)


def _too_late(operation: Operation) -> Error:
    return ConfigError(f"{operation.signature.name}: shutdown() has been called")
