"""Who makes a job with whom: `init(comm)`, and workers that are started by hand."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import bpscompress as bps
from bpscompress.frontend.interface import init
from bpscompress.frontend.process_sets import ProcessSet
from jobs import BIN, assert_all_fail, free_port, slow

SCRIPT = """
import os, time, numpy as np, bpscompress as bps
print("started", flush=True)
while os.path.exists(f"hold{os.environ['JOB']}{os.environ['BYTEPS_LOCAL_RANK']}"):
    time.sleep(0.02)
bps.init()
print("joined", bps.allgather_object(os.environ["JOB"]), flush=True)
while not bps.push_pull(np.array([os.path.exists("stop")], "i4"), "stop", False):
    time.sleep(0.02)
"""
WORKER = [sys.executable, "-c", SCRIPT]


class Communicator:
    """The part of mpi4py's that says who is in it."""

    def __init__(self, ranks):
        self.allgather = lambda _: ranks


def test_init_takes_what_means_the_whole_job_and_leaves_a_running_one_as_it_is(jobs):
    def work():
        with pytest.raises(bps.ConfigError, match="in a job already"):
            init([bps.rank()])
        bps.shutdown()
        for comm in ([0, 1], range(2), np.arange(2), [], Communicator([0, 1]), None):
            init(comm)
            init(comm=comm, process_sets=[])
        init(False, process_sets="dynamic")
        return bps.allgather_object(bps.rank())

    assert jobs.run(work) == [[0, 1]] * 2


def test_workers_that_list_the_same_ranks_become_a_job_of_their_own(jobs):
    def work():
        old = bps.rank()
        bps.shutdown()
        with pytest.raises(bps.ConfigError, match=r"^init\(comm\): worker \d .*lists the ranks"):
            init([[0, 1], [1, 0], [0]][old])
        init([1] if old == 1 else Communicator([2, 0]), process_sets=[first := ProcessSet([0])])
        assert first.included() == (old > 0)
        return bps.rank(), bps.local_size(), bps.allgather_object(old)

    assert jobs.run(work, 3) == [(1, 2, [2, 0]), (0, 1, [1]), (0, 2, [2, 0])]
    jobs.assert_nothing_is_left()


@pytest.mark.slow("pytorch")
def test_so_do_ranks_under_torchrun(jobs):
    script = (
        "import os, bpscompress.torch as hvd; old = int(os.environ['RANK']); "
        "hvd.init(comm=[1] if old == 1 else [0, 2]); "
        "print(f'job of {hvd.allgather_object(old)}\\n', end='')"
    )
    meeting = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    command = BIN / "torchrun", "--nproc-per-node=3", *meeting, "--no-python", sys.executable
    done = jobs.call([*command, "-c", script], GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["job of [0, 2]", "job of [0, 2]", "job of [1]"]


def test_run_returns_each_workers_result_or_the_first_error(capsys):
    def work(factor, fails=False):
        bps.init()
        print("hello from", bps.rank())
        assert not (fails and bps.rank() == 1), "too bad"
        return bps.rank(), bps.push_pull(np.ones(1) * factor, "w", average=False).item()

    assert bps.run(work, (2,), num_proc=3, use_gloo=True) == [(0, 6), (1, 6), (2, 6)]
    assert "[2] hello from 2\n" in capsys.readouterr().out
    with pytest.raises(bps.JobError, match=r"(?s)worker 1 failed.*too bad"):
        bps.run(work, (2,), {"fails": True}, np=2)
    for wrong in ({"hosts": "far:2"}, {"min_num_proc": 1}, {"num_proc": 0}):
        with pytest.raises(bps.ConfigError, match=r"^run\(\)"):
            bps.run(work, **wrong)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [({"lazy": object()}, "list of ranks"), ({"process_sets": [[0]]}, "list of ProcessSets")],
)
def test_init_names_what_it_does_not_take(arguments, told):
    with pytest.raises(bps.ConfigError, match=told):
        init(**arguments)
    assert not bps.is_initialized()


@pytest.fixture
def start(cluster):
    cluster.variables |= {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1, "BYTEPS_LOCAL_SIZE": 2}
    return lambda job, rank, command=WORKER: cluster.start(command, JOB=job, BYTEPS_LOCAL_RANK=rank)


def assert_job_a_ends_well(cluster, *workers):
    (cluster.jobs.cwd / "stop").touch()
    for worker in workers:
        assert worker.wait(60) == 0
        assert "joined ['a', 'a']" in worker.output


@pytest.mark.parametrize("other", [["--lr=0.2", "1"], slow("faults", ["--lr=0.1", "1", "--fast"])])
def test_a_worker_with_other_arguments_than_its_rank_is_another_jobs(cluster, start, other):
    first = start("a", 0, [*WORKER, "--lr=0.1", "0"])
    assert_all_fail([start("b", 1, WORKER + other)], "another job's", "DMLC_PS_ROOT_PORT")
    assert_job_a_ends_well(cluster, first, start("a", 1, [*WORKER, "--lr=0.1", "1"]))


def test_two_runs_of_one_launch_script_do_not_meet(cluster, start):
    holds = [Path(cluster.jobs.cwd, name) for name in ("holda1", "holdb0")]
    for hold in holds:
        hold.touch()
    script = f"for r in 0 1; do BYTEPS_LOCAL_RANK=$r {shlex.join(WORKER)} & done; wait"
    first, second = (start(job, None, ["sh", "-c", script]) for job in "ab")
    second.wait_for("another program has started it")
    holds[0].unlink()
    assert_job_a_ends_well(cluster, first)


def test_one_job_may_come_from_two_terminals(cluster, start):
    shell = ["sh", "-c", f"{shlex.join(WORKER)} || exit 1"]
    assert_job_a_ends_well(cluster, start("a", 0, shell), start("a", 1, shell))


def test_jobs_that_look_alike_and_start_together_all_fail(cluster, start):
    (hold := cluster.jobs.cwd / "holda1").touch()
    slow = start("a", 1)
    slow.wait_for("started")
    start("a", 0)
    start("b", 1).wait_for("joined")
    hold.unlink()
    assert_all_fail(cluster.roles, re.compile("rank.*taken"), "DMLC_PS_ROOT_PORT")


def test_a_later_job_leaves_one_that_is_running_alone(cluster, start):
    workers = start("a", 0), start("a", 1)
    workers[0].wait_for("joined")
    assert_all_fail([start("b", 1)], re.compile("rank.*taken"))
    assert re.search("ConfigError: worker 0 .*host", start("b", 0).ended()[1])
    assert_job_a_ends_well(cluster, *workers)
