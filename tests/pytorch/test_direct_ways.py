"""Under the torch backend, payloads go straight from rank to rank, and Gloo is the last resort."""

import ctypes
import gc
import os
import re
import socket
import sys
import time
from unittest import mock

import numpy as np
import pytest
from ways import WAYS, going, rejoin, relayed

import bpscompress as bps
from bpscompress._log import log
from bpscompress.settings import read_settings
from bpscompress.transport import all_to_all
from bpscompress.transport.cables import Outlet
from jobs import APART, needs_namespaces, wait_until
from ranks import variables_for

pytestmark = pytest.mark.xdist_group("torch")


@pytest.mark.parametrize("way", WAYS)
def test_a_round_needs_gloo_only_if_the_ranks_could_not_connect(two, way):
    def work():
        from bpscompress.transport.gloo import Gloo

        start, carried = Gloo.start_exchange, []

        def counted(self, data, *rest):
            carried.append(len(data))
            return start(self, data, *rest)

        bps.push_pull(np.ones(100_000), "w")
        with mock.patch.object(Gloo, "start_exchange", counted):
            for _ in range(5):
                assert (bps.push_pull(np.ones(100_000), "w", average=False) == 3).all()
        return sum(carried)

    carried = two.run(going(way, work), 3)
    assert min(carried) > 1_000_000 if way == "gloo" else carried == [0] * 3


def test_a_rank_that_cannot_connect_says_so(two):
    def work():
        with mock.patch.object(log, "warning") as warning:
            going("gloo", bps.barrier)()
        return [call.args[0] % call.args[1:] for call in warning.call_args_list]

    quiet, (told,) = two.run(work)
    assert quiet == []
    assert re.match(r"worker 1 .* could not reach worker 0 at 127.0.0.1, .*refused.*Gloo", told)


def test_a_rank_leaves_only_once_the_results_that_it_owes_have_arrived(two, tmp_path):
    """The last rank's link holds its results back, though their servers have sent them all."""

    def work(relays):
        names = [str(number) for number in range(6)]
        for name in names:
            bps.push_pull(np.ones(1000), name)
        for relay in relays:
            relay.edit = lambda data, is_back: (is_back and wait_for_rank_0(), data)[1]
        handles = [bps.push_pull_async(np.ones(1000), name, False) for name in names]
        sums = [handle.wait().min() for handle in handles]
        if bps.rank() == 0:
            (tmp_path / "leaving").touch()
        return sums

    def wait_for_rank_0():
        wait_until((tmp_path / "leaving").exists, 30)
        time.sleep(max((tmp_path / "leaving").stat().st_mtime + 1 - time.time(), 0))

    assert two.run(relayed(work), 3) == [[3] * 6] * 3


def test_a_connection_that_is_reset_fails_the_job_at_once_and_both_ends_are_named(two):
    def work(relays):
        bps.barrier()
        with pytest.raises(bps.JobError) as caught:  # noqa: PT012
            bps.barrier()
            for relay in relays:
                relay.reset()
            while True:
                bps.push_pull(np.ones(10), "w")
        return str(caught.value)

    for told in two.run(relayed(work)):
        assert re.match(r"a connection between worker 0 .* and worker 1 .* has broken", told)


@pytest.mark.parametrize("way", ["lanes", "cables"])
def test_the_first_cause_stands_though_its_rank_hung_up_before_the_others_heard_it(two, way):
    def work():
        bps.barrier()
        if bps.rank() == 2:
            ctypes.PyDLL(None).sleep(2)  # with the GIL, so no cycle ends
        with pytest.raises(bps.JobError) as caught:  # noqa: PT012
            if bps.rank() == 1:
                time.sleep(0.5)
                with mock.patch.object(all_to_all, "_VERDICT_SECONDS", 0.1):
                    bps.default_job().engine.pipeline.abort("found the real cause")
                    bps.barrier()
            bps.barrier()
        return str(caught.value)

    assert all("found the real cause" in told for told in two.run(going(way, work), 3))


