"""What a trainer does before its first exchange, after `resume`, and as deferred parameters appear:
it checks that all workers mean the same model, and makes their replicas equal to the root's."""

import hashlib
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from .._log import listed, log
from ..runtime.group import Group
from . import _compat, _freshness, _replicas
from ._gradients import Gradients, of_all_trainers
from ._momentum import Updater
from ._replicas import Shapes, is_deferred
from ._types import GluonParameter


class _Description(NamedTuple):
    """What a worker tells the others of its trainer."""

    label: str
    names: list[str]  # of the gradients
    params: list[str]
    order: list[int]  # in which the parameters were given
    resumed: bool
    updates: int
    shapes: Shapes  # of the waiting parameters that it has initialised


def make_equal(
    gradients: Gradients,
    updaters: Sequence[Updater],
    order: list[int],
    waiting: Container[GluonParameter],
    root: int,
    resumed: bool,
) -> float | None:
    """If some workers' gradients came from other weights than the root's, those become zeros. This
    then returns the factor for this worker's, so that the average is over the rest."""
    group, params, optimizer = gradients.group, gradients.params, gradients.optimizer
    named = {n: p for n, p in zip(gradients.value_names, params, strict=True) if p in waiting}
    updates = optimizer.num_update - optimizer.begin_num_update
    updates += gradients.reservation.inherited  # its parameters have been trained, if not by it
    names, shapes = [param.name for param in params], _replicas.known_shapes(named)
    own = _Description(gradients.label, gradients.names, names, order, resumed, updates, shapes)
    # Under one name, so that workers who come with different trainers find out.
    everyone = [_Description(*x) for x in group.allgather_object(own[:], "trainer/shapes()")]
    _check_same_model(group, own, everyone)

    counts, resumed = [each.updates for each in everyone], any(each.resumed for each in everyone)
    if resumed and not counts[root] and any(counts):
        root = counts.index(max(counts))
        if group.rank == root:
            log.info("the root is new, so training goes on from worker %d's replica", root)
    if resumed or len(set(counts)) > 1:  # some are new, or have not loaded the states
        _replicas.broadcast_optimizer(group, f"{own.label}/optimizer()", updaters, root)
        gradients.broadcast_momentum(root)

    if not (ready := _replicas.catch_up(named, [each.shapes for each in everyone])):
        return None
    # A parameter that was still deferred here has had no part in this worker's gradients.
    unequal = _differ_from_the_roots(gradients, {name: named[name] for name in shapes}, ready, root)
    _replicas.broadcast_values(group, ready, root)
    unequal, gradients.from_other_weights = unequal or gradients.from_other_weights, False
    is_useless = unequal and group.rank != root and any(map(_has_gradient, params))
    (count,) = gradients.sum("foreign", is_useless)
    if is_useless:
        for param in (param for param in params if not is_deferred(param)):
            param.zero_grad()
        return 0.0
    return group.size / (group.size - count) if count else None


def _differ_from_the_roots(
    gradients: Gradients,
    used: Mapping[str, GluonParameter],
    ready: Mapping[str, GluonParameter],
    root: int,
) -> bool:
    """One backward pass may span several trainers, so this looks at those that have yet to
    broadcast too, and tells them."""
    group = gradients.group
    if group.size == 1:
        return False
    others = [x for x in of_all_trainers(group) if x is not gradients and not x.fixed]
    theirs = {n: p for x in others for n, p in zip(x.value_names, x.params, strict=True)}
    own = _digests(theirs | dict(ready if group.rank == root else used))
    roots = group.broadcast_object(own, root, f"{gradients.label}/digests()")
    if unequal := any(roots.get(name, digest) != digest for name, digest in own.items()):
        for other in others:
            other.from_other_weights = any(map(_has_gradient, other.params))
    return unequal


def _check_same_model(group: Group, own: _Description, everyone: Sequence[_Description]) -> None:
    for rank, other in enumerate(everyone):
        if other.label != own.label:
            group.engine.fail(
                f"is at trainer {own.label!r}, and worker {rank} at trainer {other.label!r}. Make "
                "and use trainers in the same order on all workers, or give each a prefix"
            )
        # The first trainer goes by index, so other names will do if they sort the same way.
        if other.names != own.names or (other.params != own.params and other.order != own.order):
            group.engine.fail(
                f"and worker {rank} disagree on their trainers' parameters: only one of them "
                f"has {listed(sorted(set(other.params) ^ set(own.params)), 4)}. Give each block a "
                "prefix if the workers do not all build the same ones"
            )


def _digests(params: Mapping[str, GluonParameter]) -> dict[str, bytes]:
    """Running statistics are left out, since they differ after any forward pass."""
    return {
        name: hashlib.sha256(param.list_data()[0].asnumpy().data).digest()
        for name, param in params.items()
        if _compat.is_differentiable(param) and not is_deferred(param)
    }


def _has_gradient(param: GluonParameter) -> bool:
    """From a backward pass, or written by hand."""
    if param.grad_req == "null" or is_deferred(param):
        return False
    return _freshness.is_fresh(param) or any(grad.asnumpy().any() for grad in param.list_grad())
