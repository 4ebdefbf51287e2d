"""A scheduler or a server that a worker has started under mpirun or srun.

It ends with the job or with that worker, but not on the launcher's signals: the workers may need
it to save a checkpoint. Its standard output tells the worker why it ended.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from threading import Thread
from types import FrameType

from .._errors import ConfigError, JobError
from .._hosting import DISMISSAL, READY, for_hosted_roles
from .._settings import read_settings
from ..transport.scheduler import Scheduler
from . import roles

# If the worker had joined, the scheduler's word on its death comes first.
_GRACE_SECONDS = 1.5


class _Dismissed(BaseException):
    def __repr__(self) -> str:
        return f"worker {self.args[0]}, which started it, has gone"


def main(role: str, parent: int, label: str) -> int:
    def dismiss(_number: int, _frame: FrameType | None) -> None:
        signal.signal(DISMISSAL, signal.SIG_IGN)
        raise _Dismissed(settings.place.rank)

    settings = read_settings("worker")
    assert settings.cluster is not None
    cluster = replace(settings.cluster, label=label)
    settings = for_hosted_roles(settings, cluster)
    for each in (*roles.STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(each, signal.SIG_IGN)
    signal.signal(DISMISSAL, dismiss)
    Thread(target=_outlive, args=[parent], daemon=True).start()
    roles.prepare(settings)
    try:
        if role == "scheduler":
            scheduler = Scheduler(settings, cluster)
            _tell_worker(READY)
            scheduler.run()
        else:
            roles.serve(settings, cluster)
    except (ConfigError, JobError) as error:
        _tell_worker(f"{error}\n")
        return 2 if isinstance(error, ConfigError) else 1
    except _Dismissed:
        return 1
    return 0


def _tell_worker(text: str) -> None:
    with suppress(OSError):
        os.write(1, text.encode(errors="backslashreplace")[:32768])  # a pipe holds this much


def _outlive(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    time.sleep(_GRACE_SECONDS)
    os.kill(os.getpid(), DISMISSAL)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
