"""The codecs without a job."""

import operator
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import TYPE_CHECKING, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from .. import _limits
from .._errors import ConfigError, PayloadError
from ..device.arrays import DeviceArray
from ..settings import PARTITION_BYTES, read_compute
from . import _kernels, cuda
from .dtypes import Array, check_dtype, named
from .kernel_choice import choose_kernels
from .layout import Layout
from .parse import parse_spec
from .partition import Partition, checked_lr
from .spec import warn

if TYPE_CHECKING:
    from typing_extensions import Buffer

Out = TypeVar("Out")

_NAME = "Compressor"
_BYTES_WORTH_A_THREAD = 4_000_000


class Compressor:
    """Compresses arrays of one size and type, without a job.

    It runs the same kernels as a job's workers, and keeps the momentum and the residual of error
    feedback between calls. So use one for each tensor, from one thread at a time. A payload can
    be decompressed by any `Compressor` that was made with the same arguments.

    Args:
        size: The number of elements in each array.
        dtype: float16, bfloat16, float32, float64 or an integer type. Integers are sent as they
            are.
        partition_bytes: An array is cut into partitions of this many bytes. Each has its own
            scale, its own k and its own state.
        **params: The compression settings that `declare` takes, such as `compressor="topk"`,
            `k=0.01` and `ef="vanilla"`. Error feedback is off unless you turn it on.

    Raises:
        ConfigError: If an argument or a setting is wrong.

    Example:
        >>> compressor = bps.Compressor(4, compressor="topk", k=1, ef="vanilla")
        >>> payload = compressor.compress(np.float32([1, -2, 4, 3]))
        >>> compressor.decompress(payload)
        array([0., 0., 4., 0.], dtype=float32)

    References:
        Error feedback with momentum in front and a changing learning rate follows Zheng et al.,
        2019, "Communication-Efficient Distributed Blockwise Momentum SGD with Error-Feedback",
        arXiv:1905.10936. Each codec's paper is in `bpscompress/compression/built_in.py`.
    """

    def __init__(
        self,
        size: int,
        dtype: DTypeLike = "float32",
        *,
        partition_bytes: int = PARTITION_BYTES,
        **params: object,
    ) -> None:
        self._size = _whole("size", size, 0)
        try:
            self._dtype = named(dtype).newbyteorder("=")
        except TypeError:
            raise ConfigError(f"{_NAME}: unknown dtype {dtype!r}") from None
        check_dtype(_NAME, self._dtype)
        partition_bytes = min(
            _whole("partition_bytes", partition_bytes, 1), _limits.PARTITION_BYTES
        )
        spec = parse_spec(_NAME, params).with_kernel(_NAME).applied_to(self._dtype, self._size)
        if caution := spec.caution():
            warn(caution)

        compute = read_compute()
        kernels = choose_kernels(compute.kernels)
        layout = Layout("", spec, self._dtype, self._size, partition_bytes)
        self._partitions = [Partition(layout, index, kernels) for index in range(layout.count)]
        self._offsets = [0, *accumulate(part.payload_size for part in self._partitions)]
        worthwhile = self._size * self._dtype.itemsize // _BYTES_WORTH_A_THREAD
        self._threads = max(min(compute.threads, layout.count, worthwhile), 1)

    def compress(self, x: object, lr: float | None = None) -> bytearray:
        """Returns the payload for an array, and advances the momentum and the residual.

        Args:
            x: An array of any shape, on the host or on a GPU. It is left as it was.
            lr: This step's learning rate. When it changes, the residual is multiplied by the old
                one over the new one.

        Raises:
            ConfigError: If `x` has another size or type, or `lr` is negative or not finite.
        """
        lr = checked_lr(_NAME, lr)
        array = cuda.find(_NAME, x) or np.asarray(x)
        if array.size != self._size or array.dtype.newbyteorder("=") != self._dtype:
            raise ConfigError(
                f"{_NAME}: x must hold {self._size} {self._dtype}, not {array.size} {array.dtype}"
            )
        payload = _kernels.uncleared(self._offsets[-1])
        if isinstance(array, DeviceArray):
            array.wait()
            if cuda.takes(array, self._partitions[0]):
                pieces = self._pieces(memoryview(payload))
                cuda.encode([cuda.Encoding(part, array, piece, lr) for part, piece in pieces])
                return payload
            array = array.to_host()
        flat = np.ascontiguousarray(array, self._dtype).reshape(-1)
        self._each(memoryview(payload), lambda part, piece: part.encode(flat[part.span], piece, lr))
        return payload

    @overload
    def decompress(self, payload: "Buffer", out: None = None) -> Array: ...

    @overload
    def decompress(self, payload: "Buffer", out: Out) -> Out: ...

    def decompress(self, payload: "Buffer", out: object = None) -> object:
        """Returns the array that a payload stands for.

        Args:
            payload: What `compress` returned, as any bytes-like object.
            out: A writable, contiguous array for the result, on the host or on a GPU. Without it
                the result is a new, flat NumPy array.

        Raises:
            PayloadError: If the payload is damaged, or was made with other arguments.
            ConfigError: If `out` does not fit.
        """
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
        elif on_device := cuda.find(_NAME, out):
            self._decompress_on_device(view, on_device)
            return out
        else:
            self._check_out(out)
            if len(self._partitions) > 1:  # so that a bad payload leaves all of `out` untouched
                self._each(view, Partition.check)
        flat = np.asarray(out).reshape(-1)
        self._each(view, lambda part, piece: part.decode(piece, flat[part.span]))
        return out

    def _decompress_on_device(self, payload: memoryview, out: DeviceArray) -> None:
        self._check_out(out)
        out.wait()
        if cuda.takes(out, self._partitions[0]):
            cuda.decode([cuda.Decoding(part, out, piece) for part, piece in self._pieces(payload)])
        else:
            out.fill(self.decompress(payload))

    def _pieces(self, payload: memoryview) -> Iterator[tuple[Partition, memoryview]]:
        for part, start in zip(self._partitions, self._offsets, strict=False):
            yield part, payload[start : start + part.payload_size]

    def _check_out(self, out: object) -> None:
        if isinstance(out, DeviceArray):
            usable = out.contiguous and out.writable and self._fits(out)
        elif isinstance(out, np.ndarray):
            usable = out.flags.c_contiguous and out.flags.writeable and self._fits(out)
        else:
            usable = False
        if not usable:
            raise ConfigError(
                f"{_NAME}: out must be a writable, contiguous array of {self._size} {self._dtype}"
            )

    def _fits(self, out: Array | DeviceArray) -> bool:
        return (out.size, out.dtype) == (self._size, self._dtype)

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


def _whole(argument: str, value: SupportsIndex, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if number < least:
        raise ConfigError(f"{_NAME}: {argument} must be a whole number from {least}, not {value!r}")
    return number
