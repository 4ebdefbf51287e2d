"""Horovod's calls as the core has them, on arrays, and against NumPy."""

import json
import math
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bpscompress as bps
from bpscompress.frontend import horovod as hvd
from bpscompress.frontend.collectives import Reduction, start_allgather, start_alltoall
from bpscompress.frontend.process_sets import members
from bpscompress.transport.lanes import Lane
from bpscompress.transport.worker import ZmqWorkerLink
from forked import run_forked
from reference import CODECS, STATEFUL, Exchange, gradient

SMALL = {"BYTEPS_PARTITION_BYTES": 4096}


def reduce(array, op, name=None, scales=(1, 1), among=hvd.global_process_set):
    return Reduction(among, op, name, scales).of(np.asarray(array))


def values(rank, dtype, shape=(50, 61)):
    return np.random.default_rng(rank).integers(dtype[0] == "u" or -3, 5, shape).astype(dtype)


def test_min_max_product_and_scaled_integers_match_numpy(backend):
    def work():
        for dtype in ("int8", "uint8", "int64", "float16", "float64"):
            every = np.stack([values(rank, dtype) for rank in range(3)])
            for op, expected in ((hvd.Min, np.min), (hvd.Max, np.max), (hvd.Product, np.prod)):
                result = reduce(every[bps.rank()], op)
                assert_array_equal(result, expected(every, 0).astype(dtype), strict=True)
        assert reduce(1.0 + bps.rank(), hvd.Max, scales=(-2, 10)) == -20
        assert reduce(np.empty((0, 2)), hvd.Min).shape == (0, 2)
        own = np.int8([7, -7, 100])
        assert reduce(own, hvd.Sum, scales=(0.5, 0.5)).tolist() == [4, -4, 75]
        assert reduce(own, hvd.Average, scales=(3, 0.25)).tolist() == [5, -5, 75]
        for op, scales in ((hvd.Product, (1, 1)), (hvd.Sum, (2, 1)), (hvd.Sum, (1e30, 1e-30))):
            with pytest.raises(bps.Error, match="does not fit int8"):
                reduce(own, op, scales=scales)

    backend(work, 3, **SMALL)


def test_alltoall_gives_each_worker_its_own_rows_and_no_others(backend):
    splits = np.array([[0, 700, 2], [5, 0, 0], [300, 1, 1500]])

    def rows(source, target):
        return values(3 * source + target, "float32", (splits[source, target], 3))

    def work():
        job, rank = bps.default_job(), bps.rank()
        own = np.concatenate([rows(rank, target) for target in range(3)])
        received, counts = start_alltoall(job, own, splits[rank], "x").wait()
        assert_array_equal(received, np.concatenate([rows(x, rank) for x in range(3)]))
        assert counts.tolist() == splits[:, rank].tolist()
        assert bps.stats().tensors["x"].received_bytes < received.nbytes + 1000
        even, _ = start_alltoall(job, np.arange(3) + 10 * rank, None, None).wait()
        assert even.tolist() == [rank, 10 + rank, 20 + rank]
        for bad in ([1, 1], [3, 1, -1], [1, 1, 2], [1.0, 1.0, 1.0]):
            with pytest.raises(bps.ConfigError, match="splits must"):
                start_alltoall(job, np.ones(3), bad, None)

    backend(work, 3, **SMALL)


def disagree_and_go_on():
    odd, job = bps.rank() == 1, bps.default_job()
    calls = {
        "the shape": lambda x: bps.push_pull(x[: 900 if odd else None], "w"),
        "the type": lambda x: bps.push_pull(x.view("i8") if odd else x, "w"),
        "root_rank": lambda x: bps.broadcast(x, "w", int(odd)),
        "average": lambda x: bps.push_pull(x, "w", odd),
        "the call": lambda x: reduce(x, hvd.Min if odd else hvd.Max, "w"),
        r"\(-1, 2\)": lambda x: start_allgather(job, x.reshape(-1, 1 + odd), "w").wait(),
    }
    for told, call in calls.items():
        own = np.full(20_000, 1.0 + bps.rank())
        before = bps.push_pull_async(np.ones(5000), "other")
        with pytest.raises(bps.MismatchError, match=f"disagree on 'w'.*{told}"):
            call(own)
        assert (own == 1 + bps.rank()).all()
        assert (bps.push_pull(own, "w") == (1 + bps.size()) / 2).all()
        assert (before.wait() == 1).all()


def test_workers_that_disagree_each_get_an_error_and_the_job_goes_on(backend):
    backend(disagree_and_go_on, 3, **SMALL)


@pytest.mark.slow("faults")
def test_so_do_workers_that_sum_within_their_hosts(jobs):
    run_forked(jobs, disagree_and_go_on, 4, 2, hosts=2, **SMALL)


def train_unevenly():
    """Worker 0 has no batch at all, and each other has two more than the one before."""
    size, settings = bps.size(), CODECS["randomk"] | STATEFUL
    reference, steps = Exchange(settings, size, 3000, 1024, "w"), 2 * (size - 1)
    if bps.rank():
        bps.declare("w", **settings)
    for step in range(steps + 1):
        if step == 2 * bps.rank():
            time.sleep(0.2 * (step == steps))
            assert hvd.join() == size - 1
        has_batch = [step < 2 * rank or step == steps for rank in range(size)]
        every = [gradient(3000, rank, step) * has_batch[rank] for rank in range(size)]
        expected = reference.push_pull(every, 0.1)
        if has_batch[bps.rank()]:
            result = bps.push_pull(every[bps.rank()].copy(), "w", lr=0.1)
            assert_allclose(result, expected, 1e-4, 1e-5)
            assert reduce(1.0, hvd.Sum) == sum(has_batch)
            assert reduce(1.0, hvd.Average) == pytest.approx(sum(has_batch) / size)


