"""Compression settings, as people type them."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bpscompress as bps
from bpscompress.compression.parse import parse_spec
from reference import CODECS, STATEFUL


@pytest.mark.parametrize(
    "typed",
    [
        {"compressor": "Top-K", "k": "0.01", "ef": "Vanilla"},
        {"compressor": " top_k ", "k": "1e-2", "ef": True, "momentum": "", "seed": None},
        {"compressor": "topk", "k": "1 %", "ef": "True", "fp16": False},
        {"compressor": np.str_("topk"), "k": np.float32(0.01), "ef": np.bool_(True)},
        {"compressor": "topk", "k": Fraction(1, 100), "ef": "vanilla", "mu": 0.9},
        {
            "byteps_compressor_type": "topk",
            "byteps_compressor_k": 0.01,
            "byteps_ef_type": "vanilla",
        },
        {"compressor": "topk", "k": 0.01, "byteps_error_feedback_type": "vanilla"},
        {"compressor": "topk", "k": 0.01, "ef": "vanilla", "scaling": True, "partition": "linear"}
        | {"normalize": "max", "seed": 2020, "bits": 4, "block": 256},
        "topk,k=1%,ef=vanilla",
        "compressor = topk; momentum= k = 0.01  ef=vanilla",
    ],
)
def test_all_spellings_give_one_spec(typed):
    assert str(parse_spec("w", typed)) == "topk k=1% ef=vanilla"


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        (
            {"byteps_compressor_type": "dithering", "byteps_compressor_k": "4", "fp16": True}
            | {"byteps_dithering_partition": "1", "byteps_dithering_normalize": 1},
            "dithering k=4 partition=natural normalize=l2",
        ),
        ("dithering k=4.0 partition=0 normalize=Max seed=7", "dithering k=4 seed=7"),
        ("Quantize k=1% block=256 scaling=true seed=7", "quantize bits=8"),
        (
            {"compressor": "quantize", "bits": np.int64(4), "block": "64"},
            "quantize bits=4 block=64",
        ),
        ("one-bit scaling=1 block=256", "onebit scaling=true block=256"),
        ("onebit block=256", "onebit"),
    ],
)
def test_each_codec_takes_its_own_keys(typed, text):
    assert str(parse_spec("w", typed)) == text


@pytest.mark.parametrize("params", CODECS.values(), ids=CODECS)
def test_a_spec_reads_back_from_its_text(params):
    spec = parse_spec("w", params | STATEFUL)
    assert parse_spec("w", str(spec)) == spec


@pytest.mark.parametrize(
    ("k", "n", "kept"),
    [
        (0.007, 1_024_000, 7168),
        (0.29, 100, 29),
        (1e-9, 100, 1),
        (1, 100, 1),
        (1.0, 100, 1),
        ("100%", 100, 100),
        ("0.5%", 1000, 5),
        ("1e3", 100, 100),
    ],
)
def test_k_is_a_fraction_or_a_count(k, n, kept):
    assert parse_spec("w", {"compressor": "topk", "k": k}).kept(n) == kept


@given(st.integers(1, 9999), st.integers(1, 2**30))
def test_a_fraction_is_exact_in_decimal(parts, n):
    spec = parse_spec("w", {"compressor": "topk", "k": parts / 10_000})
    assert spec.kept(n) == max(parts * n // 10_000, 1)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"compressor": "top_kk"}, "unknown compressor 'top_kk'; did you mean 'topk'"),
        ({"compresor": "topk"}, "unknown key 'compresor'; did you mean 'compressor'"),
        ({"error_feedback": "vanilla"}, "unknown key 'error_feedback'; did you mean 'ef'"),
        ({"byteps_ef_typ": "vanilla"}, "did you mean 'byteps_ef_type'"),
        ({"compressor": "onebit", "ef": "vanila"}, "unknown ef 'vanila'; did you mean 'vanilla'"),
        ({"compressor": "onebit", "scaling": "ture"}, "unknown scaling"),
        ({"compressor": "topk"}, "topk needs k"),
        *[
            ({"compressor": "randomk", "k": k}, "k must be")
            for k in (0, -1, 1.5, "101%", "0%", "many", True, np.nan, np.inf, "1e-999999999", [1])
        ],
        ({"compressor": "randomk", "k": 1, "seed": 0.5}, "seed must be"),
        ({"values": "float8"}, "unknown values 'float8'"),
        ({"values": "bfloat16", "fp16": True}, "values is given twice"),
        ({"momentum": "nesterov"}, "needs mu"),
        ({"momentum": "nesterov", "mu": 1}, "mu must be"),
        ({"momentum": 0.9}, "unknown momentum 0.9"),
        ({"compressor": "dithering"}, "dithering needs k, a whole number of levels"),
        *[({"compressor": "dithering", "k": k}, "k must be") for k in (0, 0.01, "1%", 32768)],
        ({"compressor": "dithering", "k": 128, "partition": "natural"}, "from 1 to 127, not 128"),
        ({"compressor": "dithering", "k": 4, "partition": "naturel"}, "did you mean 'natural'"),
        ({"compressor": "dithering", "k": 4, "normalize": 2}, "unknown normalize 2"),
        ({"compressor": "quantize", "bits": 2}, "bits must be 4 or 8, not 2"),
        ({"compressor": "quantize", "block": 0}, "block must be"),
        ({"compressor": "onebit", "block": 2.5}, "block must be"),
        ({"compressor": "ternery"}, "did you mean 'ternary'"),
        ({"compressor": dict}, "compressor must be a codec's name"),
    ],
)
def test_a_bad_setting_fails_when_declared_and_names_tensor_and_key(alone, params, message):
    with pytest.raises(bps.ConfigError, match=f"^conv0_weight: .*{message}"):
        bps.declare("conv0_weight", **params)


@pytest.mark.parametrize(
    ("params", "count"),
    [
        ({"compressor": "topk", "k": 0.01}, 1),
        ({"compressor": "onebit", "ef": "vanilla"}, 1),
        ({"compressor": "onebit", "ef": "vanilla", "scaling": True}, 0),
        ({"fp16": True}, 0),
        ({"compressor": "quantize"}, 1),
        ({"compressor": "dithering", "k": 4}, 0),
        ({"compressor": "dithering", "k": 1, "ef": "vanilla"}, 1),
        ({"compressor": "dithering", "k": 4, "normalize": "l2", "ef": "vanilla"}, 1),
    ],
)
def test_a_combination_that_trains_badly_warns_once(alone, params, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in "abc":
            bps.declare(name, **params)
    assert len(caught) == count
