"""A scheduler or a server that a worker has started under mpirun or srun.

It ends with the job, but not on the launcher's signals: the workers may need it to save a
checkpoint. Through a pipe it tells its worker why it ended.
"""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from threading import Thread
from types import FrameType

from .._errors import ConfigError, JobError
from ..compression.partition import choose_kernels
from ..exchange.server import Server
from ..settings import Settings, read_settings, with_secret
from ..settings.ancestry import state_of
from ..transport.scheduler import Scheduler
from ..transport.server import Port, ZmqServerLink
from . import heap, roles, signals
from .hosting import DISMISSAL, READY, for_hosted_roles

# If the worker had joined, the scheduler's word on its death comes first.
_GRACE_SECONDS = 1.5


class _Dismissed(BaseException):
    def __repr__(self) -> str:
        return f"{self.args[0]} has gone"


class _Watcher:
    """Ends this process for the deaths that the scheduler cannot see."""

    def __init__(self, settings: Settings, worker: int) -> None:
        self.job_runs: Callable[[], bool] = lambda: False
        self._gone = f"worker {settings.rank_info.rank}, which started it,"
        signal.signal(DISMISSAL, self._dismiss)
        Thread(target=self._watch, args=[worker, settings.launcher_pid], daemon=True).start()

    def _watch(self, worker: int, launcher: int | None) -> None:
        while os.getppid() == worker or self.job_runs():
            if launcher and state_of(launcher) == "Z":
                self._gone = "mpirun"
                break
            time.sleep(0.2)
        time.sleep(_GRACE_SECONDS)
        os.kill(os.getpid(), DISMISSAL)

    def _dismiss(self, _number: int, _frame: FrameType | None) -> None:
        signal.signal(DISMISSAL, signal.SIG_IGN)
        raise _Dismissed(self._gone)


def main(role: str, worker: int, pipe: int, label: str) -> int:
    def tell_worker(text: str) -> None:
        with suppress(OSError):
            os.write(pipe, text.encode(errors="backslashreplace")[:4096])  # so it never blocks

    for each in (*signals.STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(each, signal.SIG_IGN)
    if thaw := signals.on_parents_death(signal.SIGCONT):
        thaw()
    settings = read_settings("worker")
    assert settings.cluster is not None
    cluster = replace(settings.cluster, label=label)
    settings = for_hosted_roles(settings, cluster)
    roles.prepare(settings)
    try:
        watcher = _Watcher(settings, worker)
        settings = with_secret(settings)
        if role == "scheduler":
            scheduler = Scheduler(settings, cluster)
            watcher.job_runs = lambda: scheduler.running
            tell_worker(READY)
            scheduler.run()
        else:
            choose_kernels(settings.compute.kernels)
            link = ZmqServerLink(settings, cluster, Port())
            watcher.job_runs = lambda: True
            Server(link, settings, heap.Trimmer()).run()
    except (ConfigError, JobError) as error:
        tell_worker(f"{error}\n")
        return 2 if isinstance(error, ConfigError) else 1
    except _Dismissed:
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]))
