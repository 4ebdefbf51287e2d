"""Nothing hangs: a mistake reaches every process, and each says what it was."""

import ctypes
import re
import socket
import sys
import threading
import time

import numpy as np
import pytest

import bpscompress as bps
from jobs import assert_all_fail, slow


def test_a_worker_that_raises_tells_the_others_why(cluster):
    def work():
        bps.barrier()
        if bps.rank() == 1:
            threading.Thread(target=time.sleep, args=[100]).start()  # which puts off its exit
            raise OSError("the disk is full")
        bps.barrier()

    *others, _ = cluster.everyone(work)
    assert_all_fail(others, "worker 1", "the disk is full")


def test_a_batch_too_many_names_the_tensor_and_who_left(cluster):
    def work():
        for _ in range(3 + (bps.rank() == 0)):
            bps.push_pull(np.ones(4), "gradient_17")

    *others, short = cluster.everyone(work)
    assert_all_fail(others, re.compile(f"pid {short.pid}.*left.*'gradient_17'"), "round 3")


def test_a_failure_that_nobody_waits_for_still_sets_the_exit_status(cluster):
    def work():
        sys.unflushed = open(f"results{bps.rank()}", "w")  # noqa: SIM115
        sys.unflushed.write("kept")
        bps.push_pull_async(np.ones(4), f"only on {bps.rank()}")

    assert_all_fail(cluster.everyone(work), "left", "'only on")
    assert [path.read_text() for path in cluster.jobs.cwd.iterdir()] == ["kept"] * 2


@pytest.mark.parametrize(
    ("differs", "phrases"),
    [
        ("k", ["compression", "topk k=1", "topk k=2"]),
        slow("faults", "size", ["shape", "(5,)", "(2000005,)"]),
    ],
)
def test_workers_that_disagree_on_a_compressed_call_all_get_both_sides_now_and_later(
    cluster, differs, phrases
):
    def work():
        more = {differs: bps.rank()}
        bps.declare("w", compressor="topk", k=1 + more.get("k", 0))
        with pytest.raises(bps.JobError, match="disagree"):
            bps.push_pull(np.ones(5 + more.get("size", 0) * 2_000_000), "w")
        bps.barrier()

    cluster.variables["DMLC_NUM_SERVER"] = 2
    roles = [cluster.server(), *cluster.everyone(work)]
    assert_all_fail(roles, "'w'", "worker 0", "worker 1", *phrases)


@pytest.mark.slow("faults")
def test_a_worker_that_holds_the_gil_is_waited_for(cluster):
    def work():
        if bps.rank() == 0:
            ctypes.PyDLL(None).sleep(6)
        assert bps.push_pull(np.ones(1), "w", average=False) == 2

    cluster.variables["BPSCOMPRESS_PEER_TIMEOUT"] = 2
    _, server, holder, waiter = roles = cluster.everyone(work)
    assert [role.wait(60) for role in roles] == [0] * 4
    for role in (server, waiter):
        assert re.search(f"pid {holder.pid}.*'w'.*round 0", role.output)


def test_a_live_worker_that_never_pushes_runs_into_the_timeout(cluster):
    def work():
        if bps.rank() == 1:
            time.sleep(100)
        bps.push_pull(np.ones(1), "w")

    roles = [cluster.scheduler(), cluster.worker(work, 0)]
    sleeper = cluster.worker(work, 1)
    roles[0].wait_for("waiting for 1 of 1 server")
    roles.append(cluster.server(BPSCOMPRESS_TIMEOUT=2))
    assert_all_fail(roles, "BPSCOMPRESS_TIMEOUT", f"pid {sleeper.pid}", "'w'")


def test_a_missing_worker_is_named_at_the_timeout(cluster):
    cluster.variables["BYTEPS_LOG_LEVEL"] = "DEBUG"
    roles = [cluster.scheduler(), cluster.server()]
    roles[1].wait_for("has answered")
    roles.append(cluster.worker(bps.barrier, 0, BPSCOMPRESS_TIMEOUT=1))
    assert_all_fail(roles, re.compile("worker 1 .*join.* 1 s"))


@pytest.mark.slow("faults")
def test_a_missing_worker_is_named_while_waiting_and_at_the_timeout(cluster):
    cluster.variables["DMLC_NUM_WORKER"] = 4
    for role in cluster.everyone(bps.barrier):
        role.wait_for("waiting for workers 2, 3 to join")
    cluster.worker(bps.barrier, 2, BPSCOMPRESS_TIMEOUT=3)
    assert_all_fail(cluster.roles, re.compile("worker 3 .*join.* 3 s"))


def test_a_scheduler_that_is_not_there_names_the_variables(cluster):
    cluster.variables["BPSCOMPRESS_TIMEOUT"] = 1
    assert_all_fail([cluster.server(), cluster.worker(bps.barrier, 0)], "DMLC_PS_ROOT_URI")
    assert list(cluster.jobs.tmp.iterdir()) == []


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"machine": 0}, "DMLC_WORKER_ID"),
        ({"machine": 1, "DMLC_NUM_WORKER": 3}, re.compile("DMLC_NUM_WORKER.*3")),
        slow("faults", {"machine": 1, "DMLC_NUM_SERVER": 2}, re.compile("DMLC_NUM_SERVER.*2")),
        slow(
            "faults",
            {"machine": 1, "BYTEPS_LOCAL_SIZE": 2, "BYTEPS_LOCAL_RANK": 0},
            re.compile("BYTEPS_LOCAL_SIZE.*2"),
        ),
    ],
)
def test_workers_that_do_not_fit_together_name_the_variable(cluster, variables, named):
    roles = [cluster.scheduler(), cluster.worker(bps.barrier, 0, BYTEPS_LOG_LEVEL="DEBUG")]
    roles[1].wait_for("has answered")
    assert_all_fail([*roles, cluster.worker(bps.barrier, **variables)], named)


def test_a_port_that_is_taken_is_named(cluster):
    port = cluster.variables["DMLC_PS_ROOT_PORT"]
    with socket.create_server(("127.0.0.1", port)):
        status, output = cluster.scheduler().ended()
    assert status == 2
    assert re.search(f"{port}.*DMLC_PS_ROOT_PORT", output)


def test_a_scheduler_also_listens_on_the_address_that_is_chosen(cluster):
    cluster.scheduler(DMLC_NODE_HOST="127.0.0.2")
    cluster.server()
    cluster.worker(bps.barrier, 0)
    cluster.worker(bps.barrier, 1, DMLC_PS_ROOT_URI="127.0.0.2")
    assert [role.wait(60) for role in cluster.roles] == [0] * 4


def test_an_interface_that_does_not_exist_is_named(cluster):
    status, output = cluster.server(DMLC_INTERFACE="nope0").ended()
    assert status == 2
    assert re.search("DMLC_INTERFACE.*nope0", output)
