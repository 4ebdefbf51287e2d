"""The state of local steps as arrays. docs/formats.md lists them.

They go by each parameter's name, so a run may resume with other fragments or another codec. Only
the rounds that were under way belong to a fragment.
"""

from collections.abc import Sequence

import numpy as np

from ..._errors import ConfigError
from ...checkpoint.arrays import OWN, OWN_MOMENTS, Arrays
from ...compression.partition import Array
from ..base import Parameter, widened
from ..flat import Round
from ..space import Values
from .fragment import Fragment

_WEIGHTS, _RESIDUAL = f"{OWN}weights", f"{OWN}residual"


def arrays_of(fragment: Fragment, set_aside: dict[Parameter, Array]) -> Arrays:
    """`set_aside` has the worker's own weights while the model holds the agreed ones."""
    found: Arrays = {}
    flat = {"agreed": fragment.agreed, "velocity": fragment.velocity, _RESIDUAL: fragment.residual}
    on_host = {key: fragment.space.to_host(x) for key, x in flat.items() if x is not None}
    for parameter, span, shape in fragment.parts():
        own = {key: x[span].reshape(shape) for key, x in on_host.items()}
        weights = set_aside[parameter] if set_aside else parameter.weights().read()
        own[_WEIGHTS] = widened(weights)
        own |= {OWN_MOMENTS + key: x for key, x in parameter.read_optimizer_state().items()}
        found[parameter.name] = own
    found[fragment.name] = {"count": np.array(fragment.count)}
    if last := fragment.round:
        sent = last.sent[:0] if last.is_void else last.sent
        found[fragment.name] |= {"sent": sent, "result": last.result, "done": last.done}
    return found


def check_fit(fragments: Sequence[Fragment], arrays: Arrays) -> None:
    for parameter, _, shape in (part for each in fragments for part in each.parts()):
        saved = arrays.get(parameter.name, {}).get("agreed")
        if saved is not None and saved.shape != shape:
            raise ConfigError(
                f"{parameter.name} was saved with the shape {saved.shape}, and now has {shape}"
            )


def restore(fragment: Fragment, arrays: Arrays) -> None:
    """A parameter that was not saved starts afresh from the weights that it has."""
    fragment.adopt_weights()
    for parameter, span, _ in fragment.parts():
        if "agreed" not in (own := arrays.get(parameter.name, {})):
            continue
        _with(fragment.agreed, fragment, span, own["agreed"])
        if "velocity" in own:
            fragment.velocity = _with(fragment.velocity, fragment, span, own["velocity"])
        if _RESIDUAL in own:
            fragment.residual = _with(fragment.residual, fragment, span, own[_RESIDUAL])
        parameter.weights().write(own.get(_WEIGHTS, own["agreed"]))
        moments = {k.removeprefix(OWN_MOMENTS): own[k] for k in own if k.startswith(OWN_MOMENTS)}
        if moments or _WEIGHTS in own:
            parameter.load_optimizer_state(moments)
    own = arrays.get(fragment.name, {})
    fragment.count = int(own.get("count", 0))
    if "result" in own:
        fragment.round = Round(own["sent"], own["result"], own["done"], None, not own["sent"].size)


def has_own_weights(fragments: Sequence[Fragment], arrays: Arrays) -> bool:
    parameters = (parameter for each in fragments for parameter in each.parameters)
    return all(_WEIGHTS in arrays.get(each.name, {}) for each in parameters)


def _with(flat: Values | None, fragment: Fragment, span: slice, values: Array) -> Values:
    flat = fragment.zeros() if flat is None else flat
    flat[span] = fragment.space.from_host(values.reshape(-1))
    return flat
