"""The ways of training together that the benchmark compares."""

import ast
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from socket import gethostname

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import bpscompress.torch as bps

Optimizers = list[torch.optim.Optimizer]


@dataclass
class Training:
    model: nn.Module  # the one to call
    passes: int = 1  # for each step
    agreed: Callable[[], AbstractContextManager[object]] = nullcontext
    waited: Callable[[], float | None] = lambda: None


def parse(text: str) -> tuple[str, dict[str, object]]:
    """As in "ddp", or "local(every=5, compression_params='int4')"."""
    match ast.parse(text.strip(), mode="eval").body:
        case ast.Name(name) if name in METHODS:
            return name, {}
        case ast.Call(ast.Name(name), [], keywords) if name in METHODS:
            return name, {str(each.arg): ast.literal_eval(each.value) for each in keywords}
    raise ValueError(f"{text!r} is none of {', '.join(METHODS)}, with or without keyword arguments")


@contextmanager
def alone(model: nn.Module, optimizers: Optimizers) -> Iterator[Training]:
    yield Training(model)


@contextmanager
def ddp(model: nn.Module, optimizers: Optimizers, passes: int = 1) -> Iterator[Training]:
    yield Training(DistributedDataParallel(model, gradient_as_bucket_view=True), passes)


@contextmanager
def powersgd(model: nn.Module, optimizers: Optimizers, rank: int = 1) -> Iterator[Training]:
    # With several buckets, the hook's chained collectives get out of order on Gloo.
    wrapped = DistributedDataParallel(model, bucket_cap_mb=1000)
    state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    yield Training(wrapped)


@contextmanager
def hook(model: nn.Module, optimizers: Optimizers, codec: str = "int4") -> Iterator[Training]:
    """DDP with bpscompress's hook."""
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    wrapped.register_comm_hook(bps.HookState(wrapped, codec), bps.compression_hook)
    yield Training(wrapped)


@contextmanager
def local(model: nn.Module, optimizers: Optimizers, **options: object) -> Iterator[Training]:
    with bps.LocalSteps(model, optimizers, **options) as sync:
        yield Training(model, agreed=sync.agreed, waited=lambda: sync.waited)


@contextmanager
def torchft(
    model: nn.Module,
    optimizers: Optimizers,
    every: int = 100,
    outer_lr: float = 0.7,
    outer_momentum: float = 0.9,
) -> Iterator[Training]:
    """torchft's DiLoCo. Its weights are agreed only at the end of a round."""
    from torchft import Manager, ProcessGroupGloo
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    rank, size, address = dist.get_rank(), dist.get_world_size(), os.environ["BENCH_ADDRESS"]
    lighthouse = LighthouseServer(f"{address}:0", size) if rank == 0 else None
    found = [lighthouse and lighthouse.address().replace(gethostname(), address)]
    dist.broadcast_object_list(found)
    store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
    group, timeout = ProcessGroupGloo(), timedelta(seconds=120)
    manager = Manager(
        group,
        lambda _: None,
        dict,
        min_replica_size=size,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=store.port,
        lighthouse_addr=found[0],
        replica_id=f"worker{rank}",
        hostname=address,
        checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
        init_sync=False,  # all workers have the same seed
    )
    outer = torch.optim.SGD(model.parameters(), outer_lr, outer_momentum, nesterov=True)
    with DiLoCo(manager, [model], optimizers[0], outer, every):
        yield Training(model)
    dist.barrier()


METHODS = {method.__name__: method for method in (alone, ddp, powersgd, hook, local, torchft)}
