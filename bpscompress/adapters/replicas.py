"""Gives all workers rank 0's model, where DDP would send all of it even if they have it."""

import inspect
from itertools import chain

from ..algorithms.replicas import check_same, make_equal
from ..runtime.job import Job
from ..torch._import import DDP, torch
from ..torch._tensors import TorchTensor

# Where DDP lacks the argument, it broadcasts, which only costs time.
WITHOUT_BROADCAST = {"init_sync": False} if "init_sync" in inspect.signature(DDP).parameters else {}


def ddp_in(model: torch.nn.Module) -> DDP | None:
    """`torch.compile` may have put a module around it."""
    return next((each for each in (model, *model.children()) if isinstance(each, DDP)), None)


def make_models_equal(job: Job, model: torch.nn.Module) -> None:
    ddp = ddp_in(model)
    model, ignored = (ddp.module, ddp.parameters_to_ignore) if ddp else (model, set())
    named = chain(model.named_parameters(), model.named_buffers())
    tensors = {name: TorchTensor(name, tensor) for name, tensor in named if name not in ignored}
    check_same(job, "model", {name: tensor.metadata for name, tensor in tensors.items()})
    make_equal(job, "model", {f"model/{name}": tensor for name, tensor in tensors.items()})
