"""Arrays on a GPU, as `Compressor` and a job of one take them."""

import ctypes
import gc
import sys
import warnings
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bpscompress as bps
import gpu
from bpscompress.compression import cuda
from bpscompress.device import driver
from reference import CODECS, STATEFUL, End, Exchange, gradient

pytestmark = gpu.needs_a_device
each_protocol = pytest.mark.parametrize("kind", [gpu.Array, gpu.Packed])
TOPK, N = CODECS["topk"] | STATEFUL, 3000


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    gpu.forget_queues()
    cuda._said.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*through the host")
        yield
    gpu.forget_queues()


@each_protocol
def test_compress_and_decompress_wait_for_the_producers_stream(kind):
    x, compressor = gradient(N, 0), bps.Compressor(N, **TOPK)
    expected = End(TOPK, N, N).send(x)
    payload = compressor.compress(kind(np.zeros_like(x)).produce_later(x, 0.1))
    out = kind(np.zeros_like(x)).produce_later(x, 0.1)
    compressor.decompress(payload, out)
    with driver.on(0):
        driver.call("cuStreamSynchronize", out.stream)
    assert_array_equal(out.get(), expected)


def test_an_array_that_names_no_stream_waits_for_the_default_one():
    x, array = gradient(N, 0), gpu.Array(np.zeros(N, "f4"))
    source = gpu.Array(x)
    with driver.on(0):
        gpu.libcuda("cuMemcpyDtoDAsync_v2", array.pointer, source.pointer, x.nbytes, 0)
    assert bps.Compressor(N).compress(array) == bps.Compressor(N).compress(x)


@each_protocol
def test_a_slow_producer_holds_up_neither_the_caller_nor_the_hosts_tensors(alone, kind):
    x = gradient(N, 0)
    bps.declare("slow", **TOPK)
    quick = bps.push_pull(kind(x), "quick")
    slow = kind(np.zeros_like(x)).produce_later(x, 2)
    handle = bps.push_pull_async(slow, "slow", priority=9)
    bps.push_pull(x.copy(), "on the host")
    assert not handle.done()
    assert handle.wait() is slow
    assert_array_equal(slow.get(), Exchange(TOPK, 1, N, N, "slow").push_pull([x]))
    assert_array_equal(quick.get(), x)


@each_protocol
def test_the_array_lives_as_long_as_its_exchange_and_no_longer(alone, kind):
    array = kind(np.zeros(N, "f4")).produce_later(gradient(N, 0), 0.2)
    held = weakref.ref(array if kind is gpu.Array else array.seen)
    memory = array.memory, array.source
    handle = bps.push_pull_async(array, "w")
    del array
    assert held() is not None
    handle.wait()
    del handle
    bps.push_pull(np.ones(3), "later")
    gc.collect()
    assert held() is None
    assert_array_equal(memory[0].to_host().view("f4"), gradient(N, 0))


@pytest.mark.parametrize("codec", ["onebit", "topk", "own"])
@pytest.mark.parametrize("other", [None, pytest.param(1, marks=gpu.needs_two_devices)])
def test_state_follows_a_tensor_between_devices_and_the_host(codec, other):
    params = CODECS[codec] | STATEFUL
    compressor, reference = bps.Compressor(N, **params), End(params, N, N)
    for step, device in enumerate([0, 0, other, other, 0, None, 0]):
        g = gradient(N, step)
        payload = compressor.compress(g if device is None else gpu.Array(g, device=device))
        out = compressor.decompress(payload, gpu.Packed(g, device=device or 0))
        assert_array_equal(out.get(), reference.send(g))


def test_the_callers_context_is_left_as_it_was():
    def context():
        found = ctypes.c_void_p()
        gpu.libcuda("cuCtxGetCurrent", ctypes.addressof(found))
        return found.value

    before = context()
    bps.Compressor(N, **TOPK).compress(gpu.Packed(gradient(N, 0), device=gpu.DEVICES - 1))
    assert context() == before


@each_protocol
@pytest.mark.parametrize("view", [np.transpose, lambda a: a[::-1, ::-1].T], ids=["T", "reversed"])
def test_another_order_goes_through_the_host_with_one_warning(alone, kind, view):
    bps.declare("w", **TOPK)
    reference = Exchange(TOPK, 1, N, N, "w")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(2):
            x = gradient(N, step).reshape(50, 60)
            result = bps.push_pull(kind(x, view=view), "w").get()
            assert_array_equal(result.ravel(), reference.push_pull([view(x)]))
    assert ["C order" in str(each.message) for each in caught] == [True]


