"""Starts a job's processes by forking one that has loaded the package, to save most of a second.

The scheduler, each server and each worker is still a process of its own, with sockets between
them. Tests of the launcher, of exit handlers or of a second `init()` use `Jobs.run` instead.
"""

import multiprocessing
import os
import socket
import sys
import tempfile

import pytest

from bpscompress.runtime import roles
from jobs import WORKER, slow, wait_until

# The fixtures `run` and `backend` fork a job, and in the slow tier they also use the launcher,
# with the network in place of shared memory.
WITH_SERVERS = ["forked", slow("faults", "launched")]
IN_TORCH_GROUP = pytest.mark.xdist_group("torch")
TORCH_APART = pytest.param("torch, apart", marks=[IN_TORCH_GROUP, pytest.mark.slow("faults")])
torch_is_slow = pytest.mark.parametrize(
    "backend",
    [*WITH_SERVERS, pytest.param("torch", marks=[IN_TORCH_GROUP, pytest.mark.slow("faults")])],
    indirect=True,
)

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [roles.__name__, "cloudpickle", "hypothesis", "numpy.testing", "pytest"]
)


def _scheduler(listener):
    roles.run_scheduler(listener.detach())


def _worker(path):
    sys.argv[1:] = [path]
    exec(WORKER, {})


def _play(env, cwd, log, role, *arguments):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    tempfile.tempdir = None
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    role(*arguments)


def run_forked(jobs, function, workers=2, servers=1, hosts=1, **variables):
    """What the function returned on each worker. The workers are told that they are on `hosts`."""
    command, log, processes = jobs.worker_command(function), jobs.folder / "forked.log", []

    def start(*role, **own):
        env = jobs.env(**job | variables | own)
        process = _FORKS.Process(target=_play, args=[env, jobs.cwd, log, *role])
        process.start()
        processes.append(process)

    def statuses():
        """Only the workers' count, as under the launcher, since they may expect the job to fail."""
        return [process.exitcode for process in processes[1 + servers :]]

    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            job = {
                "DMLC_PS_ROOT_URI": "127.0.0.1",
                "DMLC_PS_ROOT_PORT": listener.getsockname()[1],
                "DMLC_NUM_WORKER": hosts,
                "DMLC_NUM_SERVER": servers,
                "BYTEPS_FORCE_DISTRIBUTED": 1,
                "BYTEPS_LOCAL_SIZE": workers // hosts,
            }
            start(_scheduler, listener, DMLC_ROLE="scheduler")
        for _ in range(servers):
            start(roles.run_server, DMLC_ROLE="server")
        for rank in range(workers):
            host, local_rank = divmod(rank, workers // hosts)
            place = {"DMLC_WORKER_ID": host, "BYTEPS_LOCAL_RANK": local_rank}
            start(_worker, command[-1], DMLC_ROLE="worker", **place)
        wait_until(lambda: None not in statuses() or any(statuses()), 240)
    finally:
        for process in processes:
            process.join(1)  # The worker that caused a failure may not have printed it yet.
            process.kill()
            process.join()
    assert not any(statuses()), log.read_text()
    return jobs.results(command, workers)
