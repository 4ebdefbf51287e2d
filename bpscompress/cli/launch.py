"""Starts this host's workers and, for a job on one host, its scheduler and servers."""

import os
import secrets
import select
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from .. import _standing
from .._errors import ConfigError
from .._settings import JOB_FOLDER, MXNET_OVERLAP, read_local_size, read_settings, usable_cores
from ..compression.partition import choose_kernels
from .processes import Child, Output, Supervisor, print_tagged

# How long workers get to end by themselves after a failure: any, and those that had left the job.
_GRACE_SECONDS, _LEAVING_SECONDS = 3.0, 30.0

# These would describe another job.
_CLUSTER_VARIABLES = ("BYTEPS_GLOBAL_RANK", "DMLC_INTERFACE", "DMLC_NODE_HOST")


def run_job(
    workers: int, servers: int, command: Sequence[str], output: Output = print_tagged
) -> int:
    """`bpscompress run`."""
    env = {name: value for name, value in os.environ.items() if name not in _CLUSTER_VARIABLES}
    if not env.get("BPSCOMPRESS_SECRET", "").strip():
        env["BPSCOMPRESS_SECRET"] = secrets.token_urlsafe(32)
    # We hold the port from the moment that it is chosen, so no other job can take it.
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        env |= {
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": str(listener.getsockname()[1]),
            "DMLC_NUM_WORKER": "1",
            "DMLC_WORKER_ID": "0",
            "DMLC_NUM_SERVER": str(servers),
            "BYTEPS_FORCE_DISTRIBUTED": "1",
        }
        return _launch(command, env, workers, output, listener)


def run_machine(command: Sequence[str]) -> int:
    """`bpslaunch` as a worker."""
    if not command:
        raise ConfigError("a worker needs a command, as in: bpslaunch python train.py")
    workers = read_local_size()
    settings = read_settings("worker", _worker_env(os.environ, 0, workers))
    if workers > 1 and os.environ.get("BYTEPS_GLOBAL_RANK"):
        raise ConfigError(f"BYTEPS_GLOBAL_RANK names one worker, but this machine runs {workers}")
    if settings.cluster is None and workers > 1:
        return run_job(workers, 1, command)
    return _launch(command, os.environ, workers, print_tagged, None)


def own_module(module: str, *arguments: str) -> list[str]:
    """A command for a module of this very package, whatever the working directory holds."""
    root = str(Path(__file__).parents[2])
    script = (
        f"import runpy, sys; sys.path[:] = [*filter(None, sys.path), {root!r}]; "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-c", script, *arguments]


def _worker_env(env: Mapping[str, str], local_rank: int, workers: int) -> dict[str, str]:
    defaults = {
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(max(usable_cores() // workers, 1)),
        MXNET_OVERLAP[0]: MXNET_OVERLAP[1],
    }
    if workers == 1:
        del defaults["OMP_NUM_THREADS"]
    place = {"BYTEPS_LOCAL_RANK": str(local_rank), "BYTEPS_LOCAL_SIZE": str(workers)}
    return {**defaults, **env, **place, "DMLC_ROLE": "worker"}


def _launch(
    command: Sequence[str],
    env: Mapping[str, str],
    count: int,
    output: Output,
    listener: socket.socket | None,
) -> int:
    if len(command) == 1 and not os.path.isfile(command[0]):
        command = ["/bin/sh", "-c", command[0]]
    places = [read_settings("worker", _worker_env(env, i, count)) for i in range(count)]
    choose_kernels(places[0].compute.kernels)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="bpscompress-"))
        supervisor = stack.enter_context(Supervisor(output))
        env = {**env, JOB_FOLDER: folder}
        workers = [
            supervisor.start(str(settings.place.rank), command, _worker_env(env, i, count))
            for i, settings in enumerate(places)
        ]
        watch = _Watch(supervisor, workers, folder)
        roles = _start_roles(supervisor, env, listener) if listener else []
        while any(worker.status is None for worker in workers) and not watch.trouble():
            supervisor.pump()
            # A worker that knocks after the job has ended is calling init() again.
            if listener and roles[0].status == 0 and select.select([listener], [], [], 0)[0]:
                roles = _start_roles(supervisor, env, listener)
        status, verdict = watch.conclude()
        supervisor.wait(roles, 0.5 if verdict else 0)
        # They have nothing to save, and asked politely they would report a failure that is none.
        supervisor.stop(roles, signal.SIGKILL, 5)
    if verdict:
        print(f"bpscompress: {verdict}", file=sys.stderr)
    return status


class _Watch:
    """Notices that the job is over, and tells whose fault it was."""

    def __init__(self, supervisor: Supervisor, workers: list[Child], folder: str) -> None:
        self._supervisor, self._workers, self._folder = supervisor, workers, folder
        self._next_look = 0.0

    def trouble(self) -> bool:
        if self._supervisor.signals or any(child.status for child in self._supervisor.ended):
            return True
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + 0.25
        return bool(self._standing_as("victim") or self._deserters())

    def conclude(self) -> tuple[int, str | None]:
        """Gives the workers their time to end. Returns the exit status, and what to say."""
        supervisor, workers = self._supervisor, self._workers
        if supervisor.signals:
            number = supervisor.signals[0]
            supervisor.stop(workers, signal.SIGTERM if number == signal.SIGPIPE else number, 10)
            return 128 + number, None
        if not any(child.status for child in supervisor.ended) and (gone := self._deserters()):
            return 1, f"worker {gone[0].tag} ended without calling init(), and others wait for it"
        supervisor.wait(workers, _GRACE_SECONDS)
        # One that left by itself may be the cause, and its status is still to come.
        supervisor.wait(self._standing_as("left"), _LEAVING_SECONDS)
        if all(worker.status == 0 for worker in workers):
            return 0, None
        if not (failed := [child for child in supervisor.ended if child.status]):
            return 1, "the job has failed, so this machine's workers were ended"
        culprit = min(failed, key=self._innocence)
        who = f"worker {culprit.tag}" if culprit in workers else culprit.tag
        return culprit.status or 1, f"{who} (pid {culprit.process.pid}) {culprit.ending}"

    def _standing_as(self, standing: _standing.Standing | None) -> list[Child]:
        return [w for w in self._workers if _standing.read(self._folder, int(w.tag)) == standing]

    def _deserters(self) -> list[Child]:
        gone = [worker for worker in self._standing_as(None) if worker.status == 0]
        return gone if gone and self._standing_as("joined") else []

    def _innocence(self, child: Child) -> int:
        if child in self._workers:
            return 2 if child in self._standing_as("victim") else 0
        return 3 if child.status == 1 else 1  # a role exits with 1 on hearing of a failure


def _start_roles(
    supervisor: Supervisor, env: Mapping[str, str], listener: socket.socket
) -> list[Child]:
    fd = listener.fileno()
    scheduler = own_module("bpscompress", "scheduler", "--fd", str(fd))
    server = own_module("bpscompress", "server")
    return [
        supervisor.start("scheduler", scheduler, {**env, "DMLC_ROLE": "scheduler"}, fds=[fd]),
        *(
            supervisor.start("server", server, {**env, "DMLC_ROLE": "server"})
            for _ in range(int(env["DMLC_NUM_SERVER"]))
        ),
    ]
