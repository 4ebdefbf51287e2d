"""Tells Accelerate of a job with servers, and checks what it has made of its surroundings."""

import os

from .._errors import ConfigError
from ..adapters.joining import join, place_among_servers, refuse_sharding
from ..runtime.job import Job
from ..torch import _process_group
from ..torch._import import Optimizer, dist, torch
from ._import import AcceleratedOptimizer, Accelerator

_PLUGINS = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def describe_the_job() -> None:
    """Accelerate reads torchrun's variables, and uses a process group if there is one. It does so
    before `attach` can be called, so this runs on import. The job is joined only on first use."""
    if (place := place_among_servers()) is None or place.size == 1 or dist.is_initialized():
        return
    os.environ.update(
        RANK=str(place.rank),
        WORLD_SIZE=str(place.size),
        LOCAL_RANK=str(place.local_rank),
        LOCAL_WORLD_SIZE=str(place.local_size),
    )
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # it is demanded, and never used
    if not torch.accelerator.is_available():
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")  # or it would ignore the others
    _process_group.make_the_default(place)


def job_of(accelerator: Accelerator, remedy: str) -> Job:
    state = accelerator.state
    for kind, name in _PLUGINS.items():
        if accelerator.distributed_type == kind or getattr(state, f"{kind.lower()}_plugin", None):
            raise refuse_sharding(f"Accelerate's {name} mode")
    config = accelerator.parallelism_config
    if config and config.total_size != config.dp_replicate_size:
        raise refuse_sharding("A parallelism_config that splits the model or the sequence")
    return join("Accelerate", accelerator.process_index, accelerator.num_processes, remedy)


def unwrapped(optimizer: object) -> Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    return optimizer
