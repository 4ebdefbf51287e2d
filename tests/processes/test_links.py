"""Links that are reset, stall or move cost time only, and errors say what has happened."""

import ctypes
import os
import signal
import time

import numpy as np
import pytest

import bpscompress as bps
from bpscompress.bench.network import cut, mend, move, network
from jobs import assert_all_fail, needs_namespaces, slow, wait_until
from proxy import Proxy
from reference import CODECS, STATEFUL, Exchange, gradient

SIZE, PARTITION = 20_000, 6000


def check_against_numpy():
    """Every result is what it would be undisturbed. One message takes several pieces."""
    bps.declare("w", **CODECS["topk"], **STATEFUL)
    reference = Exchange(CODECS["topk"] | STATEFUL, 2, SIZE, PARTITION, "w")
    for step in range(10**9):
        gradients = [gradient(SIZE, rank, step) for rank in range(2)]
        result = bps.push_pull(gradients[bps.rank()].copy(), "w", lr=0.1)
        assert np.array_equal(result, reference.push_pull(gradients, 0.1))
        if step % 5 == 0:
            large = bps.push_pull(np.full(300_000, 1.0 + step + bps.rank()), "large")
            assert (large == step + 1.5).all()
        print("step", step, "of", os.getpid(), flush=True)
        if bps.push_pull(np.array([os.path.exists("stop")], "i4"), "stop", False):
            return


def wait_for_progress(worker):
    done = worker.output.count("step")
    wait_until(lambda: worker.output.count("step") > done + 5 or worker.poll() is not None)


def assert_it_ends_well(cluster):
    (cluster.jobs.cwd / "stop").touch()
    assert [role.wait(60) for role in cluster.roles] == [0] * len(cluster.roles)


@pytest.fixture
def tunnel(site):
    with Proxy(site.port) as proxy:
        yield proxy


def start(site, tunnel, timeout):
    site.cluster.variables |= {"BYTEPS_PARTITION_BYTES": 4 * PARTITION}
    site.cluster.variables["BPSCOMPRESS_PEER_TIMEOUT"] = timeout
    site.serve(2)
    workers = site.join(check_against_numpy, through=tunnel), site.join(check_against_numpy)
    workers[0].wait_for("step")
    return workers


def test_resets_and_outages_cost_time_only(site, tunnel):
    worker, _ = start(site, tunnel, 30)
    for pause in (0, 0.002, 0.01, 0.05, 0.1, 0.2):  # some strike while it connects again
        tunnel.reset()
        time.sleep(pause)
        tunnel.reset()
        wait_for_progress(worker)
    for begin, end in ((tunnel.stall, tunnel.resume), (tunnel.stop, tunnel.start)):
        begin()
        time.sleep(2.5)
        end()
        wait_for_progress(worker)
    tunnel.swallow()
    wait_for_progress(worker)
    assert_it_ends_well(site.cluster)


def test_a_long_message_goes_on_from_the_piece_that_was_lost(site, tunnel):
    def work():
        print("step", flush=True)
        own = np.random.default_rng(0).random(6_000_000)
        while not os.path.exists("stop"):
            assert np.array_equal(bps.push_pull(own.copy(), "w"), own)
            print("step", flush=True)

    site.serve(1)
    worker = site.join(work, through=tunnel, BYTEPS_PARTITION_BYTES=48_000_000)
    worker.wait_for("step")
    for _ in range(12):
        time.sleep(0.15)
        tunnel.reset()
    assert_it_ends_well(site.cluster)
    assert tunnel.connections > 6


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("stop", "lost its connection, and has not been back for 2 s"),
        slow("faults", "stall", "has been silent for 2 s"),
    ],
)
def test_an_outage_past_the_peer_timeout_is_called_what_it_is(site, tunnel, fault, told):
    workers = start(site, tunnel, 2)
    getattr(tunnel, fault)()
    assert_all_fail([site.server, workers[1]], "worker ", told)
    assert_all_fail([workers[0]], "the scheduler at", told)
    assert "died" not in "".join(role.output for role in site.cluster.roles)


def test_behind_a_tunnel_the_launcher_reports_a_death_at_once(site, tunnel):
    workers = start(site, tunnel, 1000)
    os.kill(pid := int(workers[0].output.split()[-1]), signal.SIGKILL)
    assert_all_fail([site.server, workers[1]], f"pid {pid}) was killed by signal 9")


@needs_namespaces
@pytest.mark.parametrize("fault", ["address", slow("faults", "outage")])
def test_a_changed_address_or_a_dead_link_costs_time_only(cluster, fault):
    """The outage lasts nearly the peer timeout, so TCP's own next attempt would come too late."""
    with network(1e9, 4) as hosts:
        cluster.variables |= {"DMLC_PS_ROOT_URI": hosts[0].address, "BPSCOMPRESS_PEER_TIMEOUT": 8}
        cluster.variables["BYTEPS_PARTITION_BYTES"] = 4 * PARTITION
        cluster.scheduler(on=hosts[0]), cluster.server(on=hosts[1])
        worker, _ = (cluster.worker(check_against_numpy, i, on=hosts[2 + i]) for i in (0, 1))
        worker.wait_for("step")
        if fault == "address":
            move(hosts[2], "10.77.9.9")
        else:
            for other in hosts[:2]:
                cut(hosts[2], other)
            time.sleep(7)
            for other in hosts[:2]:
                mend(hosts[2], other)
        wait_for_progress(worker)
        assert_it_ends_well(cluster)


@pytest.mark.slow("faults")
def test_a_server_that_does_not_read_for_longer_than_the_peer_timeout_is_not_dead(cluster):
    """Its ZeroMQ takes in one message, and TCP's window then stays shut."""

    def slow_server():
        from bpscompress.exchange.aggregator import Aggregator
        from bpscompress.runtime import roles

        def receive(*arguments):
            if os.path.exists("nap"):
                os.remove("nap")
                ctypes.PyDLL(None).sleep(8)
            return usual(*arguments)

        usual, Aggregator.receive = Aggregator.receive, receive
        os.environ.update(variables)
        roles.run_server()

    def work():
        for step in range(2):
            if step and bps.rank() == 0:
                open("nap", "w").close()
            assert (bps.push_pull(np.ones(6_000_000), "w") == 1).all()

    cluster.variables |= {"BPSCOMPRESS_PEER_TIMEOUT": 1, "BYTEPS_PARTITION_BYTES": 30_000_000}
    variables = {name: str(value) for name, value in cluster.variables.items()}
    cluster.scheduler()
    cluster.start(cluster.jobs.worker_command(slow_server), DMLC_NUM_WORKER=None)
    cluster.worker(work, 0), cluster.worker(work, 1)
    assert_it_ends_well(cluster)
    assert not (cluster.jobs.cwd / "nap").exists()
