"""Starts this host's workers and, for a job on one host, its scheduler and servers."""

import os
import secrets
import select
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from .._errors import ConfigError
from .._lifecycle import victim_marker
from .._settings import JOB_FOLDER, MXNET_OVERLAP, read_local_size, read_settings, usable_cores
from ..compression.partition import choose_kernels
from .processes import Child, Output, Supervisor, print_tagged

# How long the others get to report a failure, or to answer a signal, before they are ended.
_GRACE_SECONDS = 3.0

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
        roles = _start_roles(supervisor, env, listener) if listener else []
        while any(worker.status is None for worker in workers):
            supervisor.pump()
            if supervisor.signals or any(child.status for child in supervisor.ended):
                break
            # A worker that knocks after the job has ended is calling init() again.
            if listener and roles[0].status == 0 and select.select([listener], [], [], 0)[0]:
                roles = _start_roles(supervisor, env, listener)

        if supervisor.signals:
            number = supervisor.signals[0]
            supervisor.stop(workers, signal.SIGTERM if number == signal.SIGPIPE else number, 10)
            _kill(supervisor, roles)
            return 128 + number
        supervisor.wait(workers, _GRACE_SECONDS)
        if all(worker.status == 0 for worker in workers):
            _kill(supervisor, roles)  # they are ending anyway, or no worker ever joined
            return 0
        culprit = _culprit(supervisor.ended, workers, folder)
        supervisor.wait(roles, 0.5)
        _kill(supervisor, roles)
    who = f"worker {culprit.tag}" if culprit in workers else culprit.tag
    print(f"bpscompress: {who} (pid {culprit.process.pid}) {culprit.ending}", file=sys.stderr)
    return culprit.status or 1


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


def _kill(supervisor: Supervisor, roles: list[Child]) -> None:
    """They have nothing to save, and asked politely they would report a failure that is none."""
    supervisor.stop(roles, signal.SIGKILL, 5)


def _culprit(ended: list[Child], workers: list[Child], folder: str) -> Child:
    """The process whose own fault it was, as far as that can be told."""

    def innocence(child: Child) -> int:
        if child in workers:
            return 2 if victim_marker(folder, int(child.tag)).exists() else 0
        return 3 if child.status == 1 else 1

    return min((child for child in ended if child.status), key=innocence)
