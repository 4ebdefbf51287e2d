"""Parameters that FSDP2 has sharded. Each worker exchanges its own shard, as a plain tensor."""

import sys
from typing import TYPE_CHECKING, TypeGuard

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
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    for module in model.modules() if kind else ():
        if kind and isinstance(module, kind):
            module.reshard()
