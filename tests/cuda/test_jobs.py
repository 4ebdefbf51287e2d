"""Workers on a GPU, with servers and other workers on the CPU."""

import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bpscompress as bps
import gpu
from bpscompress.compression import cuda
from codec_cases import each_codec
from interrupting import contents_of
from reference import CODECS, STATEFUL, Exchange, gradient, through_values
from rounds import SIZE, SMALL_PARTITIONS, all_codecs, assert_all_codecs_follow_the_arithmetic

pytestmark = gpu.needs_a_device


def test_workers_on_devices_and_on_the_host_get_the_same_bits(jobs):
    def work():
        if bps.rank() == 2:
            return all_codecs()
        kind, device = [gpu.Array, gpu.Packed][bps.rank()], bps.rank() % gpu.DEVICES
        results = all_codecs(lambda array: kind(array, device=device))
        return {key: result.get() for key, result in results.items()}

    assert_all_codecs_follow_the_arithmetic(jobs.run(work, 3, 2, **SMALL_PARTITIONS))
    assert "through the host" not in jobs.stderr


def test_checkpoints_move_between_devices_and_the_host_and_nan_restarts_all(jobs):
    names = ["onebit", "topk", "quantize-4"]

    def run(steps, on_gpu):
        def work():
            results = []
            for name in names:
                bps.declare(name, **CODECS[name], **STATEFUL)
            if steps[0]:
                bps.load_state("saved")
            for step in steps:
                for name in names:
                    g = gradient(SIZE, bps.rank(), step)
                    g[5] = np.inf if (step, bps.rank()) == (3, 1) else g[5]
                    result = bps.push_pull(gpu.Array(g) if on_gpu else g, name, lr=1 / (1 + step))
                    results.append(result.get() if on_gpu else result)
            bps.save_state("saved")
            return results

        return jobs.run(work, **SMALL_PARTITIONS)[0]

    unbroken = run(range(6), False)
    saved = contents_of(jobs.cwd / "saved")
    assert np.isnan(unbroken[9][:1000]).all()
    assert_array_equal(run([0, 1], False) + run([2, 3, 4], True) + run([5], False), unbroken)
    assert contents_of(jobs.cwd / "saved") == saved


def tentative_round(array):
    job, found = bps.default_job().engine, cuda.find("w", array)
    operation = job.sum("w", (np.dtype("f4"), (SIZE,)), True, tentative=True)
    job.start(operation, found or array)
    job.wait(operation)
    return array.get() if found else array


@each_codec
@pytest.mark.filterwarnings("ignore:.*training suffers")
@pytest.mark.parametrize("on_host", [(), (1, 3, 5)], ids=["staying", "moving"])
def test_a_round_that_is_not_kept_is_taken_back_on_the_device(alone, params, on_host):
    params = params | STATEFUL
    bps.declare("w", **params)
    reference = Exchange(params, 1, SIZE, SIZE, "w")
    for step in range(7):
        g = gradient(SIZE, 0, step)
        g[5] = np.inf if step == 3 else g[5]
        result = tentative_round(g.copy() if step in on_host else gpu.Array(g))
        if step not in (2, 3):
            bps.default_job().engine.keep(["w"])
            assert_array_equal(result, reference.push_pull([g]))


@gpu.needs_the_emulated_device
def test_such_a_round_costs_no_copy_and_no_wait_of_its_own(alone):
    bps.declare("w", **CODECS["onebit"], **STATEFUL)
    array = gpu.Array(gradient(SIZE, 0))
    array.get = lambda: None
    for _ in range(3):
        before = gpu.counts("copy", "wait")
        tentative_round(array)
        bps.default_job().engine.keep(["w"])
    # The tasks go up and the payload down, and then the result up.
    assert (gpu.counts("copy", "wait") - before).tolist() == [3, 2]


def test_bfloat16_is_averaged_and_traced(jobs):
    params = CODECS["topk"] | STATEFUL
    gradients = [gradient(SIZE, rank).astype(ml_dtypes.bfloat16) for rank in range(2)]

    def work():
        bps.declare("w", **params)
        own = gradients[bps.rank()]
        if bps.rank() == 0:
            return [bps.push_pull(gpu.Packed(own), name).get() for name in ("w", "plain")]
        return [bps.push_pull(own.copy(), name) for name in ("w", "plain")]

    trace = {"BYTEPS_TRACE_ON": 1, "BYTEPS_TRACE_START_STEP": 1}
    exact = [each.astype("f4") for each in gradients]
    expected = Exchange(params | {"values": "bfloat16"}, 2, SIZE, 2000, "w").push_pull(exact)
    for compressed, plain in jobs.run(work, **SMALL_PARTITIONS, **trace):
        assert_array_equal(compressed.astype("f4"), expected)
        assert_array_equal(plain.astype("f4"), through_values(sum(exact) / 2, "bfloat16"))
    events = json.loads((jobs.cwd / "trace/0/comm.json").read_text())["traceEvents"]
    for stage in ("encode", "decode"):
        assert [event["dur"] > 0 for event in events if event["name"] == stage] == [True] * 4
