"""BytePS's and Horovod's functions on tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._errors import ConfigError
from ..frontend.interface import name_for, name_of_gradient
from ..frontend.options import HalfCast, NoCast, Op, averages, checked_cast
from ..runtime.default import default_job
from ._compression import Compression
from ._import import Tensor, torch, uncompiled
from ._tensors import InPlace, as_array, as_tensor, checked

Cast = NoCast | HalfCast
TensorFunction = Callable[[Tensor], Tensor]


class Handle:
    """For `poll` and `synchronize`."""

    def __init__(self, work: InPlace, finish: TensorFunction) -> None:
        self._work, self._finish = work, finish
        self._result: Tensor | None = None

    def done(self) -> bool:
        return self._work.done()

    def wait(self) -> Tensor:
        if self._result is None:
            self._result = self._finish(self._work.wait())
        return self._result


@uncompiled
def poll(handle: Handle) -> bool:
    """Whether `synchronize` would return or raise at once.

    Args:
        handle: What an asynchronous call returned.

    Example:
        >>> is_done = bps.poll(handle)
    """
    return _checked(handle).done()


@uncompiled
def synchronize(handle: Handle) -> Tensor:
    """Waits for an asynchronous call, and returns its result.

    Args:
        handle: What that call returned.

    Example:
        >>> mean = bps.synchronize(bps.allreduce_async(tensor))
    """
    return _checked(handle).wait()


def _checked(handle: object) -> Handle:
    if not isinstance(handle, Handle):
        raise ConfigError(f"expected what an asynchronous call returned, not {handle!r}")
    return handle


def _changed(tensor: Tensor) -> Tensor:
    """So that autograd refuses a graph that has saved the old values."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return tensor


def _own_copy(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj()
    return tensor.clone() if tensor.layout == torch.strided else tensor.to_dense()


def _reduce(
    tensor: Tensor,
    average: bool,
    name: str | None,
    compression: Cast,
    in_place: bool,
    scales: tuple[float, float] = (1.0, 1.0),
    priority: int = 0,
) -> Handle:
    job, label = default_job(), name or "allreduce"
    compression = checked_cast(label, compression)
    checked(label, tensor)
    before, after = map(float, scales)
    if (before, after) != (1, 1) and not (tensor.is_floating_point() or tensor.is_complex()):
        raise ConfigError(f"{label}: {tensor.dtype} cannot be scaled; cast it to a float type")
    sent, context = compression.compress(tensor if in_place else _own_copy(tensor))
    name = name_for(name, "allreduce")

    def finish(result: Tensor) -> Tensor:
        result = compression.decompress(result, context)
        if in_place and result is not tensor:
            tensor.detach().copy_(result)
        return _changed(tensor) if in_place else result

    operation_for = partial(
        job.engine.sum, name, average=average, priority=priority, prescale=before, postscale=after
    )
    return Handle(InPlace(job.engine, name, sent, operation_for), finish)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, tensor: Tensor, forward: TensorFunction, backward: TensorFunction
    ) -> Tensor:
        context.backward_of = backward
        return forward(tensor)

    @staticmethod
    @uncompiled
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.backward_of(gradient), None, None


def _differentiable(tensor: Tensor, forward: TensorFunction, backward: TensorFunction) -> Tensor:
    wanted = isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()
    apply: Callable[..., Tensor] = _Collective.apply
    return apply(tensor, forward, backward) if wanted else forward(tensor)


@uncompiled
def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    *,
    op: Op | None = None,
    compression: Cast = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts to average or sum into a new tensor.

    Args:
        tensor: This worker's part. It has the same shape and type on all workers.
        average: False to sum. Pass this or `op`, and not both.
        name: Matches the workers' calls. Calls without a name are matched by their order.
        op: `Average`, which is the default, or `Sum`.
        compression: `Compression.fp16` to send 16 bits. For a codec, `declare` the name.
        prescale_factor: Multiplies each worker's tensor.
        postscale_factor: Multiplies the result.

    Example:
        >>> handle = bps.allreduce_async(loss.detach(), name="loss")
        >>> mean_loss = bps.synchronize(handle)
    """
    scales = prescale_factor, postscale_factor
    return _reduce(tensor, averages(op, average), name, compression, False, scales)


@uncompiled
def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    *,
    op: Op | None = None,
    compression: Cast = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts to average or sum in place. It takes `allreduce_async`'s arguments.

    Example:
        >>> bps.synchronize(bps.allreduce_async_(counts, op=bps.Sum))
    """
    scales = prescale_factor, postscale_factor
    return _reduce(tensor, averages(op, average), name, compression, True, scales)


@uncompiled
def allreduce(
    tensor: Tensor, average: bool | None = None, name: str | None = None, **options: Any
) -> Tensor:
    """Returns the average or the sum as a new tensor. It takes `allreduce_async`'s arguments.

    Example:
        >>> mean_loss = bps.allreduce(loss.detach(), name="loss")
    """
    return _differentiable(
        tensor,
        lambda x: allreduce_async(x, average, name, **options).wait(),
        lambda gradient: allreduce(gradient, average, name_of_gradient(name), **options),
    )


