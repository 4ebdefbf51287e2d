"""The codecs without a job."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _limits
from .._errors import ConfigError, PayloadError
from .._settings import PARTITION_BYTES, read_compute
from . import _kernels
from .parse import parse_spec
from .partition import Array, Layout, Partition, check_dtype, checked_rate, choose_kernels
from .spec import warn

_NAME = "Compressor"
_BYTES_WORTH_A_THREAD = 4_000_000


class Compressor:
    """Compresses arrays of `size` elements, keeping momentum and residual between calls.

    `params` are the compression settings that `declare` takes.
    """

    def __init__(
        self,
        size: int,
        dtype: DTypeLike = "float32",
        *,
        partition_bytes: int = PARTITION_BYTES,
        **params: Any,
    ) -> None:
        self._size = _whole("size", size, 0)
        try:
            self._dtype = np.dtype(dtype).newbyteorder("=")
        except TypeError:
            raise ConfigError(f"{_NAME}: unknown dtype {dtype!r}") from None
        check_dtype(_NAME, self._dtype)
        partition_bytes = min(
            _whole("partition_bytes", partition_bytes, 1), _limits.PARTITION_BYTES
        )
        spec = parse_spec(_NAME, params).applied_to(self._dtype, self._size)
        if caution := spec.caution():
            warn(caution)

        compute = read_compute()
        kernels = choose_kernels(compute.kernels)
        layout = Layout("", spec, self._dtype, self._size, partition_bytes)
        self._partitions = [Partition(layout, index, kernels) for index in range(layout.count)]
        self._offsets = [0, *accumulate(part.payload_size for part in self._partitions)]
        worthwhile = self._size * self._dtype.itemsize // _BYTES_WORTH_A_THREAD
        self._threads = max(min(compute.threads, layout.count, worthwhile), 1)

    def compress(self, x: ArrayLike, lr: float | None = None) -> bytearray:
        """Returns the payload for `x`, which is left as it was."""
        rate = checked_rate(_NAME, lr)
        array = np.asarray(x)
        if array.size != self._size or array.dtype.newbyteorder("=") != self._dtype:
            raise ConfigError(
                f"{_NAME}: x must hold {self._size} {self._dtype}, not {array.size} {array.dtype}"
            )
        flat = np.ascontiguousarray(array, self._dtype).reshape(-1)
        payload = _kernels.uncleared(self._offsets[-1])
        self._each(
            memoryview(payload), lambda part, piece: part.encode(flat[part.span], piece, rate)
        )
        return payload

    def decompress(self, payload: Any, out: Array | None = None) -> Array:
        """Returns the flat array that a bytes-like `payload` stands for, in `out` if given."""
        try:
            view = memoryview(payload).cast("B")
        except TypeError:
            raise PayloadError(
                f"{_NAME}: a payload is contiguous bytes, not {type(payload).__name__}"
            ) from None
        if len(view) != self._offsets[-1]:
            # The first header tells a newer format or other settings from a payload cut short.
            if len(view) >= self._offsets[1] or len(self._partitions) == 1:
                self._partitions[0].check(view[: self._offsets[1]])
            raise PayloadError(
                f"{_NAME}: cannot decode the payload: "
                f"it has {len(view)} bytes, not {self._offsets[-1]}"
            )
        if out is None:
            out = np.empty(self._size, self._dtype)
        else:
            self._check_out(out)
            if len(self._partitions) > 1:  # so that a bad payload leaves all of `out` untouched
                self._each(view, Partition.check)
        flat = np.asarray(out).reshape(-1)
        self._each(view, lambda part, piece: part.decode(piece, flat[part.span]))
        return out

    def _check_out(self, out: Any) -> None:
        if not (
            isinstance(out, np.ndarray)
            and (out.size, out.dtype) == (self._size, self._dtype)
            and out.flags.c_contiguous
            and out.flags.writeable
        ):
            raise ConfigError(
                f"{_NAME}: out must be a writable, contiguous array of {self._size} {self._dtype}"
            )

    def _each(self, payload: memoryview, work: Callable[[Partition, memoryview], object]) -> None:
        def share(first: int) -> None:
            for i in range(first, len(self._partitions), self._threads):
                work(self._partitions[i], payload[self._offsets[i] : self._offsets[i + 1]])

        if self._threads == 1:
            share(0)
            return
        # Threads that last for one call leave nothing behind for a fork to break.
        with ThreadPoolExecutor(self._threads - 1) as pool:
            others = pool.map(share, range(1, self._threads))
            share(0)
            list(others)


def _whole(argument: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if number < least:
        raise ConfigError(f"{_NAME}: {argument} must be a whole number from {least}, not {value!r}")
    return number