@each_protocol
def test_an_array_with_gaps_can_be_read_but_not_written(alone, kind):
    x = gradient(2 * N, 0)
    array, compressor = kind(x, view=lambda a: a[::2]), bps.Compressor(N)
    with pytest.warns(UserWarning, match="C order"):
        payload = compressor.compress(array)
    assert payload == bps.Compressor(N).compress(x[::2])
    with pytest.raises(bps.ConfigError, match="w: the array has gaps"):
        bps.push_pull(array, "w")
    with pytest.raises(bps.ConfigError, match="contiguous"):
        compressor.decompress(payload, array)


def test_an_array_that_starts_inside_an_element_is_whole():
    x = gradient(N, 0)
    compressor, out = bps.Compressor(N), gpu.Array(np.zeros_like(x), offset=3)
    with pytest.warns(UserWarning, match="aligned"):
        compressor.decompress(compressor.compress(gpu.Array(x, offset=1)), out)
    assert_array_equal(out.get(), x)


@each_protocol
@pytest.mark.parametrize("shape", [(), (0, 3), (4, 1, 5)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint64"])
def test_every_call_takes_every_type_and_shape(alone, kind, dtype, shape):
    x = (1 + np.arange(np.prod(shape))).astype(dtype).reshape(shape)
    assert_array_equal(bps.push_pull(kind(x), "sum").get(), x)
    assert_array_equal(bps.broadcast(kind(x), "copy").get(), x)
    assert_array_equal(bps.allgather(kind(x), "all"), np.atleast_1d(x))


def test_bad_arrays_are_refused_by_name(alone):
    x = gradient(N, 0)
    frozen, stray = gpu.Array(x), gpu.Array(x)
    frozen.read_only = True
    with pytest.raises(bps.ConfigError, match="w: the array is read-only"):
        bps.push_pull(frozen, "w")
    with pytest.raises(bps.ConfigError, match="w: complex64 is not supported"):
        bps.push_pull(gpu.Packed(x.astype("c8")), "w")
    with pytest.raises(bps.ConfigError, match="must hold 3000 float32, not 3000 bfloat16"):
        bps.Compressor(N).compress(gpu.Packed(x.astype(ml_dtypes.bfloat16)))
    stray.memory = type("OnTheHost", (), {"pointer": x.ctypes.data})
    with pytest.raises(bps.ConfigError, match=r"w: cannot use this Array: CUDA: invalid"):
        bps.push_pull(stray, "w")


def test_tensorflows_tensors_take_no_stream_and_are_never_written(alone):
    class EagerTensor(gpu.Packed):
        """As TensorFlow 2.21 exports one: it refuses a stream, and waits for its own work."""

        __module__ = "tensorflow.python.framework.ops"

        def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
            if stream is not None:
                raise RuntimeError("tf.Tensor does not support DLPack export with a stream")
            with driver.on(self.device):
                driver.call("cuStreamSynchronize", self.stream)
            return super().__dlpack__(self.stream)

    x = gradient(N, 0)
    tensor = EagerTensor(np.zeros_like(x)).produce_later(x, 0.1)
    assert bps.Compressor(N, **TOPK).compress(tensor) == bps.Compressor(N, **TOPK).compress(x)
    assert_array_equal(bps.allgather(tensor, "all"), x)
    with pytest.raises(bps.ConfigError, match="w: the array is read-only"):
        bps.push_pull(tensor, "w")


def test_without_the_kernels_arrays_go_through_the_host_with_one_warning(alone, monkeypatch):
    monkeypatch.setattr(cuda, "built_for", lambda: None)
    bps.declare("w", **TOPK)
    reference, compressor = Exchange(TOPK, 1, N, N, "w"), bps.Compressor(N)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(2):
            x = gradient(N, step)
            array = gpu.Packed(np.zeros_like(x)).produce_later(x, 0.05)
            assert_array_equal(bps.push_pull(array, "w").get(), reference.push_pull([x]))
            compressor.decompress(compressor.compress(gpu.Array(x)), array)
            assert_array_equal(array.get(), x)
    assert ["no CUDA kernels" in str(each.message) for each in caught] == [True]


@gpu.needs_the_emulated_device
def test_kernels_that_cannot_load_give_way_to_the_host_and_say_why():
    x = gradient(N, 0)
    gpu.fail_next("load", 209)
    with pytest.warns(UserWarning, match="cannot run on GPU 0: .* while loading the kernels"):
        assert bps.Compressor(N).compress(gpu.Array(x)) == bps.Compressor(N).compress(x)


@gpu.needs_the_emulated_device
@pytest.mark.parametrize(
    ("call", "status", "text"),
    [
        ("allocate", 2, "out of memory"),
        ("launch", 1, "invalid argument .* while launching a kernel"),
        ("wait for event", 700, "illegal memory access"),
    ],
)
def test_an_error_of_cudas_is_an_exception_and_fails_a_job(alone, call, status, text):
    x, compressor = gradient(N, 0), bps.Compressor(N, **TOPK)
    array = gpu.Packed(x).produce_later(x, 0)
    times = 2 if call == "allocate" else 1  # which is tried again
    gpu.fail_next(call, status, times)
    with pytest.raises(bps.Error, match=f"CUDA: .*{text}"):
        compressor.compress(array)
    assert compressor.compress(array) == bps.Compressor(N, **TOPK).compress(x)

    bps.declare("w", **TOPK)
    gpu.fail_next(call, status, times)
    with pytest.raises(bps.JobError, match=f"worker 0 .*{text}"):
        bps.push_pull(array, "w")


@gpu.needs_the_emulated_device
@pytest.mark.parametrize(("codec", "launches"), [("onebit", 3), ("topk", 9), ("quantize-4", 2)])
def test_partitions_share_launches_and_only_payloads_cross_the_bus(codec, launches):
    size = 300_000
    compressor = bps.Compressor(size, partition_bytes=40_000, **CODECS[codec], **STATEFUL)
    array = gpu.Array(gradient(size, 0))
    names = "launch", "wait", "allocate", "free", "event", "bytes down", "bytes up"
    for _ in range(2):
        before = gpu.counts(*names)
        payload = compressor.compress(array)
        compressor.decompress(payload, array)
    *calls, down, up = gpu.counts(*names) - before
    assert calls == [launches, 2, 0, 0, 0]
    assert down < len(payload) + 30 * 32
    assert up < 2 * len(payload) + 30 * 800


@gpu.needs_the_emulated_device
def test_a_jobs_small_tensors_share_launches(alone):
    arrays = {f"w{i}": gpu.Array(gradient(500, i)) for i in range(100)}
    for name in arrays:
        bps.declare(name, **CODECS["onebit"], **STATEFUL)
    for _ in range(3):
        gate = gpu.Array(np.zeros(1, "f4")).produce_later(np.ones(1, "f4"), 0.5)
        for array in arrays.values():
            array.stream = gate.stream  # as after a backward pass that the host has run ahead of
        before = gpu.counts("wait", "allocate")
        for handle in [bps.push_pull_async(array, name) for name, array in arrays.items()]:
            handle.wait()
        waits, allocations = gpu.counts("wait", "allocate") - before
    assert waits < 15
    assert allocations < 10  # a buffer grows when a launch is the largest so far


@gpu.needs_the_emulated_device
def test_a_jobs_large_tensor_is_encoded_in_one_launch_and_nan_frees_nothing(monkeypatch, alone):
    launches, encode = [], cuda.encode
    monkeypatch.setattr(cuda, "encode", lambda each: (launches.append(len(each)), encode(each)))
    bps.declare("w", values="bfloat16", ef="vanilla")
    x = np.full(1_500_000, np.nan, "f4")
    array = gpu.Array(x)
    for _ in range(2):
        before = gpu.counts("free")
        bps.push_pull(array, "w")
    assert launches == [2, 2]
    assert gpu.counts("free") - before <= 2  # the queue's own two buffers may grow
    assert (bps.push_pull(gpu.Array(np.ones_like(x)), "w").get() == 1).all()


@gpu.needs_the_emulated_device
@pytest.mark.parametrize("params", [TOPK, {"values": "bfloat16"}], ids=["state", "buffers"])
def test_a_full_device_gets_pytorchs_reserve_back_and_another_try(monkeypatch, params):
    x, torch = gradient(N, 0), mock.Mock(Tensor=type(None))
    array = gpu.Array(x)
    monkeypatch.setitem(sys.modules, "torch", torch)
    gpu.forget_queues()
    gpu.fail_next("allocate", 2)
    assert bps.Compressor(N, **params).compress(array) == bps.Compressor(N, **params).compress(x)
    assert torch.cuda.empty_cache.call_count == 1