@pytest.mark.slow("pytorch")
def test_calls_that_a_firewall_drops_are_given_up_before_the_others_give_up(two):
    def work():
        dial = Outlet.dial
        with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
            place = full.getsockname()

            def unanswered(outlet, rank, seconds):
                return dial(outlet._replace(port=place[1]) if rank else outlet, rank, seconds)

            with socket.create_connection(place):
                os.environ["BPSCOMPRESS_TIMEOUT"] = "8"
                rejoin(unanswered)
        return bps.allgather_object(bps.rank())

    assert two.run(work) == [[0, 1]] * 2


@pytest.mark.parametrize("is_apart", [False, True])
def test_a_job_leaves_no_descriptor_for_the_collector_to_close(two, is_apart):
    def work():
        counts = []
        gc.disable()
        try:
            for _ in range(4):
                rejoin(is_apart=is_apart)
                counts.append(len(os.listdir("/proc/self/fd")))
        finally:
            gc.enable()
        return counts[-1] - counts[0]

    assert max(two.run(work)) < 4


AFTER_THE_MAIN_THREAD = """
import threading, bpscompress as bps, bpscompress.transport.gloo

def main():
    threading.main_thread().join()
    bps.init()
    print(bps.allgather_object(bps.rank()))
    bps.shutdown()

threading.Thread(target=main).start()
"""


@pytest.mark.slow("pytorch")
def test_a_thread_that_outlives_the_main_one_may_join(cluster):
    cluster.variables, command = APART, [sys.executable, "-c", AFTER_THE_MAIN_THREAD]
    for rank in [cluster.start(command, **own) for own in variables_for(2)]:
        assert (rank.wait(120), "[0, 1]" in rank.output) == (0, True), rank.output


def test_an_altered_payload_fails_the_job(two):
    def work(relays):
        for relay in relays:
            relay.edit = lambda data, _: data[:-1] + bytes([data[-1] ^ (len(data) > 1000)])
        with pytest.raises(bps.JobError) as caught:
            bps.push_pull(np.ones(1_000_000), "w")
        return str(caught.value)

    for told in two.run(relayed(work), BPSCOMPRESS_SECRET="a phrase of some length"):
        assert "altered, repeated or reordered" in told


BY_NAME = """
import datetime, socket, subprocess, torch.distributed as dist
from bpscompress.transport.addresses import own_by_name

subprocess.run("ip link set lo up".split(), check=True)
for name in ("127.0.0.7", "192.0.2.1"):
    socket.sethostname(name)
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, datetime.timedelta(seconds=30))
    listening = subprocess.check_output("ss -Hltn".split(), text=True)
    print(own_by_name(), listening.split()[3].rpartition(":")[0])
    del group
"""


@pytest.mark.slow("pytorch")
@needs_namespaces
def test_without_an_interface_a_rank_listens_where_gloo_does(jobs):
    apart = "unshare", "--map-root-user", "--net", "--uts"
    done = jobs.call([*apart, sys.executable, "-c", BY_NAME], GLOO_SOCKET_IFNAME=None)
    assert done.stdout.splitlines() == ["127.0.0.7 127.0.0.7", "127.0.0.1 127.0.0.1"], done.stderr


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({"GLOO_SOCKET_IFNAME": "lo,eth7"}, "127.0.0.1"),
        ({"GLOO_SOCKET_IFNAME": "lo", "GLOO_DEVICE_TRANSPORT": "TCP"}, "127.0.0.1"),
        ({"GLOO_SOCKET_IFNAME": "lo", "GLOO_DEVICE_TRANSPORT": "TCP_TLS"}, None),
    ],
)
def test_payloads_take_gloos_first_interface_and_never_go_around_its_tls(two, variables, address):
    def work():
        from bpscompress.transport.gloo import _own_address

        return _own_address(read_settings("worker", {**os.environ, **variables}))

    assert two.run(work) == [address] * 2