def test_a_worker_that_has_joined_adds_zeros_and_keeps_its_residual_in_step(backend):
    backend(train_unevenly, 3, **SMALL)


@pytest.mark.slow("faults")
def test_so_does_one_that_sums_within_its_host(jobs):
    run_forked(jobs, train_unevenly, 4, 2, hosts=2, BYTEPS_MIN_COMPRESS_BYTES=0, **SMALL)


def test_other_calls_than_sums_fail_while_a_worker_has_joined(backend):
    def work():
        calls = bps.barrier, lambda: reduce(1.0, hvd.Min), lambda: bps.allgather(np.ones(2), "x")
        for _ in range(2):
            for call in calls if bps.rank() else ():
                with pytest.raises(bps.MismatchError, match=r"join\(\) on worker 0"):
                    call()
            assert hvd.join() == 1
            assert [call() for call in calls][1] == 1

    backend(work, 2)


@pytest.mark.parametrize("late_for", ["the first server", "the second server"])
def test_a_worker_that_is_still_greeting_the_servers_hears_who_has_joined(jobs, late_for):
    def work():
        def slowly(link, *arguments):
            poll, due = link.poll, time.monotonic() + 0.5

            def poll_and_enter_late(seconds):
                while held and time.monotonic() > due:
                    send(*held.pop())
                return poll(seconds)

            time.sleep(0.5 * (late_for == "the first server"))
            link.poll, Lane.send = poll_and_enter_late, send
            greet(link, *arguments)

        def send_unless_second(lane, entry):
            entered.append(lane)
            held.append((lane, entry)) if len(entered) == 2 else send(lane, entry)

        send, entered = Lane.send, []
        rank, greet, held = bps.rank(), ZmqWorkerLink._await_servers, []
        bps.shutdown()
        if rank:
            ZmqWorkerLink._await_servers = slowly
            Lane.send = send_unless_second if late_for == "the second server" else send
        bps.init()
        assert not rank or reduce(1.0, hvd.Sum) == 1
        return hvd.join()

    assert jobs.run(work, 2, 2, BPSCOMPRESS_TIMEOUT=8) == [1, 1]


def test_a_worker_that_leaves_without_joining_is_named(jobs):
    done = jobs.launch(lambda: bps.rank() or hvd.join())
    assert done.returncode == 1
    assert "left while others were waiting for it in join()" in done.stderr


def test_process_sets_come_and_go_and_count_their_own_calls(backend):
    def work():
        ends, rank = hvd.ProcessSet([2, 0]), bps.rank()
        assert (ends.process_set_id, ends.size(), ends.ranks) == (None, None, [0, 2])
        with pytest.raises(bps.ConfigError, match="not in use"):
            members(ends)
        assert hvd.add_process_set(ends) is ends
        middle = hvd.add_process_set([1])
        assert [x.process_set_id for x in (hvd.global_process_set, ends, middle)] == [0, 1, 2]
        assert (hvd.global_process_set.ranks, ends.size()) == ([0, 1, 2], 2)
        for twin in ([0, 2], range(3)):
            with pytest.raises(ValueError, match="already"):
                hvd.add_process_set(twin)
        if ends.included():
            assert (ends.rank(), reduce(rank, hvd.Sum, among=ends)) == (rank // 2, 2)
            assert hvd.broadcast_object(rank, 2, process_set=ends) == 2
            with pytest.raises(bps.ConfigError, match="root_rank is 1"):
                hvd.broadcast_object(rank, 1, process_set=ends)
        else:
            with pytest.raises(bps.ConfigError, match="worker 1 is not in the process set"):
                hvd.barrier(ends)
        assert reduce(rank, hvd.Sum) == 3
        removed = [hvd.remove_process_set(x) for x in (ends, ends, hvd.global_process_set)]
        assert (removed, ends.process_set_id) == ([True, False, False], None)
        assert hvd.add_process_set([0, 1]).process_set_id == 1

    backend(work, 3)


def test_the_gradients_of_min_max_and_product_follow_their_definitions(run):
    every = np.array([[1.0, 0, 0, 2], [1, 3, 0, -1], [4, 5, 2, 3]])

    def work():
        how = (Reduction(hvd.global_process_set, op, None) for op in (hvd.Min, hvd.Product))
        return [each.gradient(every[bps.rank()], np.full(4, 1.0 + bps.rank())) for each in how]

    least, product = np.array(run(work, 3)).swapaxes(0, 1)
    assert_allclose(least, 6 * np.array([[0.5, 1, 0.5, 0], [0.5, 0, 0.5, 1], [0, 0, 0, 0]]))
    others = [math.prod(np.delete(every, rank, 0)) for rank in range(3)]
    assert_allclose(product, 6 * np.array(others))


def test_a_timeline_has_the_calls_between_its_start_and_its_stop(alone, tmp_path):
    reduce(1.0, hvd.Sum, "before")
    hvd.start_timeline(path := tmp_path / "new folder/timeline.json")
    with pytest.raises(ValueError, match="already"):
        hvd.start_timeline(path)
    reduce(1.0, hvd.Sum, "during")
    hvd.stop_timeline()
    reduce(1.0, hvd.Sum, "after")
    assert {x["args"]["name"] for x in json.loads(path.read_text())["traceEvents"]} == {"during"}
