"""What all workers must agree on in a call. It travels once, and again when it changes."""

import json
import math
from dataclasses import dataclass, field, fields

import numpy as np

from .. import _limits
from ..compression.dtypes import named
from ..compression.parse import parse_recorded
from ..compression.partition import Layout
from ..compression.spec import PLAIN

SUM = "push_pull"
# These fetch a server's record for the workers that push one byte, and install the one pushed.
SAVE, LOAD = "save_state", "load_state"
WITH_LAYOUT = (SUM, SAVE, LOAD)
ALLTOALL = "alltoall"
FOLDS = {op: f"allreduce with op={op}" for op in ("Min", "Max", "Product")}

_SUMMED_TYPES = {np.dtype(code).name for code in "efdbhiqBHIQ"} | {"bfloat16"}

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
    "min_compress_bytes": "min_bytes or BYTEPS_MIN_COMPRESS_BYTES",
}


@dataclass(frozen=True, slots=True)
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
    # Not a `cached_property`: before Python 3.12, all instances share a lock for those.
    _layout: Layout | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def encoded(self) -> bytes:
        values = [getattr(self, name) for name in _FIELDS]
        return json.dumps(values, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Signature":
        """Raises `ValueError` for what no worker sends."""
        try:
            values = json.loads(data)
        except RecursionError:
            values = None
        match values:
            case [
                str() as name, str() as call, str() as dtype, list() as shape, int() as step,
                int() as least, str() as spec, bool() as average, None | int() as root,
            ] if all(type(length) is int for length in shape):  # fmt: skip
                signature = cls(name, call, dtype, tuple(shape), step, least, spec, average, root)
                signature.check()
                return signature
        raise ValueError("that is no signature")

    def check(self) -> None:
        _limits.check_name(self.name)
        if not 0 < self.partition_bytes <= _limits.PARTITION_BYTES or len(self.shape) > 64:
            raise ValueError("no tensor has that shape")
        if self.call in WITH_LAYOUT or self.call in FOLDS.values():
            if self.dtype not in _SUMMED_TYPES or min(self.shape, default=0) < 0:
                raise ValueError("no such tensor can be summed")
            itemsize = named(self.dtype).itemsize
            _limits.check_size(self.name, self.shape, itemsize, self.partition_bytes)

    @property
    def layout(self) -> Layout:
        """For a call in `WITH_LAYOUT`."""
        if self._layout:
            return self._layout
        dtype, size = named(self.dtype), math.prod(self.shape)
        spec = parse_recorded(self.name, self.spec).applied_to(dtype, size, self.min_compress_bytes)
        step = self.partition_bytes
        if spec == PLAIN and dtype != np.float16:  # which has a scale for each partition
            step = min(step, _PLAIN_BYTES)
        layout = Layout(self.name, spec, dtype, size, step)
        object.__setattr__(self, "_layout", layout)
        return layout

    def differences(self, who: str, other: "Signature", other_who: str) -> str:
        names = ["call"] if self.call != other.call else _FIELDS
        return "; ".join(
            f"{_LABELS.get(name, name)} is {ours} on {who}, but {theirs} on {other_who}"
            for name in names
            if (ours := getattr(self, name)) != (theirs := getattr(other, name))
        )


_FIELDS = [each.name for each in fields(Signature) if each.init]
