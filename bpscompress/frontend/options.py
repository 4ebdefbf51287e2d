"""Horovod's reductions and casts, and the settings that a wrapper gives each tensor."""

import enum
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import ConfigError
from ..algorithms import MomentumUnavailable, UpdateRule
from ..compression.parse import (
    Params,
    layered,
    parse_spec,
    read_keys,
    wants_momentum,
    with_safe_defaults,
)
from ..compression.spec import Spec
from ..exchange.engine import Engine


class Op(enum.Enum):
    Average, Sum, Adasum, Min, Max, Product = range(6)


def read_op(op: object, average: bool | None = None) -> Op:
    if op is Op.Adasum:
        raise ConfigError(
            "Adasum is not offered; use op=Average, and scale the learning rate as usual"
        )
    if op is None:
        return Op.Average if average is None or average else Op.Sum
    if not isinstance(op, Op):
        raise ConfigError(f"op must be Average, Sum, Min, Max or Product, not {op!r}")
    if average is not None:
        raise ConfigError("pass either op or average, not both")
    return op


def averages(op: object) -> bool:
    """For an optimizer."""
    if (known := read_op(op)) not in (Op.Average, Op.Sum):
        raise ConfigError(f"gradients take op=Average or op=Sum, not {known.name}")
    return known is Op.Average


def positive(argument: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ConfigError(f"{argument} must be a number above 0, not {value!r}")
    return float(value)


class NoCast:
    """`Compression.none`."""

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return tensor

    def __repr__(self) -> str:
        return "Compression.none"


@dataclass(frozen=True)
class HalfCast:
    """`Compression.fp16`, made from a framework's own functions."""

    is_float: Callable[[Any], bool]
    cast: Callable[[Any, Any], Any]
    float16: Any = "float16"

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        return self.cast(tensor, self.float16) if self.is_float(tensor) else tensor, tensor.dtype

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return self.cast(tensor, ctx)

    def __repr__(self) -> str:
        return "Compression.fp16"


def checked_cast(name: str, compression: Any) -> Any:
    if compression is not None and not hasattr(compression, "compress"):
        raise ConfigError(f"{name}: compression must be Compression.none or Compression.fp16")
    return compression or NoCast()


def general_keys(params: Params, compression: object = None) -> dict[str, Any]:
    """The keys of `params`, over what Horovod's `compression` stands for."""
    keys = read_keys("compression_params", params)
    if isinstance(compression, HalfCast):
        return {"values": "float16"} | keys
    if not isinstance(compression, NoCast | None):
        raise ConfigError(
            f"compression must be Compression.none or Compression.fp16, not {compression!r}; "
            "codecs are chosen by compression_params"
        )
    return keys


def with_threshold(keys: dict[str, Any], engine: Engine, sizes: Sequence[int]) -> dict[str, Any]:
    """The keys for a model whose trained tensors have so many bytes."""
    threshold = engine.catalog.threshold_for(sizes)
    return keys if threshold is None else {"min_bytes": threshold} | keys


def spec_for(
    name: str,
    general: Params,
    param: object,
    rule: UpdateRule | None,
    *,
    safe_defaults: bool = True,
) -> Spec:
    """A parameter's `byteps_*` attributes win. There is no `rule` without an optimizer. Without
    `safe_defaults`, only a settings string gets them."""
    own = {key: getattr(param, key) for key in dir(param) if key.startswith("byteps")}
    keys = layered(name, general, own)
    if wants_momentum(name, keys):
        if rule is not None:
            keys.setdefault("mu", rule.momentum_to_take(name))
        elif "mu" not in keys:
            raise MomentumUnavailable(
                f"{name}: momentum='nesterov' takes over an optimizer's momentum; pass the "
                "optimizer that has this parameter, or set mu"
            )
    return parse_spec(name, with_safe_defaults(keys) if safe_defaults else keys)
