"""Stored payloads keep opening, and damaged ones are refused.

`PYTHONPATH=.:tests python tests/core/test_payloads.py CASE` prints the line to store for a case
of `CODECS`.
"""

import json
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import bpscompress as bps
from bpscompress.compression.built_in import BUILT_IN
from bpscompress.compression.parse import read_keys
from codec_cases import each_codec, each_codec_at_length
from jobs import TESTS
from reference import CODECS, gradient

pytestmark = pytest.mark.filterwarnings("ignore:.*training suffers")
STORED = [
    json.loads(line) for line in (TESTS / "stored/payloads-v1.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("sample", STORED, ids=lambda sample: sample["case"])
def test_payloads_of_format_1_open(sample):
    decoded = bps.Compressor(**sample["arguments"]).decompress(bytes.fromhex(sample["payload"]))
    assert decoded.tobytes().hex() == sample["decoded"]


@pytest.mark.parametrize("name", [name for name, info in BUILT_IN.items() if info.has_kernel])
def test_a_built_in_codec_has_a_reference_and_a_stored_payload(name):
    assert name in {params.get("compressor", "none") for params in CODECS.values()}
    assert name in {sample["arguments"].get("compressor", "none") for sample in STORED}


@each_codec
def test_a_wrong_length_or_version_is_named(params):
    compressor = bps.Compressor(300, partition_bytes=400, **params)
    payload = bytes(compressor.compress(gradient(300, 0)))
    for wrong in (b"", payload[:5], payload[:-1], payload + b"\0"):
        with pytest.raises(bps.PayloadError, match=f"has {len(wrong)} bytes, not {len(payload)}"):
            compressor.decompress(wrong)
    with pytest.raises(bps.PayloadError, match="format version is 2"):
        compressor.decompress(b"\2" + payload[1:])
    with pytest.raises(bps.PayloadError, match="not str"):
        compressor.decompress("text")


@pytest.mark.parametrize("other", [{"seed": 1}, {"size": 101}, {"values": "bfloat16", "k": 20}])
def test_a_payload_of_the_same_length_from_other_settings_is_refused(other):
    arguments = {"size": 100, "compressor": "randomk", "k": 10}
    payload = bps.Compressor(**arguments).compress(gradient(100, 0))
    with pytest.raises(bps.PayloadError, match="other settings"):
        bps.Compressor(**arguments | other).decompress(payload)


@pytest.mark.parametrize("byte", [0x00, 0xFF])
def test_bad_indices_in_the_last_partition_leave_all_of_out_untouched(byte):
    compressor = bps.Compressor(2000, compressor="topk", k=50, partition_bytes=4000)
    payload = compressor.compress(gradient(2000, 0))
    payload[-8:] = bytes([byte]) * 8
    out = np.ones(2000, "f4")
    with pytest.raises(bps.PayloadError, match="indices"):
        compressor.decompress(payload, out)
    assert (out == 1).all()


@pytest.mark.parametrize("scale", [np.nan, np.inf, -1])
@pytest.mark.parametrize(
    ("codec", "offset"),
    [("onebit", 12), ("dithering", 12), ("onebit-blocks", 16 + 36), ("quantize-4", 16 + 132)],
)
def test_a_scale_that_no_encoder_writes_is_refused(codec, offset, scale):
    compressor = bps.Compressor(300, **CODECS[codec])
    payload = compressor.compress(gradient(300, 0))
    payload[offset : offset + 4] = np.float32(scale).tobytes()
    with pytest.raises(bps.PayloadError, match="scale is damaged"):
        compressor.decompress(payload)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("dithering k=4", "dithering k=5"),
        ("dithering k=4", "dithering k=4 partition=natural"),
        ("quantize block=64", "quantize block=60"),
    ],
)
def test_other_levels_or_blocks_are_refused(ours, theirs):
    sender, receiver = (bps.Compressor(100, **read_keys("", text)) for text in (ours, theirs))
    with pytest.raises(bps.PayloadError, match="other settings"):
        receiver.decompress(sender.compress(gradient(100, 0)))


@each_codec_at_length
@settings(max_examples=150)
@given(damage=st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1))
def test_damage_never_writes_outside_out(params, damage):
    compressor = bps.Compressor(333, **params)
    payload = compressor.compress(gradient(333, 0))
    for place, byte in damage:
        payload[place % len(payload)] = byte
    guarded = np.full(999, 7, "f4")
    try:
        compressor.decompress(payload, guarded[333:666])
    except bps.PayloadError:
        assert (guarded == 7).all()
    assert (np.delete(guarded, np.s_[333:666]) == 7).all()


def test_integers_are_never_compressed():
    x = np.array([2**62 + 1, -5, 0])
    compressor = bps.Compressor(3, "int64", compressor="onebit")
    assert_array_equal(compressor.decompress(compressor.compress(x)), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: bps.Compressor(-1), "size must be"),
        (lambda c: bps.Compressor(4, "complex64"), "complex64 is not supported"),
        (lambda c: bps.Compressor(4, "flot"), "unknown dtype"),
        (lambda c: bps.Compressor(4, partition_bytes=0), "partition_bytes must be"),
        (lambda c: c.compress(np.ones(5, "f4")), "4 float32, not 5 float32"),
        (lambda c: c.compress(np.ones(4)), "4 float32, not 4 float64"),
        (lambda c: c.compress(np.ones(4, "f4"), lr=-1), "lr must be"),
        (lambda c: c.compress(np.ones(4, "f4"), lr=np.nan), "lr must be"),
        (lambda c: c.decompress(c.compress(np.ones(4, "f4")), np.ones(4)), "out must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(bps.ConfigError, match=message):
        call(bps.Compressor(4))


def stored_line(case):
    arguments = {"size": 45, "partition_bytes": 140, **CODECS[case]}
    compressor = bps.Compressor(**arguments)
    payload = compressor.compress(gradient(45, 0))
    decoded = compressor.decompress(payload).tobytes()
    return json.dumps(
        {"case": case, "arguments": arguments, "payload": payload.hex(), "decoded": decoded.hex()}
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*training suffers")
    print(stored_line(sys.argv[1]))
