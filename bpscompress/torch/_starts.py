"""Starts each kind of call on a tensor, and says how its gradient flows back."""

from functools import partial

from .._errors import ConfigError
from ..compression.partition import Array
from ..frontend import collectives
from ..frontend.collectives import Reduction
from ..frontend.interface import name_for, name_of_gradient
from ..frontend.options import HalfCast, NoCast, Op, checked_cast
from ..runtime.group import Group
from ._handles import Handle, result_of
from ._import import Tensor, torch
from ._tensors import InPlace, as_array, as_tensor, checked

Cast = NoCast | HalfCast


def reduce(tensor: Tensor, how: Reduction, compression: Cast, in_place: bool = False) -> Handle:
    label = how.name or "allreduce"
    compression = checked_cast(label, compression)
    if checked(label, tensor).is_complex() and not how.is_linear:
        raise ConfigError(f"{label}: op={how.op.name} takes no complex tensor")
    sent, context = compression.compress(tensor if in_place else _own_copy(tensor))
    own = None if how.is_linear or not tensor.requires_grad else sent.detach().clone()

    def finish(result: Tensor) -> Tensor:
        result = compression.decompress(result, context)
        if in_place and result is not tensor:
            tensor.detach().copy_(result)
        return _changed(tensor) if in_place else result

    def backward(gradient: Tensor) -> Tensor:
        if own is None:
            return result_of(gradient, reduce(gradient, how.for_gradients(), compression))
        found = how.gradient(*(_on_host(label, x.double()) for x in (own, gradient)))
        return torch.from_numpy(found).to(gradient)

    return Handle([InPlace(how.group.engine, label, sent, how.operation_for)], finish, backward)


def reduce_and_scatter(tensor: Tensor, how: Reduction, compression: Cast) -> Handle:
    rows, factor = (
        how.own_rows(checked(how.name or "reducescatter", tensor).shape),
        how.scatter_factor,
    )

    def backward(gradient: Tensor) -> Tensor:
        scaled = gradient * factor
        return result_of(scaled, gather(scaled, how.group, name_of_gradient(how.name)))

    return Handle([reduce(tensor, how, compression)], lambda whole: whole[rows].clone(), backward)


def broadcast(
    tensor: Tensor, group: Group, root: int, name: str | None, in_place: bool = False
) -> Handle:
    """`root` counts within the group."""
    own = tensor if in_place else _own_copy(checked(name or "broadcast", tensor))
    full_name = name_for(name, "broadcast", group)

    def backward(gradient: Tensor) -> Tensor:
        mean = _mean_of_gradient(gradient, group, name)
        return mean if group.rank == root else torch.zeros_like(mean)

    operation_for = partial(group.engine.broadcast, full_name, root=root)
    return Handle([InPlace(group.engine, full_name, own, operation_for)], _changed, backward)


def gather(tensor: Tensor, group: Group, name: str | None) -> Handle:
    pending = collectives.start_allgather(group, _on_host(name or "allgather", tensor), name)
    like, shape = tensor.new_empty(0), tensor.shape

    def backward(gradient: Tensor) -> Tensor:
        return _mean_of_gradient(gradient, group, name)[pending.wait()[1]].reshape(shape)

    return Handle([pending], lambda found: _like(like, found[0]), backward)


def alltoall(tensor: Tensor, splits: object, group: Group, name: str | None) -> Handle:
    pending = collectives.start_alltoall(group, _on_host(name or "alltoall", tensor), splits, name)
    like, device = tensor.new_empty(0), splits.device if isinstance(splits, Tensor) else None

    def finish(found: tuple[Array, Array]) -> tuple[Tensor, Tensor]:
        return _like(like, found[0]), torch.tensor(found[1], device=device)

    def backward(gradient: Tensor) -> Tensor:
        back = alltoall(gradient, pending.wait()[1], group, name_of_gradient(name))
        return result_of(gradient, back)[0]

    return Handle([pending], finish, backward)


def _mean_of_gradient(gradient: Tensor, group: Group, name: str | None) -> Tensor:
    how = Reduction(group, Op.Average, name_of_gradient(name))
    return result_of(gradient, reduce(gradient, how, NoCast()))


def _on_host(label: str, tensor: Tensor) -> Array:
    return as_array(label, checked(label, tensor).detach().resolve_conj().cpu())


def _like(tensor: Tensor, array: Array) -> Tensor:
    return as_tensor(array, tensor.dtype).to(tensor.device)


def _changed(tensor: Tensor) -> Tensor:
    """So that autograd refuses a graph that has saved the old values."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return tensor


def _own_copy(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj()
    return tensor.clone() if tensor.layout == torch.strided else tensor.to_dense()
