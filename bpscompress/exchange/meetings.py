"""Where workers meet before they save or load, wherever each of them was interrupted.

The work is done by a thread of its own, which no signal reaches. The caller only waits, and keeps
saying so. A call that is interrupted before all have met is therefore as if it had not been made,
and one that is interrupted later still runs to its end.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import RLock, Thread, get_ident
from types import FrameType

from .._errors import ConfigError, Error, JobError
from .._log import log
from ..transport.link import Bytes
from . import stalls, threads
from .future import Future
from .gathers import Gathers, Value
from .operations import Operation
from .pipeline import Pipeline

_NAME = "save_state() or load_state()"
_RENEWAL_SECONDS, _LAPSE_SECONDS = 0.05, 0.5
# A signal reaches workers at different moments. Those that have had it wait this many renewals
# before they take another's routine call for the counterpart of theirs,
_ATTEMPTS = 40
# and this long before they count as blocked.
_PATIENCE_SECONDS = 30.0


@dataclass
class Meeting:
    rank: int
    gathers: Gathers
    withdrawn: list[Operation]  # these go back in their queues afterwards
    nested: bool  # the caller may be in the middle of another of our functions
    given_up: bool  # an exception has cut the program short, at any point on each worker

    def gather(self, value: Value) -> list[Value]:
        return self.gathers.objects(value, _NAME)

    def from_rank_0(self, value: Value | None) -> Value:
        (found,) = self.gathers.objects(value, _NAME, 0)
        assert found is not None
        return found

    def send(self, data: Bytes, receiver: int) -> None:
        self.gathers.pass_bytes(data, self.rank, receiver)

    def receive(self, sender: int) -> memoryview:
        return self.gathers.pass_bytes(b"", sender, self.rank)


@dataclass
class _Call:
    kind: str
    work: Callable[[Meeting], None]
    nested: bool  # in a signal's handler
    interrupted: bool  # by an exception, so the calls before it will not be waited for
    thread: int = field(default_factory=get_ident)
    renewed: float = 0.0
    future: Future = field(default_factory=Future)


class Meetings:
    def __init__(self, pipeline: Pipeline, gathers: Gathers) -> None:
        self._pipeline, self._gathers = pipeline, gathers
        self._lock = RLock()
        self._latest: _Call | None = None
        self._bell: SimpleQueue[bool] = SimpleQueue()
        pipeline.ended.then(lambda _: self._bell.put(False))
        # Started now, since a handler at exit may not start one.
        Thread(target=self._serve, name="bpscompress-checkpoints", daemon=True).start()

    def attend(self, kind: str, work: Callable[[Meeting], None], cut_short: bool) -> Error | None:
        """Has `work` run once all workers have come. `cut_short` says that the last wait was."""
        nested = threads.interrupts_something(_outside_of_ours())
        call = _Call(kind, work, nested, not nested and (cut_short or bool(sys.exc_info()[0])))
        with self._lock:
            try:
                while not call.future.done:
                    if self._pipeline.ended.done:
                        return self._pipeline.ended.error
                    if call.nested or call.interrupted:
                        self._pipeline.stall_reporter.patience = _PATIENCE_SECONDS
                    call.renewed, self._latest = time.monotonic(), call
                    self._bell.put(True)
                    call.future.wait(_RENEWAL_SECONDS)
            finally:
                self._latest = None
                self._pipeline.stall_reporter.patience = stalls.PATIENCE_SECONDS
        return call.future.error

    def _serve(self) -> None:
        while self._bell.get():
            try:
                if self._wanted() and (met := self._meet()):
                    self._hold(*met)
            except Error:  # the job has ended, which the caller sees for itself
                return
            except Exception as error:
                log.debug("a checkpoint failed", exc_info=True)
                self._pipeline.abort(f"failed to save or load its state: {error!r}")
                return

    def _wanted(self) -> _Call | None:
        call = self._latest
        waits = call and time.monotonic() - call.renewed < _LAPSE_SECONDS
        return call if call and waits and not call.future.done else None

    def _meet(self) -> tuple[_Call, bool] | None:
        """Returns the call to carry out, and whether the program has given its earlier ones up."""
        self._gathers.barrier(_NAME)
        for _ in range(_ATTEMPTS):
            call = self._wanted()
            word = (call.kind, call.nested, call.interrupted) if call else None
            words = [*filter(None, everyones := self._gathers.objects(word, _NAME))]
            if call is None or None in everyones:
                return None
            if len({(kind, nested or interrupted) for kind, nested, interrupted in words}) == 1:
                break
            time.sleep(_RENEWAL_SECONDS)
        assert call is not None
        kinds, nested, interrupted = zip(*words, strict=True)
        if other := next((rank for rank, kind in enumerate(kinds) if kind != kinds[0]), None):
            text = f"worker 0 called {kinds[0]}, but worker {other} called {kinds[other]}"
            call.future.settle(ConfigError(text))
            return None
        return call, any(interrupted) and not any(nested)

    def _hold(self, call: _Call, given_up: bool) -> None:
        """Does the call's work, with no other call under way on any worker."""
        meeting, problem = (
            Meeting(self._gathers.position(_NAME)[0], self._gathers, [], call.nested, given_up),
            None,
        )
        names = sorted(
            {name for each in meeting.gather(self._pipeline.hold.begin()) for name in each}
        )
        made = meeting.gather(self._pipeline.made(names)) if names else []
        common = {
            name: min(made[rank][index] for rank in self._gathers.members(name))
            for index, name in enumerate(names)
        }
        refused = []
        for operation in self._pipeline.hold.withdraw(common):
            if given_up and operation.thread in (call.thread, None):
                operation.undo()
                refused.append(operation)
            else:
                meeting.withdrawn.append(operation)
        try:
            call.work(meeting)
        except JobError:
            raise
        except Error as error:
            problem = error
        self._pipeline.hold.end(meeting.withdrawn, refused)
        call.future.settle(problem)


def _outside_of_ours() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith("bpscompress."):
        frame = frame.f_back
    return frame
