"""Parameters that FSDP2 has sharded. Each worker exchanges its own shard, as a plain tensor."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

from .._errors import ConfigError
from . import _compat
from ._import import Tensor, torch

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: object) -> TypeGuard["DTensor"]:
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This worker's part, as a view that autograd does not follow."""
    if not is_sharded(tensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def refuse_other_sharding(name: str, tensor: Tensor) -> None:
    if type(tensor) is not Tensor and (library := _compat.foreign_sharding(tensor)):
        raise ConfigError(
            f"{name} belongs to {library}, which is not supported. Shard the model with FSDP2 "
            "(fully_shard) instead, and pass group="
        )


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP keeps whole weights, and would go on using
    those whatever is written to the shards."""
    for module in _sharded_in(model):
        module.reshard()


def reshard_before_forward(module: torch.nn.Module) -> None:
    """For any module that is about to run, which may be in the middle of another model's pass."""
    for root in filter(_compat.is_fsdp_root, _sharded_in(module)):
        reshard(root)


def _sharded_in(model: torch.nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [each for each in model.modules() if isinstance(each, kind)] if kind else []
