"""A tensor's partitions: each one's codec, and its momentum, residual and remembered rate."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import ConfigError, PayloadError
from . import _kernels
from .spec import PLAIN, Spec

Array = NDArray[Any]

HEADER_BYTES = 16
_FLOATS = {2: "float16", 4: "float32", 8: "float64"}
_LARGEST_RATIO = float(np.finfo(np.float32).max)


def choose_kernels(forced: str | None) -> str:
    available = _kernels.available()
    if forced is not None and forced not in available:
        raise ConfigError(f"BPSCOMPRESS_KERNELS is {forced!r}, which this processor cannot run")
    return forced or available[0]


def check_dtype(name: str, dtype: np.dtype[Any]) -> None:
    if not (dtype.kind in "iu" or (dtype.kind == "f" and dtype.itemsize in _FLOATS)):
        raise ConfigError(
            f"{name}: {dtype} is not supported; use float16, float32, float64 or an integer type"
        )


def checked_rate(name: str, lr: Any) -> float | None:
    if lr is None:
        return None
    try:
        rate = float(lr)
    except (TypeError, ValueError):
        rate = math.nan
    if not 0 <= rate < math.inf:
        raise ConfigError(f"{name}: lr must be a finite number, 0 or more, not {lr!r}")
    return rate


@dataclass(frozen=True)
class Layout:
    """How a flat tensor is cut and coded. Both ends of an exchange hold an equal one."""

    name: str
    spec: Spec  # already applied to this tensor
    dtype: np.dtype[Any]
    size: int
    partition_bytes: int

    @property
    def step(self) -> int:
        return max(min(self.partition_bytes // self.dtype.itemsize, self.size), 1)

    @property
    def count(self) -> int:
        """An empty tensor has one empty partition, so that workers still compare notes."""
        return max(-(-self.size // self.step), 1)

    def span(self, index: int) -> slice:
        return slice(index * self.step, min((index + 1) * self.step, self.size))


@dataclass
class State:
    """What a partition remembers between rounds. The arrays appear on first use."""

    round: int = 0
    rate: float | None = None
    momentum: Array | None = None
    residual: Array | None = None
    owed: int = 0  # the bits of Input::owed in kernels.h

    def restart(self) -> None:
        self.momentum, self.residual, self.owed = None, None, 0


class Partition:
    def __init__(
        self, layout: Layout, index: int, kernels: str, state: State | None = None
    ) -> None:
        spec, dtype = layout.spec, layout.dtype
        self.span = layout.span(index)
        self.size = n = self.span.stop - self.span.start
        self.nbytes: int = n * dtype.itemsize
        self.state = state or State()
        self._name, self._spec = layout.name, spec

        if dtype.kind != "f":
            values, n = "integer", self.nbytes
        elif spec.compressor == "onebit":
            values = "float32"
        else:
            widest = 8 if spec.compressor == "none" else 4
            values = spec.values or _FLOATS[min(dtype.itemsize, widest)]
        self.sum_dtype = np.dtype("float64" if values == "float64" else "float32")
        key = 0
        if spec.compressor == "randomk":
            identity = f"{spec.seed}/{index}/{layout.name}".encode(errors="backslashreplace")
            key = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest(), "little")
        self._kernel = _kernels.Kernel(
            kernels, spec.compressor, values, n, spec.kept(n), key, spec.scaling, spec == PLAIN
        )
        self.payload_size = self._kernel.payload_size

    def encode(
        self,
        x: Array,
        payload: memoryview,
        lr: float | None,
        *,
        scale: float = 1.0,
        divisor: float = 1.0,
        with_momentum: bool = True,
    ) -> None:
        """Runs one round on the partition's contiguous elements, and fills `payload`."""
        spec, state = self._spec, self.state
        if with_momentum and spec.mu is not None and state.momentum is None:
            state.momentum = np.zeros(self.size, np.float32)
        # A round at a rate of 0 moves no weight, so what it took from the residual would be lost.
        feedback = spec.ef and lr != 0
        if feedback and state.residual is None:
            state.residual = np.zeros(self.size, np.float32)
        ratio = min(state.rate / lr, _LARGEST_RATIO) if state.rate and lr else 1.0

        finite, state.owed = self._kernel.encode(
            x,
            _type_of(x),
            payload,
            state.round % 2**32,
            scale,
            divisor,
            spec.mu or 0.0,
            state.momentum,
            ratio,
            state.residual if feedback else None,
            state.owed,
        )
        state.round += 1
        state.rate = lr or state.rate
        if not finite:
            state.restart()

    def check(self, payload: memoryview) -> None:
        try:
            self._kernel.check(payload)
        except ValueError as problem:
            raise self._refusal(problem) from None

    def decode(
        self,
        payload: memoryview,
        out: Array,
        *,
        divisor: float = 1.0,
        scale: float = 1.0,
        add: bool = False,
    ) -> bool:
        """Returns False if the payload was flagged as non-finite; `out` is then all NaN."""
        # A residual grows without bound as the rate falls. That must not end as Inf in the weights.
        saturate = self._spec.ef and out.itemsize == 2
        try:
            return self._kernel.decode(payload, out, _type_of(out), divisor, scale, add, saturate)
        except ValueError as problem:
            raise self._refusal(problem) from None

    def _refusal(self, problem: ValueError) -> PayloadError:
        return PayloadError(f"{self._name or 'Compressor'}: cannot decode the payload: {problem}")


def _type_of(array: Array) -> str:
    return _FLOATS[array.itemsize] if array.dtype.kind == "f" else "integer"
