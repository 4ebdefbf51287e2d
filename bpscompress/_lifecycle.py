"""This process's job: joining it, finding it, and leaving it, at the latest when Python exits."""

import atexit
import ctypes
import functools
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from threading import RLock, Thread
from types import TracebackType

import zmq

from . import _standing
from ._errors import ConfigError, JobError, suggest
from ._log import log, start_logging
from ._settings import Cluster, Settings, read_settings
from .compression.partition import choose_kernels
from .exchange.job import Job
from .exchange.server import Server
from .exchange.timeline import prepare_folder
from .transport import addresses
from .transport.link import WorkerLink
from .transport.local import LocalWorkerLink
from .transport.scheduler import Scheduler
from .transport.server import ZmqServerLink
from .transport.worker import ZmqWorkerLink

_lock = RLock()
_job: Job | None = None
_settings: Settings | None = None
_crashed = False  # the job's failure is this process's own fault
_hosted: list[Thread] = []  # the scheduler and server that run inside this process


def current() -> Job:
    if _job is None:
        raise ConfigError("there is no job; call init() first")
    return _job


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not followed."""
    return _job is not None


def init(backend: str | None = None) -> None:
    """Joins the job that the environment describes, or starts a job of one.

    Returns once every worker and server has joined. Calling it again does nothing.
    """
    global _job, _settings, _crashed
    if backend == "torch":
        raise ConfigError("the 'torch' backend is not in this release")
    if backend not in (None, "ps"):
        raise ConfigError(f"unknown backend {backend!r}; {suggest(str(backend), ['ps'])}")
    with _lock:
        if _job is not None:
            return
        settings = _settings = read_settings("worker")
        start_logging(settings.log_level)
        choose_kernels(settings.compute.kernels)
        if settings.trace:
            prepare_folder(settings.trace, settings.place.local_rank)  # fails before we join
        _crashed = False
        _report("joined")
        try:
            _job = Job(settings, _connect(settings), _heard_of_failure)
        except JobError:
            _heard_of_failure()
            raise
        leave_first_at_exit()
        _watch_for_crashes()


def shutdown() -> None:
    """Finishes the exchanges that are under way, and leaves the job. `init` may follow again.

    Raises `JobError` if the job has failed and no call has said so yet.
    """
    global _job
    with _lock:
        job, _job = _job, None
        if job is None or job.pid != os.getpid():
            return
        assert _settings is not None
        job.pipeline.close()
        while _hosted:
            _hosted.pop().join(_settings.timeout)
        if job.pipeline.failure is None or _crashed:
            _report("left")
        elif not job.failure_raised:
            raise JobError(job.pipeline.failure)


def leave_first_at_exit() -> None:
    """Exit handlers run last to first, and ours must run while the framework still works."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def _connect(settings: Settings) -> WorkerLink:
    if settings.cluster:
        return ZmqWorkerLink(settings, settings.cluster)
    if settings.place.size == 1:
        link = LocalWorkerLink()
        _host(Server(link.server, settings).run)
        return link
    # The workers of one machine, started by hand: the first of them hosts the other roles.
    cluster, endpoint = Cluster("localhost", 0, 1, 1), addresses.rendezvous(settings.job_label)
    if settings.place.rank == 0:
        inner = replace(settings, interface=None, node_host=None)
        try:
            _host(Scheduler(inner, cluster, endpoint).run)
        except zmq.ZMQError as error:
            raise ConfigError(
                f"worker 0 cannot host its machine's job ({error}). If another job runs here, "
                "give this one another DMLC_PS_ROOT_PORT, or start it with `bpslaunch`"
            ) from None
        _host(lambda: Server(ZmqServerLink(inner, cluster, endpoint), inner).run())
    return ZmqWorkerLink(settings, cluster, endpoint)


def _host(role: Callable[[], None]) -> None:
    def run() -> None:
        with suppress(JobError):  # the worker hears of it too
            role()

    _hosted.append(Thread(target=run, name="bpscompress-host", daemon=True))
    _hosted[-1].start()


def _report(standing: _standing.Standing) -> None:
    assert _settings is not None
    _standing.report(_settings.job_folder, _settings.place.rank, standing)


def _heard_of_failure() -> None:
    if not _crashed:
        _report("victim")


@functools.cache
def _watch_for_crashes() -> None:
    """Peers hear of an uncaught exception at once: another thread may put the exit off for ever."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        global _crashed
        try:
            previous(kind, error, trace)
        finally:
            if _job and _job.pid == os.getpid() and not hasattr(sys, "ps1"):
                _job.failure_raised = True  # the exit status says enough
                if _job.pipeline.failure is None:
                    _crashed = True
                    text = traceback.format_exception_only(error)[-1].strip()
                    _job.pipeline.abort(f"stopped with {text[:500]}")

    sys.excepthook = hook


def _at_exit() -> None:
    try:
        shutdown()
    except JobError as failure:
        log.critical("JobError: %s", failure)
        # Nobody asked for the result, and Python's exit handlers cannot set the status. C's run
        # after Python has finished its other handlers and closed its files.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
