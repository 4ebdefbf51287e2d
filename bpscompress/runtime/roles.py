"""A scheduler, a server or both, as a process of their own."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from threading import Thread
from types import FrameType

from .. import _limits
from .._errors import ConfigError, JobError
from .._log import log, start_logging
from ..compression.partition import choose_kernels
from ..exchange.server import Server
from ..settings import Cluster, Settings, read_settings, served, with_secret
from ..transport import addresses, sockets
from ..transport.scheduler import Scheduler
from ..transport.server import Port, ZmqServerLink
from . import heap
from .signals import Signalled, heeded_signals


def run_scheduler(fd: int | None = None) -> int:
    settings, cluster = _begin("scheduler")
    if cluster.machines == 1 and not settings.launcher:  # only the workers' variables can tell
        log.warning(
            "with DMLC_NUM_WORKER=1, workers use this scheduler only if BYTEPS_FORCE_DISTRIBUTED=1"
        )
    Scheduler(settings, cluster, fd=fd).run()
    return 0


def run_server(address: str | None = None, port: Port | None = None) -> int:
    """With an `address`, it is a further server of `serve`."""
    settings, cluster = _begin("server", address)
    choose_kernels(settings.compute.kernels)
    while True:
        link = ZmqServerLink(settings, cluster, port or Port())
        try:
            Server(link, settings, heap.Trimmer()).run()
            return 0
        except JobError as error:
            if not link.may_come_back:
                raise
            log.warning("%s", error)


def serve(
    where: Cluster, min_workers: int | None, announce: Callable[[Settings, int], None]
) -> int:
    """The scheduler and a server behind one port. `announce` gets its number, once it is open."""
    settings, _ = _begin("scheduler", "localhost:1")
    settings = replace(settings, cluster=where, min_workers=min_workers or settings.min_workers)
    if settings.min_workers > where.workers:
        raise ConfigError(
            f"--min-workers is {settings.min_workers}, but --workers is only {where.workers}"
        )
    choose_kernels(settings.compute.kernels)
    scheduler = Scheduler(settings, where)
    host = {addresses.EVERY: "127.0.0.1", addresses.EVERY_V6: "127.0.0.1"}.get(
        where.host, where.host
    )
    inner = replace(where, host=host, port=scheduler.port)

    def run_own_server() -> None:
        with suppress(JobError):  # the scheduler says why
            link = ZmqServerLink(settings, inner, scheduler.extension)
            Server(link, settings, heap.Trimmer()).run()

    Thread(target=run_own_server, name="bpscompress-server", daemon=True).start()
    announce(settings, scheduler.port)
    scheduler.run()
    return 0


def prepare(settings: Settings) -> None:
    start_logging(settings.log_level)
    sockets.allow_descriptors(2 * _limits.WORKERS)
    heap.share()


def _begin(role: str, served_at: str | None = None) -> tuple[Settings, Cluster]:
    def stop(number: int, _frame: FrameType | None) -> None:
        raise Signalled(number)

    settings = with_secret(
        read_settings(role, served(os.environ, served_at) if served_at else None)
    )
    assert settings.cluster is not None
    prepare(settings)
    for each in heeded_signals():
        signal.signal(each, stop)
    return settings, settings.cluster
