"""How far a worker has come, as it tells the scheduler for `bpscompress status`."""

import time
from collections import deque

_RECENT_REPORTS = 10


class Progress:
    """Several threads write to it. The figures are for people, so no lock is worth its cost."""

    def __init__(self) -> None:
        self.sent_bytes = self.received_bytes = 0
        self.own_steps = 0
        self._earlier_steps = 0  # those that the job took without this worker
        self._job_step: int | None = None
        self._calls = 0
        self._waited, self._waiting_since = 0.0, 0.0
        self._last = 0, 0.0  # its count of steps, and its time without waits, when one last ended
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT_REPORTS)

    @property
    def step(self) -> int:
        return self._job_step or self._earlier_steps + self.own_steps

    def catch_up(self, step: int) -> None:
        self._earlier_steps = step - self.own_steps

    def count_step(self, job_step: int) -> None:
        """For an algorithm that knows of steps."""
        self.own_steps, self._job_step = self.own_steps + 1, job_step
        self._note_step()

    def count_calls(self, calls: int) -> None:
        """Without one, a step is a call on the name that has had most."""
        if self._job_step is None and calls > self._calls:
            self.own_steps += calls - self._calls
            self._note_step()
        self._calls = calls

    def begin_wait(self) -> None:
        self._waiting_since = self._waiting_since or time.monotonic()

    def end_wait(self) -> None:
        self._waited, self._waiting_since = self._waited_until(time.monotonic()), 0.0

    def figures(self) -> dict[str, float]:
        waited = self._waited_until(now := time.monotonic())
        figures = {
            "step": self.step,
            "sent_bytes": self.sent_bytes,
            "received_bytes": self.received_bytes,
            "waited_seconds": round(waited, 3),
        }
        if self._last[0] and self._last not in self._recent:
            self._recent.append(self._last)
        if self._recent and (steps := self.own_steps - self._recent[0][0]) > 0:
            # A step that is still going on counts too, so that a worker that is stuck shows.
            figures["seconds_per_step"] = round((now - waited - self._recent[0][1]) / steps, 6)
        return figures

    def _note_step(self) -> None:
        self._last = self.own_steps, (now := time.monotonic()) - self._waited_until(now)

    def _waited_until(self, now: float) -> float:
        return self._waited + now - (self._waiting_since or now)
