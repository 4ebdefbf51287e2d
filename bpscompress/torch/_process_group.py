"""A process group on top of the job, for what DDP exchanges besides gradients. A job with servers
has no other, and Gloo would open ports that the secret does not guard."""

# PyTorch's stubs lack the constructor without a store, and list short forms that never get here.
# mypy: disable-error-code="call-arg, override"

from functools import partial

from .._errors import ConfigError
from ..algorithms.replicas import digest
from ..runtime.default import default_job, init
from ..runtime.job import Job
from ..settings import RankInfo
from . import _compat, _functions
from ._import import Tensor, dist, uncompiled
from ._tensors import InPlace, TorchTensor

_NAME = "bpscompress"
_WORTH_COMPARING = 1 << 20  # bytes. DDP broadcasts a pretrained model that all workers have


def make_the_default(rank_info: RankInfo | None = None) -> None:
    """With `rank_info` the job need not have been joined. The group's first call then joins it."""
    rank_info = rank_info or default_job().engine.rank_info
    dist.Backend.register_backend(
        _NAME, lambda _, rank, size, __: _Group(rank, size), devices=["cpu", "cuda"]
    )
    dist.init_process_group(
        _NAME, store=dist.HashStore(), rank=rank_info.rank, world_size=rank_info.size
    )


class _Group(dist.ProcessGroup):
    _has_joined = False

    def getBackendName(self) -> str:
        return _NAME

    @uncompiled
    def allreduce(
        self, tensors: list[Tensor] | Tensor, options: object = dist.ReduceOp.SUM
    ) -> dist.Work:
        """DDP also calls the short form, with one tensor and at most the operation."""
        engine, name = self._join().engine, "torch.distributed/all_reduce()"
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        op = getattr(options, "reduceOp", options)
        for tensor in tensors:
            if op == dist.ReduceOp.SUM or op == dist.ReduceOp.AVG:
                # The log is not to conclude from a metric that nothing is compressed.
                total = partial(engine.sum, name, average=op == dist.ReduceOp.AVG, announce=False)
                InPlace(engine, name, tensor, total).wait()
            elif op == dist.ReduceOp.MAX or op == dist.ReduceOp.MIN:
                each = _functions.allgather(tensor.detach()[None], "torch.distributed/extreme()")
                tensor.detach().copy_(each.amax(0) if op == dist.ReduceOp.MAX else each.amin(0))
            else:
                raise ConfigError("in a job with servers, all_reduce takes SUM, AVG, MAX or MIN")
        return _compat.finished_work(tensors)

    @uncompiled
    def broadcast(self, tensors: list[Tensor], options: dist.BroadcastOptions) -> dist.Work:
        job = self._join()
        for tensor in (each for each in tensors if not _is_known_to_all(job, each)):
            _functions.broadcast_(tensor, options.rootRank, "torch.distributed/broadcast()")
        return _compat.finished_work(tensors)

    @uncompiled
    def allgather(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], _: object = None
    ) -> dist.Work:
        self._join()
        for output, tensor in zip(outputs, tensors, strict=True):
            gathered = _functions.allgather(tensor.detach()[None], "torch.distributed/all_gather()")
            for target, each in zip(output, gathered, strict=True):
                target.copy_(each)
        return _compat.finished_work(outputs)

    @uncompiled
    def all_gather_single(self, output: Tensor, tensor: Tensor, _: object = None) -> dist.Work:
        self._join()
        gathered = _functions.allgather(tensor.detach()[None], "torch.distributed/all_gather()")
        output.detach().copy_(gathered.reshape(output.shape))
        return _compat.finished_work([output])

    @uncompiled
    def barrier(self, opts: object = None) -> dist.Work:
        self._join().barrier()
        return _compat.finished_work([])

    def _join(self) -> Job:
        if not self._has_joined:
            init()
            self._has_joined = True
        return default_job()


def _is_known_to_all(job: Job, tensor: Tensor) -> bool:
    if tensor.nbytes < _WORTH_COMPARING:
        return False
    own = digest([TorchTensor(name := "torch.distributed/known()", tensor).read()])
    return len({*job.allgather_object(own, name)}) == 1


_compat.add_older_names(_Group)
