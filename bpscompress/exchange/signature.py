"""What all workers must agree on in a call. It travels once, and again when it changes."""

import json
import math
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from ..compression.parse import parse_spec
from ..compression.partition import Layout
from ..compression.spec import PLAIN

SUM = "push_pull"

# Where elements travel as they are, the cuts change no result. Pieces of this size stay in the
# cache while they are copied, and their results start back sooner.
_PLAIN_BYTES = 1_024_000

_LABELS = {
    "call": "the call",
    "dtype": "the type",
    "shape": "the shape",
    "spec": "the compression",
    "root": "root_rank",
    "partition_bytes": "BYTEPS_PARTITION_BYTES",
    "min_compress_bytes": "BYTEPS_MIN_COMPRESS_BYTES",
}


@dataclass(frozen=True)
class Signature:
    name: str
    call: str
    dtype: str
    shape: tuple[int, ...]  # -1 where workers may differ
    partition_bytes: int
    min_compress_bytes: int = 0
    spec: str = "none"
    average: bool = False
    root: int | None = None

    @cached_property
    def encoded(self) -> bytes:
        values = [getattr(self, field.name) for field in fields(self)]
        return json.dumps(values, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Signature":
        name, call, dtype, shape, *rest = json.loads(data)
        return cls(name, call, dtype, tuple(shape), *rest)

    @cached_property
    def layout(self) -> Layout:
        """For a sum."""
        dtype, size = np.dtype(self.dtype), math.prod(self.shape)
        spec = parse_spec(self.name, self.spec).applied_to(dtype, size, self.min_compress_bytes)
        step = self.partition_bytes
        if spec == PLAIN and dtype != np.float16:  # which has a scale for each partition
            step = min(step, _PLAIN_BYTES)
        return Layout(self.name, spec, dtype, size, step)

    def differences(self, who: str, other: "Signature", other_who: str) -> str:
        names = ["call"] if self.call != other.call else [field.name for field in fields(self)]
        return "; ".join(
            f"{_LABELS.get(name, name)} is {ours} on {who}, but {theirs} on {other_who}"
            for name in names
            if (ours := getattr(self, name)) != (theirs := getattr(other, name))
        )
