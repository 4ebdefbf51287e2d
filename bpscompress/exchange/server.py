"""A server's loop: puts the aggregator on a link."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from .._errors import JobError
from .._log import log
from .._settings import Settings
from ..compression.partition import choose_kernels
from ..transport.link import Bytes, ServerLink
from . import wire
from .aggregator import Aggregator, Round
from .tasks import Tasks

_FIRST_REMINDER_SECONDS = 15.0
_LONG_KERNEL = 1 << 20
_SENT_ALONE = 32768  # a result of this size is not copied into a shared message


class Server:
    def __init__(self, link: ServerLink, settings: Settings) -> None:
        self._link, self._timeout = link, settings.timeout
        kernels = choose_kernels(settings.compute.kernels)
        self._aggregator = Aggregator(link.workers, kernels, link.read_rate)
        self._tasks = Tasks(settings.compute.threads, link.wake)
        self._outbox: defaultdict[int, list[Bytes]] = defaultdict(list)
        self._first_reminder = min(_FIRST_REMINDER_SECONDS, settings.peer_timeout)
        self._next_reminder = self._first_reminder
        self._has_own_log = settings.cluster is not None and not settings.launcher

    def run(self) -> None:
        """Returns when all workers have left, and raises `JobError` if the job fails."""
        try:
            next_check = 0.0
            while not self._link.stopped:
                self._turn()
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

    def _turn(self) -> None:
        messages = self._link.poll(0.25)
        complete: list[Round] = []
        for rank, data in messages:
            if not data:
                self._link.send(rank, b"")
                self._aggregator.leave(rank)
                continue
            complete += self._aggregator.receive(rank, data, time.monotonic())
            if len(data) >= wire.ACKNOWLEDGED_BYTES:
                self._outbox[rank].append(wire.header(wire.RECEIPT))
        for finished in complete:
            if finished.cost >= _LONG_KERNEL:
                self._flush()  # so that links and workers are busy while it runs
            reduce = partial(_timed, finished.reduce)
            self._tasks.run(finished.cost, reduce, partial(self._answer, finished))
        self._tasks.run_posted()
        self._flush()

    def _answer(self, finished: Round, outcome: tuple[memoryview, float, float]) -> None:
        entry, began, ended = outcome
        for rank in finished.traced:
            if len(entry) < _SENT_ALONE:
                self._outbox[rank].append(finished.times(rank, began, ended))
            else:
                self._link.send(rank, finished.times(rank, began, ended))
        workers = len(self._link.workers)
        for rank in range(workers):
            if len(share := finished.share(entry, rank, workers)) < _SENT_ALONE:
                self._outbox[rank].append(share)
            else:
                self._link.send(rank, share)

    def _flush(self) -> None:
        for rank, entries in self._outbox.items():
            self._link.send(rank, b"".join(entries))
        self._outbox.clear()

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


def _timed(work: Callable[[], memoryview]) -> tuple[memoryview, float, float]:
    began = time.monotonic()
    return work(), began, time.monotonic()
