"""Starts this host's workers and, for a job on one host, its scheduler and servers."""

import os
import secrets
import select
import signal
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .._errors import ConfigError
from ..compression.partition import choose_kernels
from ..runtime.hosting import own_module
from ..settings import (
    JOB_FOLDER,
    LAUNCH,
    MXNET_OVERLAP,
    SERVED,
    WHOLE_JOB,
    Settings,
    needs_secret,
    read_local_size,
    read_min_workers,
    read_settings,
    served,
    usable_cores,
    with_secret,
)
from ..settings.secret import new_secret
from .processes import Child, Output, Supervisor, print_tagged
from .tender import Tender
from .watch import Watch

# These would describe another job.
_CLUSTER_VARIABLES = ("BYTEPS_GLOBAL_RANK", "DMLC_INTERFACE", "DMLC_NODE_HOST", SERVED, LAUNCH)


class _Ending(NamedTuple):
    status: int
    failed: bool  # by itself, and not because the launcher was told to stop


def run_job(
    workers: int,
    servers: int,
    command: Sequence[str],
    output: Output = print_tagged,
    restarts: int = 0,
    min_workers: int | None = None,
) -> int:
    """`bpscompress run`: a whole job on loopback, started again if it fails. Returns its status.
    With a minimum of workers, it is each one that fails that is started again."""
    if least := min_workers or read_min_workers():
        if least > workers:
            raise ConfigError(f"--min-workers is {least}, but -n is only {workers}")
        with _whole_job(servers, "bpscompress run") as (env, listener):
            env["BPSCOMPRESS_MIN_WORKERS"] = str(least)
            return _tend(command, env, workers, output, restarts, listener)
    for restart in range(1, restarts + 1):
        status, failed = _run_once(workers, servers, command, output)
        if not failed:
            return status
        print(f"bpscompress: restart {restart} of {restarts}", file=sys.stderr)
    return _run_once(workers, servers, command, output).status


def _run_once(
    workers: int,
    servers: int,
    command: Sequence[str],
    output: Output,
    launcher: str = "bpscompress run",
) -> _Ending:
    with _whole_job(servers, launcher) as (env, listener):
        return _launch(command, env, workers, output, listener)


@contextmanager
def _whole_job(servers: int, launcher: str) -> Iterator[tuple[dict[str, str], socket.socket]]:
    env = {name: value for name, value in os.environ.items() if name not in _CLUSTER_VARIABLES}
    if needs_secret(env):
        env["BPSCOMPRESS_SECRET"] = new_secret()
    # We hold the port from the moment that it is chosen, so no other job can take it.
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        env |= {
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": str(listener.getsockname()[1]),
            "DMLC_NUM_WORKER": "1",
            "DMLC_WORKER_ID": "0",
            "DMLC_NUM_SERVER": str(servers),
            "BYTEPS_FORCE_DISTRIBUTED": "1",
            WHOLE_JOB: launcher,
        }
        yield env, listener


def join_job(address: str, workers: int, command: Sequence[str], restarts: int = 0) -> int:
    """`bpscompress join`: this host's workers, for the job that `serve` runs at that address."""
    return _tend(command, served(os.environ, address), workers, print_tagged, restarts, None)


def run_machine(command: Sequence[str]) -> int:
    """`bpslaunch` as a worker."""
    if not command:
        raise ConfigError("a worker needs a command, as in: bpslaunch python train.py")
    settings = read_machine()
    workers = settings.rank_info.local_size
    if workers > 1 and os.environ.get("BYTEPS_GLOBAL_RANK"):
        raise ConfigError(f"BYTEPS_GLOBAL_RANK names one worker, but this machine runs {workers}")
    if settings.cluster is None and workers > 1:
        # This raises if another launcher has started several of us, each for a job of its own.
        read_settings("worker", _worker_env(os.environ, 0, 1))
        return _run_once(workers, 1, command, print_tagged, "bpslaunch").status
    return _launch(command, os.environ, workers, print_tagged, None).status


def read_machine() -> Settings:
    """The settings of the first worker that `bpslaunch` starts here."""
    return read_settings("worker", _worker_env(os.environ, 0, read_local_size()))


def _worker_env(env: Mapping[str, str], local_rank: int, workers: int) -> dict[str, str]:
    defaults = {"PYTHONUNBUFFERED": "1", MXNET_OVERLAP[0]: MXNET_OVERLAP[1]}
    if workers > 1:
        defaults["OMP_NUM_THREADS"] = str(max(usable_cores() // workers, 1))
    rank_info = {"BYTEPS_LOCAL_RANK": str(local_rank), "BYTEPS_LOCAL_SIZE": str(workers)}
    return {**defaults, **env, **rank_info, "DMLC_ROLE": "worker"}


def _runnable(command: Sequence[str]) -> Sequence[str]:
    is_for_shell = len(command) == 1 and not os.path.isfile(command[0])
    return ["/bin/sh", "-c", command[0]] if is_for_shell else command


def _tend(
    command: Sequence[str],
    env: Mapping[str, str],
    count: int,
    output: Output,
    restarts: int,
    listener: socket.socket | None,
) -> int:
    """Runs workers whose scheduler decides what becomes of the job when one of them dies."""
    env = {**env, LAUNCH: secrets.token_hex(8)}
    settings = with_secret(read_settings("worker", _worker_env(env, 0, count)))
    choose_kernels(settings.compute.kernels)
    with Supervisor(output) as supervisor:
        env |= {JOB_FOLDER: supervisor.folder}

        def start(i: int) -> Child:
            return supervisor.start(str(i), _runnable(command), _worker_env(env, i, count))

        roles = _start_roles(supervisor, env, listener) if listener else []
        status = Tender(supervisor, settings, start, count, restarts).run(roles)
        supervisor.stop(roles, signal.SIGKILL, 5)
    return status


def _launch(
    command: Sequence[str],
    env: Mapping[str, str],
    count: int,
    output: Output,
    listener: socket.socket | None,
) -> _Ending:
    command = _runnable(command)
    each_settings = [read_settings("worker", _worker_env(env, i, count)) for i in range(count)]
    choose_kernels(each_settings[0].compute.kernels)
    with Supervisor(output) as supervisor:
        env = {**env, JOB_FOLDER: supervisor.folder}
        workers = [
            supervisor.start(str(settings.rank_info.rank), command, _worker_env(env, i, count))
            for i, settings in enumerate(each_settings)
        ]
        watch = Watch(supervisor, workers)
        roles = _start_roles(supervisor, env, listener) if listener else []
        while any(worker.status is None for worker in workers) and not watch.trouble():
            supervisor.pump()
            # A worker that connects after the job has ended is calling init() again.
            called = listener and roles[0].status == 0 and select.select([listener], [], [], 0)[0]
            if listener and called and watch.anyone_joins():
                roles = _start_roles(supervisor, env, listener)
        status, verdict = watch.conclude()
        supervisor.wait([role for role in roles if not role.frozen], 0.5 if verdict else 0)
        # They have nothing to save, and asked politely they would report a failure that is none.
        supervisor.stop(roles, signal.SIGKILL, 5)
    if verdict:
        print(f"bpscompress: {verdict}", file=sys.stderr)
    return _Ending(status, status != 0 and not supervisor.signals)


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
