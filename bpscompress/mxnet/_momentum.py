"""What the exchange needs from an optimizer: its momentum, its next learning rates, and an update
without the momentum that was applied in front of the codec."""

from collections.abc import Mapping, Sequence

from ..algorithms import UpdateRule
from . import _compat
from ._import import mx
from ._types import Index, NDArray, Optimizer


def update_rule(optimizer: Optimizer) -> UpdateRule:
    is_sgd = any(_compat.updates_as(optimizer, x) for x in (mx.optimizer.SGD, mx.optimizer.NAG))
    momentum = float(getattr(optimizer, "momentum", 0)) if is_sgd else None
    return UpdateRule.of_class(type(optimizer), momentum)


def next_lrs(optimizer: Optimizer, indices: Sequence[Index]) -> list[float]:
    """The learning rate of each coming update."""
    counts, first = _compat.update_counts(optimizer), optimizer.begin_num_update
    done = optimizer.num_update
    try:
        # The optimizer counts an update before it asks its scheduler.
        optimizer.num_update = max([done, *(counts.get(index, first) + 1 for index in indices)])
        return _compat.lrs(optimizer, indices)
    finally:
        optimizer.num_update = done


def update_without_momentum(
    optimizer: Optimizer,
    index: Index,
    weight: NDArray,
    grad: NDArray,
    state: object,
    mu: float,
    rescale: float,
) -> None:
    """w -= lr * (grad + wd*w + mu*(mu*u + wd*w)), and then u = mu*u + wd*w.

    The gradient brings its momentum with it, so the optimizer's buffer `u` serves the weight decay.
    It takes in the weight after the update, not before, because MXNet's own NAG does.
    """
    lr, wd = _compat.begin_update(optimizer, index)
    decay, master = state if isinstance(state, tuple | list) else (state, weight)
    if wd:
        mx.nd.sgd_update(master, decay, out=master, lr=lr, wd=wd * (1 + mu), rescale_grad=mu * mu)
    options = {"lr": lr, "rescale_grad": rescale}
    if optimizer.clip_gradient:
        options["clip_gradient"] = optimizer.clip_gradient
    if master is weight:
        mx.nd.sgd_update(weight, grad, out=weight, **options)
    else:
        mx.nd.mp_sgd_update(weight, grad, master, out=weight, **options)
    if wd:
        mx.nd.sgd_update(decay, master, out=decay, lr=1, wd=1 - mu, rescale_grad=-wd)


class Updater(mx.optimizer.Updater):
    """Updates the parameters in `taken_momenta` as above, and others as the optimizer does."""

    def __init__(self, optimizer: Optimizer, taken_momenta: Mapping[int, float]) -> None:
        super().__init__(optimizer)
        self._taken_momenta = taken_momenta
        self.correction = 1.0  # of rescale_grad, for those parameters

    def __call__(
        self, indices: Sequence[int], grads: Sequence[NDArray], weights: Sequence[NDArray]
    ) -> None:
        others = []
        _compat.count_updates_on(self.optimizer, weights[0].context.device_id)
        for index, grad, weight in zip(indices, grads, weights, strict=True):
            if index not in self._taken_momenta:
                others.append((index, grad, weight))
                continue
            grad, weight = grad.as_nd_ndarray(), weight.as_nd_ndarray()
            if index not in self.states:
                self.states[index] = self.optimizer.create_state_multi_precision(index, weight)
            elif not self.states_synced[index]:
                self.states[index] = self.sync_state_context(self.states[index], weight.context)
            self.states_synced[index] = True
            state, mu = self.states[index], self._taken_momenta[index]
            rescale = self.optimizer.rescale_grad * self.correction
            update_without_momentum(self.optimizer, index, weight, grad, state, mu, rescale)
        if others:
            super().__call__(*zip(*others, strict=True))
