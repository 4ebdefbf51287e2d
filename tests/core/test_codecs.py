"""The conformance suite: every codec, on every kernel set, against the NumPy reference."""

import ctypes
import ctypes.util
import math
import os
import platform
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import bpscompress as bps
import gpu
from bpscompress.compression import _kernels
from codec_cases import each_codec, each_codec_at_length, later
from reference import CODECS, STATEFUL, WITHOUT_FEEDBACK, End, gradient, splitmix, through_codec

pytestmark = pytest.mark.filterwarnings("ignore:.*training suffers")
each_kernel_set = pytest.mark.parametrize(
    "kernels", [*_kernels.available(), pytest.param("cuda", marks=gpu.needs_a_device)]
)
FINITE = st.floats(width=32, allow_nan=False, allow_infinity=False)


def make(size, params, kernels="", threads="", **options):
    if kernels == "cuda":
        return gpu.Twins(size, **options, **params)
    with mock.patch.dict(os.environ, BPSCOMPRESS_KERNELS=kernels, BPSCOMPRESS_THREADS=threads):
        return bps.Compressor(size, **options, **params)


def round_trip(compressor, x, lr=None):
    return compressor.decompress(compressor.compress(x, lr))


@each_codec
@each_kernel_set
@pytest.mark.parametrize("size", [1, 33, 70_001, *map(later, [7, 31, 32, 255, 4097])])
def test_rounds_follow_the_arithmetic(params, kernels, size):
    params = params | STATEFUL
    compressor = make(size, params, kernels, partition_bytes=120_000)
    reference = End(params, size, 30_000)
    for step, lr in enumerate([0, 0.1, 0.05, None, 0, 0.2]):
        g = gradient(size, step)
        assert_array_equal(round_trip(compressor, g, lr), reference.send(g, lr))


@each_codec_at_length
@each_kernel_set
@settings(max_examples=60)
@given(x=arrays(np.float32, st.integers(1, 600), elements=FINITE))
def test_any_finite_input_decodes_as_in_numpy_and_stays_finite(params, kernels, x):
    y = round_trip(make(x.size, params, kernels), x)
    assert np.isfinite(y).all()
    # Onebit's float64 sum runs in another order than NumPy's.
    assert_allclose(y, through_codec(x, params), rtol=2e-7 if params.get("scaling") else 0)


@each_codec_at_length
@pytest.mark.skipif(len(_kernels.available()) < 2, reason="this processor has no AVX2 or NEON")
@settings(max_examples=60)
@given(data=st.data(), dtype=st.sampled_from(["float16", "float32", "float64"]))
def test_kernel_sets_give_the_same_bytes(params, data, dtype):
    size = data.draw(st.integers(0, 300))
    params = params | data.draw(st.sampled_from([{}, STATEFUL]))
    fastest, portable = (
        make(size, params, kernels, dtype=dtype) for kernels in _kernels.available()
    )
    for lr in (0.1, 0.3, 0):
        x = data.draw(arrays(dtype, size))
        payload = fastest.compress(x, lr)
        assert payload == portable.compress(x, lr)
        assert fastest.decompress(payload).tobytes() == portable.decompress(payload).tobytes()


@each_codec_at_length
@each_kernel_set
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_float_types_pass_through_float32(params, kernels, dtype):
    x = gradient(100_000, 1).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    own = {} if dtype == "float64" else {"values": dtype}
    y = round_trip(make(x.size, params, kernels, dtype=dtype), x)
    assert y.dtype == dtype
    expected = through_codec(x.astype("f4"), own | params).astype(x.dtype)
    assert_array_equal(y.astype("f8"), expected.astype("f8"))


