"""The scheduler and the server that a worker starts, in jobs that have no command for them."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Thread

from ._errors import ConfigError, JobError
from ._settings import Cluster, Settings
from .exchange.server import Server
from .transport.link import ServerLink
from .transport.scheduler import Scheduler
from .transport.server import ZmqServerLink

# Tells a hosted process that its worker has gone. Launchers send most other signals to everyone.
DISMISSAL = signal.SIGALRM
READY = "ready\n"


def own_module(module: str, *arguments: str) -> list[str]:
    """A command for a module of this very package, whatever the working directory holds."""
    root = str(Path(__file__).parents[1])
    script = (
        f"import runpy, sys; sys.path[:] = [*filter(None, sys.path), {root!r}]; "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-c", script, *arguments]


def for_hosted_roles(settings: Settings, cluster: Cluster) -> Settings:
    """The workers of one host need no address beyond loopback."""
    return replace(settings, interface=None, node_host=None) if cluster.label else settings


class Hosted:
    def __init__(self) -> None:
        self._threads: list[Thread] = []
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def serve(self, link: ServerLink, settings: Settings) -> None:
        self._thread(Server(link, settings).run)

    def start_threads(self, settings: Settings, cluster: Cluster) -> None:
        inner = for_hosted_roles(settings, cluster)
        self._thread(Scheduler(inner, cluster).run)
        self._thread(lambda: Server(ZmqServerLink(inner, cluster, in_worker=True), inner).run())

    def start_processes(self, settings: Settings, cluster: Cluster) -> None:
        """They serve other hosts too, so they must not wait for this worker's GIL."""
        if settings.place.rank == 0:
            scheduler = self._process("scheduler", cluster)
            # A port that is taken may be another job's, which this worker must not knock at.
            assert scheduler.stdout is not None
            if (said := scheduler.stdout.readline()) != READY:
                scheduler.wait()
                raise ConfigError(said.strip() or "the scheduler of worker 0 did not start")
        if settings.place.local_rank == 0:
            self._process("server", cluster)

    def check(self) -> None:
        """Raises for a server that will never join, which the scheduler cannot know."""
        server = self._processes.get("server")
        if server and server.poll() is not None:
            assert server.stdout is not None
            said = server.stdout.read().strip()
            if server.returncode == 2:
                raise ConfigError(said)
            raise JobError(said or f"the server of this host (pid {server.pid}) died")

    def finish(self, seconds: float) -> None:
        """They end by themselves when the job does. Any that take longer are stopped."""
        deadline = time.monotonic() + seconds
        while self._threads:
            self._threads.pop().join(max(deadline - time.monotonic(), 0))
        while self._processes:
            _, process = self._processes.popitem()
            with process:
                try:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(max(deadline - time.monotonic(), 0))
                    process.send_signal(DISMISSAL)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(1)
                finally:
                    process.kill()

    def _thread(self, role: Callable[[], None]) -> None:
        def run() -> None:
            with suppress(JobError):  # the worker hears of it too
                role()

        self._threads.append(Thread(target=run, name="bpscompress-host", daemon=True))
        self._threads[-1].start()

    def _process(self, role: str, cluster: Cluster) -> "subprocess.Popen[str]":
        self._processes[role] = subprocess.Popen(
            own_module("bpscompress.cli.hosted", role, str(os.getpid()), cluster.label),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # mpirun kills a worker's whole group, and they must clean up
        )
        return self._processes[role]
