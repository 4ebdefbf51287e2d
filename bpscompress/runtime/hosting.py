"""The scheduler and the server that a worker starts, in jobs that have no command for them."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Thread

from .._errors import ConfigError, JobError
from .._log import log
from ..exchange.server import Server
from ..settings import Cluster, Settings
from ..settings.ancestry import state_of
from ..transport.scheduler import Scheduler
from ..transport.server import ZmqServerLink

# Tells a hosted process that its worker has gone. Launchers send most other signals to everyone.
DISMISSAL = signal.SIGALRM
READY = "ready\n"
ENDING_SECONDS = 2.5  # what they get once the job has failed

_REMINDER_SECONDS = 15.0


def own_module(module: str, *arguments: str) -> list[str]:
    """A command for a module of this very package, whatever the working directory holds."""
    root = str(Path(__file__).parents[2])
    script = (
        f"import runpy, sys; sys.path[:] = [*filter(None, sys.path), {root!r}]; "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-c", script, *arguments]


def for_hosted_roles(settings: Settings, cluster: Cluster) -> Settings:
    """The workers of one host need no address beyond loopback."""
    return replace(settings, interface=None, node_host=None) if cluster.label else settings


class _Process:
    def __init__(self, role: str, cluster: Cluster, environ: Mapping[str, str] | None) -> None:
        reading, writing = os.pipe()
        self.pipe = open(reading, encoding="utf-8", errors="replace")  # noqa: SIM115
        arguments = role, str(os.getpid()), str(writing), cluster.label
        try:
            self.process = subprocess.Popen(
                own_module("bpscompress.runtime.hosted", *arguments),
                stdin=subprocess.DEVNULL,
                env=environ,
                pass_fds=[writing],
                start_new_session=True,  # mpirun kills a worker's whole group, and it must clean up
            )
        finally:
            os.close(writing)

    def stop(self) -> None:
        with self.pipe, self.process:
            try:
                self.process.send_signal(DISMISSAL)
                self.process.send_signal(signal.SIGCONT)
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(1)
            finally:
                self.process.kill()


class Threads:
    """The roles that run inside a worker's own process."""

    def __init__(self) -> None:
        self._threads: list[Thread] = []

    def start(self, role: Callable[[], None]) -> None:
        def run() -> None:
            with suppress(JobError):  # the worker hears of it too
                role()

        self._threads.append(Thread(target=run, name="bpscompress-host", daemon=True))
        self._threads[-1].start()

    def start_roles(self, settings: Settings, cluster: Cluster) -> None:
        inner = for_hosted_roles(settings, cluster)
        self.start(Scheduler(inner, cluster).run)
        self.start(lambda: Server(ZmqServerLink(inner, cluster, None), inner).run())

    def join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._threads:
            self._threads.pop().join(max(deadline - time.monotonic(), 0))


class _Processes:
    """The roles under mpirun and srun. They serve other hosts too, so they must not wait for this
    worker's GIL, and they may outlast its part in the job."""

    def __init__(self) -> None:
        self.serve_other_hosts = False
        self._processes: dict[str, _Process] = {}
        os.register_at_fork(after_in_child=self._processes.clear)

    def start(
        self, settings: Settings, cluster: Cluster, environ: Mapping[str, str] | None
    ) -> None:
        self.wait(settings.timeout)  # for those of an earlier job
        self._settings, self.serve_other_hosts = settings, not cluster.label
        if settings.rank_info.rank == 0:
            scheduler = self._processes["scheduler"] = _Process("scheduler", cluster, environ)
            # A port that is taken may be another job's, which this worker must not connect to.
            if (said := scheduler.pipe.readline()) != READY:
                raise ConfigError(said.strip() or "the scheduler of worker 0 did not start")
        if settings.rank_info.local_rank == 0:
            self._processes["server"] = _Process("server", cluster, environ)

    def check(self) -> None:
        """Raises for a server that will never join, which the scheduler cannot know."""
        server = self._processes.get("server")
        if server and server.process.poll() is not None:
            said = server.pipe.read().strip()
            if server.process.returncode == 2:
                raise ConfigError(said)
            raise JobError(said or f"the server of this host (pid {server.process.pid}) died")

    def wait(self, seconds: float = math.inf) -> None:
        """They end by themselves when the job does. Any that is late, or frozen, is stopped."""
        began = awake = time.monotonic()
        deadline, reminder = began + seconds, began + _REMINDER_SECONDS
        processes = [each.process for each in self._processes.values()]
        try:
            while running := [process for process in processes if process.poll() is None]:
                now = time.monotonic()
                if any(process.returncode for process in processes):
                    deadline = min(deadline, now + ENDING_SECONDS)
                if all(state_of(process.pid) != "T" for process in running):
                    awake = now
                if now >= deadline or now - awake > min(self._settings.peer_timeout, seconds / 4):
                    return
                if now > reminder:
                    reminder += 2 * (reminder - began)
                    log.info(
                        "worker %d keeps its server until all have left",
                        self._settings.rank_info.rank,
                    )
                time.sleep(0.02)
        finally:
            while self._processes:
                self._processes.popitem()[1].stop()


processes = _Processes()