@each_kernel_set
def test_every_float16_and_every_midpoint_rounds_as_in_numpy(kernels):
    halves = np.arange(0x7800, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate([halves, middles, np.nextafter(middles, 0), -np.nextafter(middles, 1e9)])
    x = x.astype(np.float32)
    assert_array_equal(round_trip(make(x.size, {"fp16": True}, kernels), x), x.astype(np.float16))


@each_codec
@each_kernel_set
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_partition_is_all_nan_and_restarts_alone(params, kernels, bad):
    params = params | STATEFUL
    compressor, reference = make(250, params, kernels, partition_bytes=400), End(params, 250, 100)
    for step in range(4):
        g = gradient(250, step)
        expected = reference.send(g)
        if step == 1:
            g[199], expected[100:200] = bad, np.nan
            reference.m[100:200] = reference.e[100:200] = 0
        assert_array_equal(round_trip(compressor, g), expected)


@each_kernel_set
@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "float64"])
def test_uncompressed_nan_and_inf_stay_in_their_elements(kernels, dtype):
    x = np.array([1.5, np.nan, -np.inf, 3, np.inf], dtype)
    y = round_trip(make(5, {}, kernels, dtype=dtype), x)
    assert_array_equal(y.astype("f8"), x.astype("f8"))


@each_codec
@each_kernel_set
@pytest.mark.parametrize("size", [later(131_072), 140_013])
def test_large_output_is_whole_at_any_alignment_and_stays_in_bounds(params, kernels, size):
    x, compressor = gradient(size, 0), make(size, params, kernels)
    payload, expected = compressor.compress(x), through_codec(x, params)
    for offset in range(1, 9):
        room = np.full(size + 48, 7, np.float32)
        compressor.decompress(payload, room[offset : offset + size])
        assert_array_equal(room, np.pad(expected, (offset, 48 - offset), constant_values=7))


@each_codec
def test_layout_and_alignment_make_no_difference_and_x_is_untouched(params):
    x = gradient(1200, 0).reshape(30, 40)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    forms = [x, np.asfortranarray(x), np.repeat(x, 2, 1)[:, ::2], x.astype(">f4"), misaligned]
    assert len({bytes(make(1200, params | STATEFUL).compress(form)) for form in forms}) == 1
    assert_array_equal(x.ravel(), gradient(1200, 0))


@each_codec_at_length
def test_the_thread_count_makes_no_difference(params):
    x = gradient(3_500_000, 0)
    one, three = (make(x.size, params | STATEFUL, threads=threads) for threads in "13")
    for _ in range(2):
        payload = one.compress(x)
        assert payload == three.compress(x)
    assert_array_equal(one.decompress(payload), three.decompress(payload))


@each_codec
@each_kernel_set
def test_length_follows_from_the_settings_alone(params, kernels):
    compressor = make(999, params, kernels)
    inputs = gradient(999, 0), np.zeros(999, "f4"), np.full(999, np.nan, "f4")
    assert len({len(compressor.compress(x)) for x in inputs}) == 1
    assert round_trip(make(0, params, kernels), np.empty(0, "f4")).shape == (0,)


@each_codec
@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets x86-64's MXCSR register")
@each_kernel_set
def test_denormals_survive_a_thread_that_flushes_them(params, kernels):
    x = gradient(500, 0) * np.float32(1e-40)

    def second_round():
        compressor = make(500, params | STATEFUL, kernels)
        compressor.compress(x)
        return round_trip(compressor, x)

    expected = second_round()
    libm, saved = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    flushing = (ctypes.c_uint32 * 8)(*saved[:7], saved[7] | 0x8040)
    libm.fesetenv(flushing)
    try:
        flushed = x * np.float32(1)
        got = second_round()
    finally:
        libm.fesetenv(saved)
    assert not flushed.any()
    assert expected.any()
    assert_array_equal(got, expected)