@uncompiled
def allreduce_(
    tensor: Tensor, average: bool | None = None, name: str | None = None, **options: Any
) -> Tensor:
    """Averages or sums in place. It takes `allreduce_async`'s arguments.

    Example:
        >>> bps.allreduce_(counts, op=bps.Sum)
    """
    return allreduce_async_(tensor, average, name, **options).wait()


@uncompiled
def grouped_allreduce(
    tensors: Sequence[Tensor], average: bool | None = None, name: str | None = None, **options: Any
) -> list[Tensor]:
    """`allreduce` for a list of tensors, which are all under way at once.

    Example:
        >>> loss, accuracy = bps.grouped_allreduce([loss, accuracy])
    """
    if isinstance(tensors, Tensor):
        raise ConfigError("grouped_allreduce takes a list of tensors; for one, use allreduce")
    tensors = [checked(name or "grouped_allreduce", tensor) for tensor in tensors]
    names = [name and f"{name}/{index}" for index in range(len(tensors))]
    handles = [
        allreduce_async(x, average, each, **options) for x, each in zip(tensors, names, strict=True)
    ]

    def result(tensor: Tensor, name: str | None, handle: Handle) -> Tensor:
        backward = partial(allreduce, average=average, name=name_of_gradient(name), **options)
        return _differentiable(tensor, lambda _: handle.wait(), backward)

    return list(map(result, tensors, names, handles))


@uncompiled
def push_pull_async(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Cast = Compression.none,
) -> Handle:
    """Starts to average or sum into a new tensor, with BytePS's arguments.

    Args:
        tensor: This worker's part. It has the same shape and type on all workers.
        average: False to sum.
        name: Matches the workers' calls. Calls without a name are matched by their order.
        version: Has no effect.
        priority: Calls with a higher one are sent first.
        compression: `Compression.fp16` to send 16 bits. For a codec, `declare` the name.

    Example:
        >>> mean = bps.synchronize(bps.push_pull_async(tensor, name="w"))
    """
    return _reduce(tensor, average, name, compression, False, priority=priority)


@uncompiled
def push_pull_async_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Cast = Compression.none,
) -> Handle:
    """Starts to average or sum in place. It takes `push_pull_async`'s arguments.

    Example:
        >>> bps.synchronize(bps.push_pull_async_inplace(tensor, name="w"))
    """
    return _reduce(tensor, average, name, compression, True, priority=priority)


@uncompiled
def push_pull(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Cast = Compression.none,
) -> Tensor:
    """Returns the average or the sum as a new tensor. It takes `push_pull_async`'s arguments.

    Example:
        >>> mean = bps.push_pull(tensor, name="w")
    """
    return _differentiable(
        tensor,
        lambda x: push_pull_async(x, average, name, version, priority, compression).wait(),
        lambda gradient: push_pull(
            gradient, average, name_of_gradient(name), 0, priority, compression
        ),
    )


@uncompiled
def push_pull_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Cast = Compression.none,
) -> Tensor:
    """Averages or sums in place. It takes `push_pull_async`'s arguments.

    Example:
        >>> bps.push_pull_inplace(tensor, name="w")
    """
    return push_pull_async_inplace(tensor, average, name, version, priority, compression).wait()


def start_broadcast(tensor: Tensor, root_rank: int, name: str) -> Handle:
    engine = default_job().engine
    broadcast = partial(engine.broadcast, name, root=root_rank)
    return Handle(InPlace(engine, name, tensor, broadcast), _changed)


@uncompiled
def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """Replaces the tensor with the root's, bit for bit. It takes `broadcast`'s arguments.

    Example:
        >>> bps.broadcast_(seed, root_rank=0)
    """
    return start_broadcast(tensor, root_rank, name_for(name, "broadcast")).wait()


@uncompiled
def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """Returns the root's tensor as a new one.

    Args:
        tensor: It has the same shape and type on all workers.
        root_rank: The worker whose values count.
        name: Matches the workers' calls. Calls without a name are matched by their order.

    Example:
        >>> seed = bps.broadcast(seed, root_rank=0)
    """

    def backward(gradient: Tensor) -> Tensor:
        mean = allreduce(gradient, name=name_of_gradient(name))
        return mean if default_job().rank == root_rank else torch.zeros_like(mean)

    checked(name or "broadcast", tensor)
    return _differentiable(tensor, lambda x: broadcast_(_own_copy(x), root_rank, name), backward)


@uncompiled
def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    """All workers' tensors, joined in rank order along the first dimension.

    Args:
        tensor: This worker's part. Only its first dimension may differ between workers.
        name: Matches the workers' calls. Calls without a name are matched by their order.

    Example:
        >>> all_predictions = bps.allgather(predictions)
    """
    job, label = default_job(), name or "allgather()"

    def forward(x: Tensor) -> Tensor:
        gathered = job.engine.allgather(as_array(label, x.detach().cpu()), label)
        return as_tensor(gathered, x.dtype).to(x.device)

    def backward(gradient: Tensor) -> Tensor:
        lengths = job.allgather_object(len(torch.atleast_1d(tensor)), f"{label}/lengths()")
        mean = allreduce(gradient, name=name_of_gradient(name))
        return torch.split(mean, lengths)[job.rank].reshape(tensor.shape)

    return _differentiable(checked(label, tensor), forward, backward)
