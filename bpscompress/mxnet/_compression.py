"""Horovod's `Compression`, and the options that the trainer and the optimizer share."""

import math
import numbers
from typing import Any

import numpy as np

from .._errors import ConfigError
from ..compression.parse import Params, read_keys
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
    keys = read_keys("compression_params", compression_params)
    if compression is Compression.fp16:
        return {"values": "float16"} | keys
    if compression not in (None, Compression.none):
        raise ConfigError(
            f"compression must be Compression.none or Compression.fp16, not {compression!r}; "
            "codecs are chosen by compression_params"
        )
    return keys


def positive(argument: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ConfigError(f"{argument} must be a number above 0, not {value!r}")
    return float(value)
