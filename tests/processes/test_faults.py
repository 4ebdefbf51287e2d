"""A process is killed, frozen or cut off, and every other one fails and names it.

A kill is tested with a peer timeout far above the tests' own, so it cannot be that which finds it.
`benchmarks/faults.py` measures how soon.
"""

import ctypes
import os
import re
import signal
import time
from itertools import product

import numpy as np
import pytest

import bpscompress as bps
from bpscompress.bench.network import cut, network
from jobs import assert_all_fail, needs_namespaces, slow, wait_until

NAMES = ["the scheduler", "server 0", "worker 0"]
MOMENTS = ["at the start", "in mid-round", "during shutdown"]


def train_for_ever():
    bps.push_pull(np.ones(1000), "w", lr=0.1)
    print("ready", flush=True)
    while True:
        bps.push_pull(np.ones(100_000), "w", lr=0.1)


def shut_down_when_told():
    bps.push_pull(np.ones(1000), "w", lr=0.1)
    print("ready", flush=True)
    wait_until(lambda: os.path.exists("go"))
    bps.shutdown()


def reach(moment, cluster, hosts=(None,) * 4):
    """The scheduler, the server and two workers, once the job has come that far."""
    work = shut_down_when_told if moment == "during shutdown" else train_for_ever
    cluster.variables["BYTEPS_LOG_LEVEL"] = "DEBUG"
    cluster.variables["DMLC_NUM_WORKER"] = 3 if moment == "at the start" else 2
    roles = [cluster.scheduler(on=hosts[0]), cluster.server(on=hosts[1])]
    roles += [cluster.worker(work, rank, on=hosts[2 + rank]) for rank in (0, 1)]
    for role in roles[1:] if moment == "at the start" else roles[2:]:
        role.wait_for("has answered" if moment == "at the start" else "ready")
    return roles


def assert_the_others_name(name, moment, cluster, others):
    (cluster.jobs.cwd / "go").touch()
    if (name, moment) == ("worker 0", "during shutdown") and others[-1].wait(60) == 0:
        others.pop()  # it had all its results, and left before anybody could know
    assert_all_fail(others, f": {name} ")
    assert list(cluster.jobs.tmp.iterdir()) == []


def in_tiers(cases, quick):
    return [case if case in quick else slow("faults", *case) for case in cases]


@pytest.mark.parametrize(
    ("name", "moment", "number"),
    in_tiers(
        [
            *product(NAMES, MOMENTS, [signal.SIGKILL, signal.SIGSTOP]),
            *product(NAMES, ["in mid-round"], [signal.SIGTERM]),
        ],
        # Each role is killed once, each at another moment, and one is frozen.
        quick=[
            *zip(NAMES, MOMENTS, [signal.SIGKILL] * 3, strict=True),
            ("worker 0", "in mid-round", signal.SIGSTOP),
        ],
    ),
)
def test_a_peer_that_is_killed_or_frozen_is_named_by_all_others(cluster, name, moment, number):
    cluster.variables["BPSCOMPRESS_PEER_TIMEOUT"] = 2 if number == signal.SIGSTOP else 1000
    roles = reach(moment, cluster)
    victim = roles.pop(NAMES.index(name))
    victim.send_signal(number)
    if number != signal.SIGSTOP:
        victim.wait()
    assert_the_others_name(name, moment, cluster, roles)


@pytest.mark.parametrize(
    ("name", "moment", "number"),
    in_tiers(
        product(NAMES, MOMENTS[1:], [signal.SIGKILL, signal.SIGSTOP]),
        quick=[("server 0", "in mid-round", signal.SIGKILL)],
    ),
)
def test_also_where_they_share_memory(cluster, name, moment, number):
    cluster.variables["BPSCOMPRESS_SHARED_MEMORY"] = 1
    test_a_peer_that_is_killed_or_frozen_is_named_by_all_others(cluster, name, moment, number)
    assert "shares memory with server 0" in cluster.roles[-1].output


