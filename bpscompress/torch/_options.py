"""Horovod's `Compression` and its reductions."""

import enum
from typing import Any

from .._errors import ConfigError
from ._import import Tensor, torch


class Op(enum.Enum):
    Average, Sum, Adasum = range(3)


def averages(op: Any, average: bool | None = None) -> bool:
    if op is Op.Adasum:
        raise ConfigError("Adasum is not offered; use op=Average, and scale the rate as usual")
    if op is not None and not isinstance(op, Op):
        raise ConfigError(f"op must be Average or Sum, not {op!r}")
    if op is not None and average is not None:
        raise ConfigError("pass either op or average, not both")
    return op is not Op.Sum if average is None else bool(average)


class _NoCompression:
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor


class _Float16Compression:
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor.to(torch.float16) if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor.to(ctx)


class Compression:
    """Casts around a call. As an optimizer's `compression`, `fp16` means `values="float16"`."""

    none = _NoCompression()
    fp16 = _Float16Compression()
