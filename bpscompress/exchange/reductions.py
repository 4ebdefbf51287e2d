"""A server's arithmetic: one partition's payloads in rank order, and one result entry out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compression.partition import Array, Partition
from . import wire
from .signature import Signature


class Turnout(NamedTuple):
    members: int
    present: int  # those of them that have pushed
    weights: Sequence[float] = ()  # one for each payload, or none


def server_divides(signature: Signature) -> bool:
    """Without a codec the server averages, so that 16-bit values are rounded only once."""
    return signature.layout.spec.compressor == "none"


def add_up(
    signature: Signature,
    partition: Partition,
    payloads: Sequence[memoryview],
    turnout: Turnout,
    lr: float | None,
    result: memoryview,
) -> int:
    """Fills `result`, and returns its entry's flags."""
    divisor: float = turnout.present if signature.average else 1
    if partition.holds_integers:
        total, fits = _add_integers(partition, payloads, signature.layout.dtype, int(divisor))
        partition.encode(total, result, None)
        return 0 if fits else wire.OVERFLOW
    if signature.average and not server_divides(signature):
        divisor /= turnout.members  # which the workers divide by, whoever has taken part
    weights = [each * len(payloads) / sum(turnout.weights) for each in turnout.weights]
    partition.reduce(payloads, result, lr, divisor, weights if len({*weights}) > 1 else ())
    return 0


def _add_integers(
    partition: Partition, payloads: Sequence[memoryview], dtype: np.dtype[Any], divisor: int
) -> tuple[Array, bool]:
    """Sums the high and the low 32 bits apart, so that not even 64-bit input can wrap."""
    values = np.empty(partition.size, dtype)
    high, low = np.zeros((2, partition.size), np.int64)
    for payload in payloads:
        partition.decode(payload, values)
        if dtype.itemsize < 8:
            low += values
        else:
            high += (values >> 32).astype(np.int64)
            low += (values & 0xFFFFFFFF).astype(np.int64)
    high, remainder = np.divmod(high, divisor)
    low = (low + (remainder << 32)) // divisor
    limits = np.iinfo(dtype)
    judged, least, most = low, limits.min, limits.max
    if dtype.itemsize == 8:
        judged, least, most = high + (low >> 32), least >> 32, most >> 32
    return ((high << 32) + low).astype(dtype), bool(((least <= judged) & (judged <= most)).all())