@needs_namespaces
@pytest.mark.parametrize(
    ("name", "moment"), in_tiers(product(NAMES, MOMENTS), quick=[("server 0", "in mid-round")])
)
def test_a_peer_that_is_cut_off_is_named_by_all_others_and_fails_too(cluster, name, moment):
    with network(1e9, 4) as hosts:
        cluster.variables |= {"DMLC_PS_ROOT_URI": hosts[0].address, "BPSCOMPRESS_PEER_TIMEOUT": 2}
        roles = reach(moment, cluster, hosts)
        victim, island = roles.pop(NAMES.index(name)), hosts.pop(NAMES.index(name))
        for host in hosts:
            cut(island, host)
        assert_the_others_name(name, moment, cluster, roles)
        assert_all_fail([victim], "BPSCOMPRESS_PEER_TIMEOUT")


@needs_namespaces
@pytest.mark.parametrize("moment", MOMENTS[1:])
@pytest.mark.slow("faults")
def test_a_cut_between_one_worker_and_a_server_names_both_ends(cluster, moment):
    with network(1e9, 4) as hosts:
        cluster.variables |= {"DMLC_PS_ROOT_URI": hosts[0].address, "BPSCOMPRESS_PEER_TIMEOUT": 2}
        roles = reach(moment, cluster, hosts)
        cut(hosts[1], hosts[2])
        (cluster.jobs.cwd / "go").touch()
        others = roles[:3] if moment == "during shutdown" else roles
        assert_all_fail(others, ": server 0 ", re.compile("link.*worker 0"))


@pytest.mark.slow("faults")
def test_a_scheduler_that_froze_before_anybody_came_is_named(cluster):
    scheduler = cluster.scheduler()
    scheduler.wait_for("listens")
    scheduler.send_signal(signal.SIGSTOP)
    cluster.variables["BPSCOMPRESS_PEER_TIMEOUT"] = 1
    others = [cluster.server(), cluster.worker(bps.barrier, 0)]
    assert_all_fail(others, re.compile("scheduler.*silent.* 1 s"))


def test_a_killed_workers_forked_children_do_not_keep_it_alive(cluster):
    def work():
        if bps.rank() == 1 and os.fork() == 0:  # as a data loader's worker
            wait_until(lambda: os.path.exists("over"), 120)
            os._exit(0)
        train_for_ever()

    cluster.variables["BPSCOMPRESS_PEER_TIMEOUT"] = 1000
    *others, victim = cluster.everyone(work)
    try:
        victim.wait_for("ready")
        victim.kill()
        assert_all_fail(others, ": worker 1 ")
    finally:
        (cluster.jobs.cwd / "over").touch()


def test_another_worker_on_rank_0s_host_removes_its_lr_file(cluster):
    roles = reach("in mid-round", cluster)
    assert len(list(cluster.jobs.tmp.glob("*/lr.s"))) == 1
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none of them gets to clean up
        for role in roles[:3]:
            role.send_signal(number)
    assert_all_fail(roles[3:])
    assert list(cluster.jobs.tmp.iterdir()) == []


@pytest.mark.slow("faults")
def test_a_worker_that_hosts_the_server_may_hold_the_gil_too(cluster):
    def work():
        if bps.rank() == 0:
            time.sleep(0.2)
            ctypes.PyDLL(None).sleep(5)
        else:
            time.sleep(0.5)
        handles = [bps.push_pull_async(np.ones(2000), f"w{i}") for i in range(1000)]
        assert all(handle.wait()[0] == 1 for handle in handles)

    cluster.variables |= {"DMLC_NUM_WORKER": 1, "BYTEPS_LOCAL_SIZE": 2}
    roles = [
        cluster.worker(work, 0, BYTEPS_LOCAL_RANK=rank, BPSCOMPRESS_PEER_TIMEOUT=1)
        for rank in (0, 1)
    ]
    assert [role.wait(60) for role in roles] == [0, 0]


def test_a_large_exchange_may_begin_as_the_script_ends(jobs):
    """pyzmq has an exit handler of its own, after which it sends nothing without a copy."""

    def work():
        bps.push_pull(np.ones(200_000), "w")
        for _ in range(20):
            bps.push_pull_async(np.ones(200_000), "w")

    assert jobs.launch(work).returncode == 0
