"""A launcher's watch over workers that the job may outlast: reports deaths, and restarts."""

import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from .._errors import JobError
from ..settings import Settings, status
from ..transport.scheduler_client import SchedulerClient
from .processes import Child, Supervisor

_REPORT_SECONDS = 3.0
# Workers get this long after SIGTERM, which is the longest warning that a spot host is given.
_HANDING_IN_SECONDS = 120.0
_GRACE_SECONDS = 10.0


class Tender:
    def __init__(
        self,
        supervisor: Supervisor,
        settings: Settings,
        start: Callable[[int], Child],
        count: int,
        restarts: int,
    ) -> None:
        """`start` takes a local rank."""
        self._supervisor, self._settings, self._start = supervisor, settings, start
        self._restarts, self._restarted = restarts, 0
        self._running = {index: start(index) for index in range(count)}
        self._statuses: list[int] = []  # of those that have ended for good
        self._doomed_at: float | None = None

    def run(self, roles: Sequence[Child]) -> int:
        """Returns the exit status. With `roles`, the whole job runs here."""
        supervisor = self._supervisor
        while self._running and not supervisor.signals:
            supervisor.pump()
            for index in [i for i, child in self._running.items() if child.status is not None]:
                self._bury(index, self._running.pop(index), roles)
            if self._is_doomed(roles):
                break
        if supervisor.signals:
            return self._pass_on(supervisor.signals[0])
        if failed := next((each for each in roles if each.status), None):
            _say(f"the job has failed: {failed.tag} (pid {failed.process.pid}) {failed.ending}")
            return failed.status or 1
        if self._running:
            _say("too few workers are left, and none can be started again")
        # The job has done its work if it has come to its end, with however few workers.
        supervisor.wait(roles[:1], 2 * (0 in self._statuses))
        return 0 if roles and roles[0].status == 0 else next(filter(None, self._statuses), 0)

    def _bury(self, index: int, child: Child, roles: Sequence[Child]) -> None:
        assert child.status is not None
        report = status.read(self._supervisor.folder, index)
        if child.status:
            _say(f"worker {index} of this host (pid {child.process.pid}) {child.ending}")
        if report.status == "joined":
            self._report_death(index, child)
        is_over = any(each.status is not None for each in roles)
        if child.status and self._restarted < self._restarts and not is_over:
            self._restarted += 1
            _say(f"restart {self._restarted} of {self._restarts}")
            self._running[index] = self._start(index)
        else:
            self._statuses.append(child.status)

    def _report_death(self, index: int, child: Child) -> None:
        """Behind a tunnel, the scheduler could not tell it from an outage."""
        settings = replace(self._settings, timeout=_REPORT_SECONDS)
        assert settings.cluster is not None
        with closing(SchedulerClient(settings, settings.cluster)) as client, suppress(JobError):
            client.report_death(f"{settings.launch}/{index}", child.ending)

    def _is_doomed(self, roles: Sequence[Child]) -> bool:
        """Whether the workers would wait in vain. Those that can end by themselves get a moment."""
        is_short = any(self._statuses) and len(self._running) < self._settings.min_workers
        has_finished = 0 in self._statuses
        if not (any(each.status for each in roles) or (roles and is_short and not has_finished)):
            return False
        self._doomed_at = self._doomed_at or time.monotonic()
        return time.monotonic() - self._doomed_at > _GRACE_SECONDS * (
            not any(x.status for x in roles)
        )

    def _pass_on(self, number: int) -> int:
        workers = [*self._running.values()]
        is_warning = number in (signal.SIGTERM, signal.SIGPIPE)
        seconds = _HANDING_IN_SECONDS if is_warning else _GRACE_SECONDS
        self._supervisor.stop(workers, signal.SIGTERM if is_warning else number, seconds)
        has_left_well = number == signal.SIGTERM and all(each.status == 0 for each in workers)
        return 0 if has_left_well else 128 + number


def _say(text: str) -> None:
    print(f"bpscompress: {text}", file=sys.stderr)