N = 300_000
HARD_FOR_A_SAMPLE = {
    "zeros": np.zeros(N),
    "equal": np.tile([1.0, -1.0], N // 2),
    "mostly zeros": np.where(gradient(N, 1) > 3.1, gradient(N, 2), 0),
    "few values": np.round(gradient(N, 3)),
    "ascending": np.arange(N),
    "descending": np.arange(N)[::-1],
    "one burst": np.r_[gradient(N - 2000, 4), 1000 + gradient(2000, 5)],
    "rows of different scale": gradient(N, 6) * np.repeat(np.exp(5 * gradient(N // 100, 7)), 100),
}


@each_kernel_set
@pytest.mark.parametrize("k", [1, later(0.001), 0.01, later(0.6), N])
@pytest.mark.parametrize("x", HARD_FOR_A_SAMPLE.values(), ids=HARD_FOR_A_SAMPLE)
def test_topk_is_exact_on_any_input(kernels, k, x):
    x, params = x.astype(np.float32), {"compressor": "topk", "k": k}
    assert_array_equal(round_trip(make(N, params, kernels), x), through_codec(x, params))


@each_kernel_set
def test_topk_is_exact_when_only_the_sampled_elements_are_large(kernels):
    x, spacing = gradient(N, 0), N // 32 // 256
    for group in range(256):
        start = (group * spacing + (splitmix(0, group) * spacing >> 64)) * 32
        x[start : start + 32] *= 1000
    params = {"compressor": "topk", "k": 0.05} | STATEFUL
    compressor, reference = make(N, params, kernels), End(params, N, N)
    for _ in range(2):
        assert_array_equal(round_trip(compressor, x), reference.send(x))


@pytest.mark.parametrize(("n", "k"), [(10, 3), (50, 49), (64, 1)])
def test_randomk_takes_k_distinct_positions_each_equally_often(n, k):
    compressor, rounds = make(n, {"compressor": "randomk", "k": k}), 20_000
    picks = np.array([round_trip(compressor, np.ones(n, "f4")) for _ in range(rounds)])
    assert (picks.sum(1) == k).all()
    assert_allclose(picks.mean(0), k / n, atol=4.5 * np.sqrt(k / n * (1 - k / n) / rounds))


@each_kernel_set
@pytest.mark.parametrize("normalize", ["max", "l2"])
@pytest.mark.parametrize(
    ("partition", "k"),
    [("linear", 2**power - 1) for power in range(1, 16)] + [("natural", k) for k in (1, 8, 127)],
)
def test_dithering_packs_levels_at_every_width(kernels, normalize, partition, k):
    params = {"compressor": "dithering", "k": k, "partition": partition, "normalize": normalize}
    for size in (5, 64, 1001):
        x = gradient(size, k) ** 5
        compressor = make(size, params, kernels)
        payload = compressor.compress(x)
        assert len(payload) == 16 + math.ceil(size * math.ceil(math.log2(2 * k + 1)) / 8)
        assert_array_equal(compressor.decompress(payload), through_codec(x, params))


@pytest.mark.parametrize("codec", ["dithering", "dithering-natural", "dithering-l2"])
def test_dithering_is_unbiased_and_its_noise_is_independent(codec):
    x, rounds = gradient(64, 0), 20_000
    compressor = make(x.size, CODECS[codec])
    noise = np.array([round_trip(compressor, x) for _ in range(rounds)], np.float64) - x
    noise = noise[:, noise.std(0) > 1e-6]  # the largest element is a level itself
    noise /= noise.std(0)
    assert noise.shape[1] >= 60
    limit = 5.5 / np.sqrt(rounds)
    assert np.abs(noise.mean(0)).max() < limit
    assert np.abs(np.triu(np.corrcoef(noise.T), 1)).max() < limit
    assert np.abs((noise[1:] * noise[:-1]).mean(0)).max() < limit


@each_kernel_set
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block", [1, 3, 32, 256, 10_000, 10**12])
def test_quantize_is_within_half_a_step_and_keeps_each_largest(kernels, bits, block):
    x = gradient(20_011, 0) * np.exp(3 * gradient(20_011, 1))
    params = {"compressor": "quantize", "bits": bits, "block": block}
    y = round_trip(make(x.size, params, kernels), x)
    starts = range(0, x.size, block)
    largest, kept, error = (np.maximum.reduceat(np.abs(each), starts) for each in (x, y, y - x))
    assert_array_equal(kept, largest)
    assert (error <= largest.astype("f8") / (2**bits - 2) * 1.0001).all()


@each_codec_at_length
def test_every_codec_passes_the_check_that_users_run(params):
    settings = {key: value for key, value in params.items() if key != "compressor"}
    feedback = params not in map(CODECS.get, [*WITHOUT_FEEDBACK, "dithering-l2"])  # too noisy
    bps.check_codec(params.get("compressor", "none"), ef=feedback, **settings)


@pytest.mark.parametrize("codec", ["topk", "randomk-float16", "bfloat16", "quantize-4"])
@each_kernel_set
def test_feedback_loses_nothing(codec, kernels):
    compressor = make(1000, CODECS[codec], kernels, ef="vanilla")
    gradients = [gradient(1000, step) for step in range(5)]
    silence = [np.zeros(1000, "f4")] * 200
    delivered = sum(round_trip(compressor, g) for g in gradients + silence)
    assert_allclose(delivered, sum(gradients), atol=1e-5)


@each_codec
@each_kernel_set
def test_a_falling_lr_does_not_turn_a_float16_result_into_inf(params, kernels):
    compressor = make(1000, params, kernels, dtype="float16", ef="vanilla")
    x = gradient(1000, 0).astype("f2")
    round_trip(compressor, x, 0.1)
    y = round_trip(compressor, x, 1e-9)
    assert np.isfinite(y).all()
    if params not in ({}, CODECS["float16"], *map(CODECS.get, WITHOUT_FEEDBACK)):
        assert np.abs(y).max() == 65504, "the enlarged residual should have been sent"


@each_kernel_set
def test_a_float16_tensor_whose_l2_norm_is_no_float16_stays_finite(kernels):
    x = (gradient(100_000, 0) * 1000).astype("f2")
    params = {"compressor": "dithering", "k": 1, "normalize": "l2"}
    assert np.abs(round_trip(make(x.size, params, kernels, dtype="f2"), x)).max() == 65504


@each_kernel_set
def test_an_lr_that_all_but_vanishes_does_not_make_nan_from_zeros(kernels):
    compressor, zeros = make(8, CODECS["topk"], kernels, ef="vanilla"), np.zeros(8, "f4")
    round_trip(compressor, zeros, 1.0)
    assert_array_equal(round_trip(compressor, zeros, 1e-300), zeros)


@pytest.mark.parametrize(
    ("params", "least"),
    [
        (CODECS["onebit"], 31.9),
        (CODECS["topk"], 75),
        (CODECS["topk"] | {"values": "bfloat16"}, 125),
        ({"compressor": "topk", "k": 0.001}, 690),
        (CODECS["quantize-4"], 7.7),
        ({"compressor": "randomk", "k": 0.01}, 99),
    ],
)
def test_payloads_are_small(params, least):
    x = gradient(2_048_000, 0)
    assert x.nbytes / len(make(x.size, params).compress(x)) >= least


@each_kernel_set
@pytest.mark.parametrize("k", [1, 64, 184, 2000, 4096])
@pytest.mark.parametrize(
    "layout", ["every 17th", "at the end", "one outlier", "growing", "ties", "huge and tiny"]
)
def test_chunked_fits_any_layout_into_its_room_and_shrinks_the_error(kernels, k, layout):
    x, at = gradient(3 * 4096, 0), np.arange(3 * 4096) % 4096
    scale = {
        "every 17th": np.where(at % 17, 1e-3, 1),
        "at the end": np.where(at < 3900, 1e-3, 1),
        "one outlier": np.where(at == 4095, 1e6, 1),
        "growing": 10.0 ** np.linspace(-20, 20, x.size),
        "ties": 1 / np.abs(x),
        "huge and tiny": np.repeat([1e37, 1e-36, 1e37], 4096),
    }[layout]
    x, params = (x * scale).astype("f4"), {"compressor": "chunked", "k": k, "gain": 1.3}

    y = round_trip(make(x.size, params, kernels), x)

    assert_array_equal(y, through_codec(x, params))
    for before, sent in zip(x.astype("f8").reshape(3, -1), y.reshape(3, -1), strict=True):
        assert 0 < np.count_nonzero(sent) <= k
        assert np.linalg.norm(before - sent) < np.linalg.norm(before)
