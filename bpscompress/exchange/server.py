"""A server's loop: puts the aggregator on a link."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from .._errors import JobError
from .._log import log
from ..compression.partition import choose_kernels
from ..compression.state import State
from ..settings import Settings
from ..transport.link import WINDOW_BYTES, Absence, Bytes, Formation, ServerLink
from . import wire
from .aggregator import Aggregator
from .rounds import Round
from .signature import SUM
from .tasks import Tasks

_FIRST_REMINDER_SECONDS = 15.0
# Results wait for each other while less than this has been summed, and while they are shorter than
# the workers' own messages, within these bounds.
_SUMMED_BYTES, _SHORTEST_MESSAGE, _LONGEST_MESSAGE = 24 << 20, 1 << 16, 1 << 20
_COPIED_BELOW = 32768  # into each worker's own message
_OWED_BYTES = WINDOW_BYTES // 2  # receipts for less wait for another message to go with


class Server:
    def __init__(
        self, link: ServerLink, settings: Settings, at_rest: Callable[[], None] | None = None
    ) -> None:
        """`at_rest` is called after each pass of the loop that leaves no push waiting."""
        self._link, self._timeout, self._at_rest = link, settings.timeout, at_rest
        kernels = choose_kernels(settings.compute.kernels)
        self._aggregator = Aggregator(link.workers, kernels, link.read_lr, link.is_elastic)
        self._threads = settings.compute.threads
        self._tasks = Tasks(self._threads, link.wake)
        self._outbox: defaultdict[int, list[Bytes]] = defaultdict(list)
        self._owed: defaultdict[int, list[int]] = defaultdict(list)  # a length for each receipt
        self._for_all: list[Bytes] = []
        self._summed = self._unsent = 0  # since the last flush
        self._message_bytes = _SHORTEST_MESSAGE
        self._first_reminder = min(_FIRST_REMINDER_SECONDS, settings.peer_timeout)
        self._next_reminder = self._first_reminder
        self._has_own_log = settings.cluster is not None and not settings.launcher

    def run(self) -> None:
        """Returns when all workers have left, and raises `JobError` if the job fails."""
        try:
            next_check = 0.0
            while not self._link.stopped:
                self._run_once()
                if self._at_rest and self._aggregator.idle:
                    self._at_rest()
                if (now := time.monotonic()) >= next_check:
                    next_check = now + 0.25
                    self._check_deadline(now)
        except JobError as error:
            raise self._link.fail(str(error)) from None
        except Exception as error:
            raise self._link.fail(f"{self._link.label} failed: {error!r}") from error
        except BaseException as error:
            self._link.fail(f"{self._link.label} was stopped: {error!r}", lost=True)
            raise
        finally:
            self._tasks.stop()
            self._link.close()

    def states_of(self, tensor: int, count: int) -> dict[int, State]:
        """By partition. Any thread may call this."""
        return self._aggregator.states_of(tensor, count)

    def _run_once(self) -> None:
        complete: list[Round] = []
        for event in self._link.poll(0.25):
            if isinstance(event, Formation):
                self._tasks.stop()  # and with it the answers to the earlier one
                self._tasks = Tasks(self._threads, self._link.wake)
                self._aggregator.regroup(*event)
                self._owed.clear()
            elif isinstance(event, Absence):
                complete += self._aggregator.leave(event.rank, time.monotonic())
            elif not event.data:
                self._link.send(event.peer, b"")
                complete += self._aggregator.leave(event.peer, time.monotonic())
            else:
                complete += self._aggregator.receive(event.peer, event.data, time.monotonic())
                if len(event.data) >= wire.ACKNOWLEDGED_BYTES:
                    self._owed[event.peer].append(length := len(event.data))
                    self._message_bytes = min(max(length, _SHORTEST_MESSAGE), _LONGEST_MESSAGE)
        if self._aggregator.replies:
            replies, self._aggregator.replies = self._aggregator.replies, []
            for reply in replies:
                self._link.send(*reply)
        for finished in complete:
            if self._summed + finished.cost > _SUMMED_BYTES:
                self._flush()  # so that links and workers are busy while it runs
            self._summed += finished.cost
            reduce = partial(finished.reduce, self._link.allocate)
            self._tasks.run(finished.cost, reduce, partial(self._answer, finished))
        self._tasks.run_posted()
        self._flush()

    def _answer(self, finished: Round, entry: memoryview) -> None:
        if self._unsent + len(entry) > self._message_bytes:
            self._flush()  # so that a long one need not be copied
        for rank in finished.traced:
            self._outbox[rank].append(finished.times(rank))
        receivers = len(finished.members) - len(finished.carried)
        if finished.signature.call == SUM and receivers == len(self._link.workers):
            self._for_all.append(entry)
        else:
            for rank in finished.members:
                if len(share := finished.share(entry, rank)) < _COPIED_BELOW:
                    self._outbox[rank].append(share)
                    continue
                if rank in finished.traced:  # its times must come first
                    self._link.send(rank, b"".join(self._outbox.pop(rank)))
                self._link.send(rank, share)
        self._unsent += len(entry)
        if self._unsent >= self._message_bytes:
            self._flush()

    def _flush(self) -> None:
        common, self._for_all = self._joined(self._for_all), []
        if 0 < len(common) < _COPIED_BELOW:
            for rank in range(len(self._link.workers)):
                self._outbox[rank].append(common)
        for rank, lengths in list(self._owed.items()):
            if rank in self._outbox or sum(lengths) >= _OWED_BYTES:
                self._outbox[rank].append(wire.header(wire.RECEIPT) * len(self._owed.pop(rank)))
        for rank in list(self._outbox):
            self._link.send(rank, b"".join(self._outbox.pop(rank)))
        if len(common) >= _COPIED_BELOW:
            self._link.send_to_all(common)
        self._summed = self._unsent = 0

    def _joined(self, entries: list[Bytes]) -> Bytes:
        if len(entries) < 2:
            return entries[0] if entries else b""
        rest = whole = self._link.allocate(sum(map(len, entries)))
        for entry in entries:
            rest[: len(entry)], rest = entry, rest[len(entry) :]
        return whole

    def _check_deadline(self, now: float) -> None:
        waited, for_what, waiter = self._aggregator.longest_wait(now)
        if waited > self._timeout:
            raise JobError(f"waited {self._timeout:g} s (BPSCOMPRESS_TIMEOUT) for {for_what}")
        if waited < self._first_reminder:
            self._next_reminder = self._first_reminder
        elif waited >= self._next_reminder:
            self._next_reminder = 2 * waited
            note = f"waited {waited:.0f} s so far for {for_what}"
            log.warning("%s", note)
            if self._has_own_log:  # people read the workers' logs first
                text = note.encode(errors="backslashreplace")
                self._link.send(waiter, wire.header(wire.NOTE, len(text)) + text)
