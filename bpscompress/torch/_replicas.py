"""Makes replicas equal: their parameters, and their optimizers."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._errors import ConfigError
from .._log import listed
from ..frontend.interface import check_same_names
from ..runtime.default import default_job
from ..runtime.group import Group
from . import _starts
from ._groups import AnyGroup, check_shards, group_of
from ._handles import all_of
from ._import import Optimizer, Tensor, torch, uncompiled
from ._packing import KEY, for_others
from ._parameters import check_optimizer, check_shape, params_of
from ._tensors import checked

_TENSOR = "bpscompress: a tensor"  # stands for one, so that the rest needs no pickle
_Description = tuple[str, str, tuple[tuple[int, ...], tuple[int, ...]]]


@uncompiled
def broadcast_parameters(
    params: Mapping[str, object] | Iterable[object],
    root_rank: int = 0,
    prefix: str | None = None,
    *,
    group: AnyGroup = None,
) -> None:
    """Gives every worker the root's values, in place.

    Args:
        params: A state dict, or pairs of a name and a tensor.
        root_rank: The worker whose values count. It counts within the group.
        prefix: BytePS's argument, which has no effect.
        group: The workers that take part, as for `DistributedOptimizer`.

    Example:
        >>> bps.broadcast_parameters(model.state_dict())
    """
    members = group_of(job := default_job(), group)
    root = job.engine.checked_root(members.full_name("broadcast_parameters"), root_rank)
    if not isinstance(params, Iterable) or isinstance(params, str | Tensor | torch.nn.Module):
        raise ConfigError(
            f"expected model.state_dict() or model.named_parameters(), not {type(params).__name__}"
        )
    pairs = [
        each if isinstance(each, tuple | list) and len(each) == 2 else (index, each)
        for index, each in enumerate(params.items() if isinstance(params, Mapping) else params)
    ]
    if twice := [
        name for name, count in Counter(str(name) for name, _ in pairs).items() if count > 1
    ]:
        raise ConfigError(
            f"broadcast_parameters: give each its own name, unlike {listed(twice, 4)}"
        )
    if others := [name for name, value in pairs if not isinstance(value, Tensor | None)]:
        warnings.warn(
            f"broadcast_parameters leaves out what is no tensor: {listed(others, 4)}; "
            "use broadcast_object for that",
            stacklevel=2,
        )
    named = {f"broadcast/{name}": value for name, value in pairs if isinstance(value, Tensor)}
    for name, tensor in named.items():
        check_shape(name, tensor)
    if job.engine.awaits_state:  # it gets all of the model when it takes part
        return
    check_same_names(members, members.allgather_object(set(named), "broadcast/names()"))
    check_shards(members, named.items())
    _broadcast_all(members, named, root)


@uncompiled
def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int = 0, model: object = None, prefix: str | None = None
) -> None:
    """Gives every worker the root's state and settings, whatever state it has itself.

    Args:
        optimizer: A plain or a wrapped optimizer. Each worker's residuals stay its own.
        root_rank: The worker whose state counts.
        model: Horovod's argument, which has no effect.
        prefix: BytePS's, which has none either.

    Example:
        >>> if bps.rank() == 0:
        ...     optimizer.load_state_dict(torch.load("optimizer.pt"))
        >>> bps.broadcast_optimizer_state(optimizer)
    """
    job = default_job()
    root = job.engine.checked_root("broadcast_optimizer_state", root_rank)
    check_optimizer(optimizer)
    for param in params_of(optimizer):
        checked("this optimizer's parameter", param)
    if job.engine.awaits_state:
        return
    tensors: list[Tensor] = []

    def describe(tensor: Tensor) -> _Description:
        tensors.append(tensor.to_dense())
        # A fused optimizer takes its state to be laid out as the parameter is.
        strides = torch.empty_like(tensors[-1], device="meta").stride()
        return _TENSOR, str(tensor.dtype).removeprefix("torch."), (tuple(tensor.shape), strides)

    def allocate(description: _Description) -> Tensor:
        _, dtype, (shape, strides) = description
        tensors.append(torch.empty_strided(shape, strides, dtype=getattr(torch, dtype)))
        return tensors[-1]

    is_root = job.rank == root
    own = _mapped(_state_for_others(optimizer), torch.is_tensor, describe) if is_root else None
    outline = job.broadcast_object(own, root, "broadcast/optimizer()")
    state = None if is_root else _mapped(outline, _is_description, allocate)
    _broadcast_all(job, {f"broadcast/optimizer({i})": each for i, each in enumerate(tensors)}, root)
    if state is not None:
        if packed := optimizer.param_groups[0].get(KEY):  # it has loaded its own
            state["param_groups"][0][KEY] = packed
        optimizer.load_state_dict(state)


def _state_for_others(optimizer: Optimizer) -> object:
    state = optimizer.state_dict()
    if packed := state["param_groups"][0].get(KEY):
        state["param_groups"][0][KEY] = for_others(packed)
    return state


def _broadcast_all(group: Group, tensors: Mapping[str, Tensor], root: int) -> None:
    all_of([_starts.broadcast(x, group, root, name, True) for name, x in tensors.items()]).wait()


def _is_description(value: object) -> bool:
    return (
        type(value) is tuple and len(value) == 3 and type(value[0]) is str and value[0] == _TENSOR
    )


def _mapped(tree: object, is_leaf: Callable[[object], bool], change: Callable[..., object]) -> Any:
    if is_leaf(tree):
        return change(tree)
    if isinstance(tree, Mapping):
        return {key: _mapped(value, is_leaf, change) for key, value in tree.items()}
    if type(tree) is list or type(tree) is tuple:
        return type(tree)(_mapped(value, is_leaf, change) for value in tree)
    return tree
