"""Puts this worker's residuals and momenta into an optimizer's state dict, and takes them out.

They ride in the first group of parameters. A plain optimizer keeps what it finds there, so it may
load a state dict before it is wrapped, or before the hook has come across it.
"""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from ..algorithms import Algorithm
from ..checkpoint.arrays import Arrays
from . import _compat, _sgd
from ._gradients import Gradients
from ._import import Optimizer
from ._moments import drop_mixed_momenta
from ._owners import owners_of
from ._packing import KEY, Packed, is_empty, pack, unpack
from ._parameters import params_of

# An optimizer that an algorithm is attached to carries that algorithm's state.
attached: WeakKeyDictionary[Optimizer, Algorithm] = WeakKeyDictionary()


def connect(optimizer: Optimizer) -> None:
    """From now on its state dicts have the state. Any that it has loaded before takes effect."""
    if packed := _add_hooks(optimizer):
        _into_optimizer(optimizer, packed)


def connect_optimizers_of(gradients: Gradients) -> None:
    """Searches for those that the script has not handed over, which is slow."""
    found = [each for each in _compat.instances_of(Optimizer) if "param_groups" in vars(each)]
    seen: list[object] = []
    # One may have another inside, for a share of its parameters and with a copy of its groups.
    for optimizer in sorted(found, key=lambda each: -len(params_of(each))):
        if gradients in owners_of(optimizer):
            gradients.updates.optimizers.add(optimizer)
            packed = _add_hooks(optimizer)
            if packed and not any(packed is each for each in seen):
                seen.append(packed)
                _into_optimizer(optimizer, packed)


def of_optimizer(optimizer: Optimizer) -> Packed | None:
    """None if nothing is compressed, so that the state dict is then a plain optimizer's."""
    if algorithm := attached.get(optimizer):
        return pack(algorithm.state_dict().get(KEY), algorithm.group.engine.rank)
    owners, names = _names(optimizer)
    if not owners:
        return None
    moments = (each.updates.moments(params_of(optimizer)) for each in owners)
    packed = save(owners, names, {name: x for own in moments for name, x in own.items()})
    return None if is_empty(packed) and not any(each.compresses() for each in owners) else packed


def save(
    owners: Sequence[Gradients], names: Mapping[str, str], held: Arrays | None = None
) -> Packed:
    for gradients in owners:
        gradients.pending.look_at_weights()
    job = owners[0].job
    return pack(job.registry.save(names, held), job.rank, owners[0].group)


def load(owners: Sequence[Gradients], names: Mapping[str, str], packed: object) -> None:
    for gradients in owners:
        gradients.pending.look_at_weights()
        gradients.updates.come_back()
    job = owners[0].job
    job.registry.load(names, unpack(packed, job.rank, owners[0].group))


def _into_optimizer(optimizer: Optimizer, packed: object) -> None:
    if algorithm := attached.get(optimizer):
        saved = unpack(packed, algorithm.group.engine.rank)
        algorithm.load_state_dict({} if saved is None else {KEY: saved})
    else:
        for gradients in owners_of(optimizer):
            gradients.updates.consider(optimizer, for_good=False)
            if gradients.updates:
                drop_mixed_momenta(optimizer)
        load(*_names(optimizer), packed)


def _names(optimizer: Optimizer) -> tuple[list[Gradients], dict[str, str]]:
    """The names go by each parameter's position, as the optimizer's own state does."""
    owners = owners_of(optimizer)
    names = {x.tensor: each.name_of(x.tensor) for each, own in owners.items() for x in own}
    params = enumerate(params_of(optimizer))
    by_key = {str(i): names[param] for i, param in params if param in names}
    for gradients in owners:
        by_key |= gradients.updates.names({str(i): x for i, x in enumerate(params_of(optimizer))})
    return list(owners), by_key


def _add_hooks(optimizer: Optimizer) -> object:
    """Returns the state that it has loaded and nothing has taken yet."""
    if (hooks := _compat.state_dict_hooks(optimizer)) is None:
        return None  # the optimizer that it stands for will be found too
    if _after_state_dict not in hooks:
        optimizer.register_state_dict_post_hook(_after_state_dict)
        optimizer.register_load_state_dict_post_hook(_after_load_state_dict)
    return optimizer.param_groups[0].pop(KEY, None)


def _after_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    if packed := of_optimizer(optimizer):
        groups, state = state_dict["param_groups"], state_dict["state"]
        groups[0][KEY] = packed
        # SGD has no state for a parameter whose momentum was taken, and `set_state_dict` insists
        # on an entry for every parameter or for none.
        if state and _sgd.is_sgd(optimizer):
            state |= {i: {} for group in groups for i in group["params"] if i not in state}


def _after_load_state_dict(optimizer: Optimizer) -> None:
    if optimizer in attached or owners_of(optimizer):
        _into_optimizer(optimizer, _add_hooks(optimizer))
