"""A server's arithmetic: one partition's payloads in rank order, and one result entry out."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ..compression.dtypes import named
from ..compression.partition import Array, Partition
from . import wire
from .signature import FOLDS, Signature

_UFUNCS: dict[str, np.ufunc] = {
    FOLDS["Min"]: np.minimum,
    FOLDS["Max"]: np.maximum,
    FOLDS["Product"]: np.multiply,
}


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


def fold(signature: Signature, payloads: Sequence[memoryview]) -> tuple[memoryview, int]:
    """The result, and its entry's flags."""
    ufunc, dtype = _UFUNCS[signature.call], named(signature.dtype)
    arrays = [np.frombuffer(each, dtype) for each in payloads]
    is_integer, flags = dtype.kind in "iu", 0
    with np.errstate(all="ignore"):
        total = arrays[0].astype(dtype if is_integer or dtype.itemsize > 2 else np.float32)
        for each in arrays[1:]:
            ufunc(total, each.astype(total.dtype, copy=False), out=total)
        if is_integer and ufunc is np.multiply:  # one that has wrapped around is far off
            rough = math.prod(each.astype(np.float64) for each in arrays)
            flags = 0 if np.allclose(total, rough) else wire.OVERFLOW
        return total.astype(dtype, copy=False).view(np.uint8).data, flags


def sorted_by_receiver(payloads: Sequence[memoryview]) -> list[list[memoryview]]:
    """Each payload of an alltoall has a length for each member, and then a stretch for each."""
    stretches = []
    for payload in payloads:
        lengths = np.frombuffer(payload, "<u4", len(payloads)).tolist()
        bounds = pairwise(accumulate(lengths, initial=wire.RANK.size * len(payloads)))
        stretches.append([payload[start:stop] for start, stop in bounds])
    return [*map(list, zip(*stretches, strict=True))]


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
