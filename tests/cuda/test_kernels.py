"""What the conformance suite lacks for the CUDA kernels. `Twins` compares every byte."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

import bpscompress as bps
import gpu
from bpscompress.compression import cuda
from bpscompress.compression.built_in import BUILT_IN
from reference import CODECS, STATEFUL, End, gradient, through_codec

pytestmark = [*gpu.needs_a_device, pytest.mark.filterwarnings("ignore:.*training suffers")]
ON_CUDA = [name for name, info in BUILT_IN.items() if info.cuda]
CASES = {case: each for case, each in CODECS.items() if each.get("compressor", "none") in ON_CUDA}
each_codec = pytest.mark.parametrize("params", CASES.values(), ids=CASES)
TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
STATES = [{}, {"ef": "vanilla"}, {"momentum": "nesterov", "mu": 0.9}, STATEFUL]


@each_codec
@settings(max_examples=30)
@given(data=st.data(), dtype=st.sampled_from(TYPES), state=st.sampled_from(STATES))
def test_any_bits_at_any_start_give_the_cpus_bytes(params, data, dtype, state):
    size, width = data.draw(st.integers(0, 700)), np.dtype(dtype).itemsize
    step = data.draw(st.sampled_from([4000, 4 * 259]))
    twins = gpu.Twins(size, dtype, partition_bytes=step, **params, **state)
    for lr in (0.1, 0.3, 0):
        x = data.draw(arrays("f4" if width == 4 else "u2", size)).view(dtype)
        offset = width * data.draw(st.integers(0, 3))
        assert twins.decompress(twins.compress(x, lr, offset), offset=offset).shape == x.shape


@each_codec
@pytest.mark.parametrize("state", STATES, ids=["no state", "residual", "momentum", "both"])
def test_each_kind_of_state_follows_the_arithmetic_from_a_misaligned_start(params, state):
    size = 9001
    twins, reference = gpu.Twins(size, **params, **state), End(params | state, size, size)
    for step in range(3):
        g = gradient(size, step)
        result = twins.decompress(twins.compress(g, offset=4 * step), offset=4 * step)
        assert_array_equal(result, reference.send(g))


@pytest.mark.parametrize("block", [1, 5, 64, 255, 257, 1000, 8192, 8193, 10**12])
@pytest.mark.parametrize("params", [CODECS["onebit"], CODECS["quantize-4"], CODECS["quantize"]])
def test_blocks_of_any_length_follow_the_arithmetic(params, block):
    size, params = min(300 * block + 3, 20_011), params | {"block": block, "ef": "vanilla"}
    twins, reference = gpu.Twins(size, **params), End(params, size, size)
    for step in range(2):
        g = gradient(size, step)
        assert_array_equal(twins.decompress(twins.compress(g)), reference.send(g))


@pytest.mark.parametrize("codec", ["onebit", "dithering-l2", "topk", "float16"])
def test_a_partition_of_more_tiles_than_a_block_has_threads(codec):
    x = np.round(gradient(2_200_001, 0), 1)
    twins = gpu.Twins(x.size, partition_bytes=x.nbytes, **CODECS[codec])
    assert_array_equal(twins.decompress(twins.compress(x)), through_codec(x, CODECS[codec]))


@pytest.mark.parametrize("k", [0.0005, 0.01, 0.3])
@pytest.mark.parametrize("state", STATES, ids=["no state", "residual", "momentum", "both"])
def test_topk_finds_large_keys_that_share_quads_among_zeros_and_denormals(k, state):
    """Its bound counts each quad once, and it never loads a quad of zeros until it needs ties."""
    x = gradient(70_003, 0) * np.repeat(gradient(17_501, 1) > 2, 4)[:70_003]
    x[5::1001] = 1e-44
    twins = gpu.Twins(x.size, compressor="topk", k=k, **state)
    for step in range(2):
        twins.decompress(twins.compress(np.roll(x, step)))


def test_sums_run_in_the_cpus_order():
    """The large terms put the mean just between two float32. Each small one is lost beside them,
    so where they land decides which way it rounds."""
    size, magnitudes = 2**15, set()
    for seed in range(60):
        random, x = np.random.default_rng(seed), np.zeros(size, "f4")
        places = random.choice(random.choice([64, 512, size]), 6, replace=False)
        x[places] = [1, 2.0**-24, *[2.0**-54] * 4]
        magnitudes.add(bytes(gpu.Twins(size, **CODECS["onebit"]).compress(x)[12:16]))
    assert len(magnitudes) == 2


@each_codec
def test_a_damaged_payload_is_refused_or_decoded_as_on_the_cpu(params):
    twins, random = gpu.Twins(900, partition_bytes=2000, **params), np.random.default_rng(0)
    sound, refused = twins.compress(gradient(900, 0)), 0
    for place in [0, *random.integers(len(sound), size=40), *range(-8, 0)]:
        payload = bytearray(sound)
        payload[place] ^= 1 << int(random.integers(8))
        out = gpu.Array(np.full(900, 7, "f4"))
        try:
            expected = twins.cpu.decompress(payload)
        except bps.PayloadError as error:
            refused, expected, text = refused + 1, np.full(900, 7), str(error)
            with pytest.raises(bps.PayloadError) as raised:
                twins.ours.decompress(payload, out)
            assert str(raised.value) == text
        else:
            twins.ours.decompress(payload, out)
        assert_array_equal(out.get(), expected)
    assert refused


def test_a_tensor_too_large_for_one_launch_is_whole_or_untouched(monkeypatch):
    monkeypatch.setattr(cuda, "_LAUNCH_ELEMENTS", 1000)
    twins = gpu.Twins(5000, partition_bytes=1200, **CODECS["topk"], **STATEFUL)
    payload, out = twins.compress(gradient(5000, 0)), gpu.Array(np.ones(5000, "f4"))
    assert np.count_nonzero(twins.decompress(payload)) == 50
    payload[-1] = 255
    with pytest.raises(bps.PayloadError, match="indices are damaged"):
        twins.ours.decompress(payload, out)
    assert (out.get() == 1).all()


def test_a_built_in_codec_without_cuda_kernels_goes_through_the_host(monkeypatch):
    monkeypatch.setitem(BUILT_IN, "quantize", replace(BUILT_IN["quantize"], cuda=False))
    monkeypatch.delattr(cuda, "encode")
    monkeypatch.delattr(cuda, "decode")
    params = CODECS["quantize"] | STATEFUL
    twins, reference = gpu.Twins(900, **params), End(params, 900, 900)
    for step in range(2):
        g = gradient(900, step)
        assert_array_equal(twins.decompress(twins.compress(g)), reference.send(g))


@pytest.mark.parametrize("bits", [1, 2])
@pytest.mark.parametrize("k", ["0.01%", "4.4%", "60%", "100%"])
@pytest.mark.parametrize("block", [1, 3, 257, 4096, 8193, 2**20])
def test_chunks_of_any_length_give_the_cpus_bytes(block, k, bits):
    size = min(20 * block + 2, 20_011)
    twins = gpu.Twins(size, compressor="chunked", k=k, bits=bits, block=block, **STATEFUL)
    for step in range(2):
        twins.decompress(twins.compress(np.round(gradient(size, step), 1)))


@pytest.mark.parametrize("bits", [1, 2])
@pytest.mark.parametrize("k", [1, 440, 5000])
def test_chunked_leaves_out_what_the_cpu_leaves_out(k, bits):
    block = 10_000
    x, at = gradient(block, 0), np.arange(block)
    chunks = [
        x * np.where(at % 17, 1e-3, 1),
        np.sign(x) * np.where(at < 9500, 1e-3, 1),
        x * np.where(at == block - 1, 1e6, 1),
        x * 10.0 ** np.linspace(-20, 20, block),
        x * (at % 1000 == 999),
        x * 0,
        x * 1e-44,
        np.sign(x) * 3.4e38,
        -np.ones(block),
    ]
    x = np.concatenate(chunks).astype("f4")
    twins = gpu.Twins(x.size, compressor="chunked", k=k, bits=bits, block=block, gain=1.3)
    for each in (x, np.zeros_like(x)):
        twins.decompress(twins.compress(each))


def test_chunked_sums_in_the_cpus_order():
    """The large terms put the mean just between two float32, and half of it decides whether the
    last element is sent. The small terms are lost unless they come first."""
    large, small = [1020, 3.5 + 2.0**-14], [2.0**-45] * 1021
    sent = set()
    for terms in (large + small, small + large):
        x = np.float32([*terms, 0.5])
        twins = gpu.Twins(x.size, compressor="chunked", k="100%")
        sent.add(np.count_nonzero(twins.decompress(twins.compress(x))))
    assert sent == {2, 3}


def test_chunked_takes_whole_partitions_as_local_steps_send_them():
    x = gradient(1_024_000 + 70_001, 0)
    params = {"compressor": "chunked", "k": "4.4%", "block": 2**20, "gain": 1.3, "ef": "none"}
    twins = gpu.Twins(x.size, partition_bytes=4_096_000, **params)
    twins.decompress(twins.compress(x))


@pytest.mark.parametrize("ones", [0.002, 0.5, 0.97, 1])
@pytest.mark.parametrize(("k", "bits"), [(1, 1), (0.044, 1), (0.044, 2), ("100%", 2)])
def test_chunked_decodes_any_codes_as_the_cpu_does(k, bits, ones):
    size = 30_001
    twins = gpu.Twins(size, compressor="chunked", k=k, bits=bits, block=2**20)
    payload, start = twins.cpu.compress(gradient(size, 0)), 16 + 2 * bits
    noise = np.random.default_rng(0).random(8 * (len(payload) - start)) < ones
    payload[start:] = np.packbits(noise).tobytes()
    twins.decompress(payload)
