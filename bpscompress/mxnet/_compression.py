"""Horovod's `Compression`, and the options that the trainer and the optimizer share."""

from typing import Any

import numpy as np

from .._front_end import with_compression
from ..compression.parse import Params
from ._engine import NDArray


class _NoCompression:
    @staticmethod
    def compress(tensor: NDArray) -> tuple[NDArray, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: NDArray, ctx: Any) -> NDArray:
        return tensor


class _Float16Compression:
    @staticmethod
    def compress(tensor: NDArray) -> tuple[NDArray, Any]:
        is_float = np.dtype(tensor.dtype).kind == "f"
        return tensor.astype("float16", copy=False) if is_float else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: NDArray, ctx: Any) -> NDArray:
        return tensor.astype(ctx, copy=False)


class Compression:
    """Casts to use by hand. As a trainer's `compression`, `fp16` means `values="float16"`."""

    none = _NoCompression()
    fp16 = _Float16Compression()


def general_keys(compression_params: Params, compression: Any = None) -> dict[str, Any]:
    return with_compression(compression_params, compression, Compression)
