"""Makes replicas equal: parameters, although their shapes may be known only on some workers, and
optimizers."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..runtime.group import Group
from . import _compat, _engine
from ._import import mx
from ._momentum import Updater
from ._types import GluonParameter, NDArray

Leaf = TypeVar("Leaf")
Shapes = Mapping[str, tuple[int, ...]]


def broadcast_arrays(group: Group, arrays: Mapping[str, NDArray], root: int) -> None:
    work = []
    for name, array in arrays.items():
        metadata = _engine.metadata_of(name, array)
        work.append(
            (group.engine.broadcast(group.full_name(name), metadata, root), array, metadata)
        )
    for finish in [_engine.start(group.engine, *each) for each in work]:
        finish()


def broadcast_values(group: Group, params: Mapping[str, GluonParameter], root: int) -> None:
    broadcast_arrays(group, {name: param.list_data()[0] for name, param in params.items()}, root)
    for param in params.values():
        copy_first(param.list_data())


def copy_first(arrays: Sequence[NDArray]) -> None:
    """For a parameter that lives on several devices of one worker."""
    for other in arrays[1:]:
        arrays[0].copyto(other)


def is_deferred(param: GluonParameter) -> bool:
    try:
        param.list_data()
    except mx.gluon.DeferredInitializationError:
        return True
    return False


def known_shapes(params: Mapping[str, GluonParameter]) -> Shapes:
    return {name: param.shape for name, param in params.items() if not is_deferred(param)}


def catch_up(
    params: Mapping[str, GluonParameter], everyones_shapes: Sequence[Shapes]
) -> dict[str, GluonParameter]:
    """Initialises what any worker has, as after a checkpoint that rank 0 alone loaded, or in a
    branch that only others took. Returns the parameters that now have values."""
    for shapes in everyones_shapes:
        for name, shape in shapes.items():
            if is_deferred(param := params[name]):
                param.shape = shape
                _compat.finish_deferred_init(param)
    return {name: params[name] for name in known_shapes(params)}


def broadcast_on_init(group: Group, name: str, param: GluonParameter, root: int) -> None:
    def broadcast() -> None:
        if group.rank != root:
            broadcast_values(group, {name: param}, root)
            return
        # The root sends a copy, so that its forward pass waits for nobody.
        with mx.autograd.pause():
            copy = param.list_data()[0].copy()
        broadcast_arrays(group, {name: copy}, root)

    _compat.AfterInit(param, broadcast)


def broadcast_optimizer(group: Group, name: str, updaters: Sequence[Updater], root: int) -> None:
    """Its states, its counts of updates and its plain numbers, such as the learning rate."""
    optimizer, own = updaters[0].optimizer, None
    if group.rank == root:
        numbers = {
            key: value for key, value in vars(optimizer).items() if type(value) in (int, float)
        }
        states = _mapped(updaters[0].states, mx.nd.NDArray, mx.nd.NDArray.asnumpy)
        own = numbers, _compat.update_counts(optimizer), states
    numbers, counts, states = group.broadcast_object(own, root, name)
    optimizer.__dict__.update(numbers)
    _compat.set_update_counts(optimizer, counts)
    for updater in updaters:
        updater.states = _mapped(states, np.ndarray, lambda a: mx.nd.array(a, dtype=a.dtype))
        updater.states_synced = dict.fromkeys(states, False)  # so they go to their device


def _mapped(state: object, kind: type[Leaf], change: Callable[[Leaf], object]) -> object:
    if isinstance(state, dict):
        return {key: _mapped(each, kind, change) for key, each in state.items()}
    if isinstance(state, tuple | list):
        return type(state)(_mapped(each, kind, change) for each in state)
    return change(state) if isinstance(state, kind) else state
