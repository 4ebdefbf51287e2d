"""Results that lie in the gradients, until a step applies them or the script throws them away.

Their rounds are tentative. Those that are applied are kept, and the next round takes the others
back, so that nothing of them stays in a residual or a momentum.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar
from weakref import ref

from .._errors import ConfigError
from ..algorithms import GradientAveraging
from ..compression.spec import PLAIN
from ._import import Tensor, torch
from ._parameters import TorchParameter
from ._samples import GradientCopies, ManualUpdates
from ._sharding import is_sharded, local


@dataclass(slots=True)
class _Result:
    parameter: TorchParameter
    has_state: bool
    was_zero: bool  # so that zeros do not show that it was thrown away
    tensor: ref[Tensor]
    refusal: str | None = None  # why no step may apply it
    added_to: bool = False  # by a later pass


class PendingResults:
    steps: ClassVar[int] = 0  # of all optimizers in this process

    def __init__(self, averaging: GradientAveraging) -> None:
        self._averaging = averaging
        self._results: dict[Tensor, _Result] = {}
        self._steps_at: dict[Tensor, int] = {}  # of each one's last exchange
        self._stepped: set[Tensor] = set()  # those whose last result an optimizer has applied
        self._updates, self._copies = ManualUpdates(), GradientCopies()
        averaging.group.registry.before_saving.add(self.look_at_weights)

    def __contains__(self, param: Tensor) -> bool:
        return param in self._results

    @property
    def has_state(self) -> bool:
        return any(result.has_state for result in self._results.values())

    @property
    def all_unset(self) -> bool:
        """Whether there are results, and the script has set all their gradients to None."""
        return bool(self._results) and all(param.grad is None for param in self._results)

    def add(self, parameter: TorchParameter, result: Tensor, is_own: bool) -> None:
        """A gradient that `is_own` has stayed with this worker."""
        param, spec = parameter.tensor, PLAIN if is_own else self._averaging.spec_of(parameter)
        was_zero = not spec.preserves_nonzero and is_zero(result)
        refusal = self._results[param].refusal if param in self._results else None
        has_state = spec.ef or spec.mu is not None
        self._results[param] = _Result(parameter, has_state, was_zero, ref(result), refusal)
        same_step, self._steps_at[param] = self._is_same_step(param), PendingResults.steps
        if has_state:
            self._copies.note(param, result, same_step)
        if param not in self._stepped and (spec.lossy or spec.mu is not None):
            self._updates.watch(param, result)

    def is_still_in_grad(self, param: Tensor, trust_zeros: bool = False) -> bool:
        """Whether the gradient still holds a result. If it was zeroed, the result is dropped."""
        if param not in self._results:
            return False
        self.look_at_weights()
        self._updates.forget()
        if (result := self._results.get(param)) is None:
            return False
        if param.grad is None or ((trust_zeros or not result.was_zero) and is_zero(param.grad)):
            self._forget(param)
        return param in self._results

    def arriving(self, param: Tensor) -> None:
        """A pass is about to add to the gradient."""
        if self.is_still_in_grad(param):
            self._results[param].added_to = True

    def is_just_a_result(self, param: Tensor) -> bool:
        return param in self._results and not self._results[param].added_to

    def replaced(self) -> list[Tensor]:
        """Those whose gradient is now another tensor than the result."""
        pairs = self._results.items()
        return [p for p, result in pairs if p.grad is not None and p.grad is not result.tensor()]

    def drop(self, params: Iterable[Tensor]) -> None:
        self.look_at_weights()
        for param in self._results.keys() & params:
            self._forget(param)

    def refuse(self, param: Tensor, reason: str) -> None:
        """A pass has spoilt this result. If another optimizer has stepped since the exchange, the
        pass was probably for that one, so the error waits to see whether the result is applied."""
        if self._is_same_step(param):
            raise ConfigError(reason)
        self._results[param].refusal = reason

    def build_on(self, param: Tensor) -> None:
        """The next round's input includes this result, so the two stand or fall together."""
        self._averaging.extend(self._results[param].parameter)

    def apply(self, params: Iterable[Tensor]) -> None:
        """An optimizer is about to update these with their gradients."""
        params = list(params)
        self._stepped.update(params)
        self._updates.stepped(params)
        applied = []
        for param in params:
            self._copies.applying(param)
            if (result := self._results.get(param)) is None or param.grad is None:
                continue
            can_tell = (result.has_state or result.refusal) and not result.was_zero
            if not (can_tell and is_zero(param.grad)):
                if result.refusal:
                    raise ConfigError(result.refusal)
                applied.append(param)
        self.keep(applied)
        for param in params:
            self._results.pop(param, None)

    def keep(self, params: Iterable[Tensor]) -> None:
        results = [self._results.pop(param, None) for param in params]
        self._averaging.keep(result.parameter for result in results if result)

    def look_at_weights(self) -> None:
        self.keep(self._updates.take_updated())

    def _is_same_step(self, param: Tensor) -> bool:
        """Whether no optimizer has stepped since its last exchange."""
        return self._steps_at.get(param) == PendingResults.steps

    def _forget(self, param: Tensor) -> None:
        if self._copies.are_added_back and self._is_same_step(param):
            self.build_on(param)
        del self._results[param]
        self._updates.forget(param)
        self._stepped.discard(param)


def is_zero(tensor: Tensor) -> bool:
    """Reads little of a tensor that is not."""
    tensor = local(tensor) if is_sharded(tensor) else tensor
    if tensor.layout != torch.strided:
        return not tensor.to_dense().any()
    if not tensor.is_contiguous():
        return not tensor.any()
    in_numpy = tensor.is_cpu and tensor.dtype == torch.float32 and not tensor.requires_grad
    flat = (tensor.numpy() if in_numpy else tensor).reshape(-1)  # NumPy's calls cost less
    start, stop, size = 0, 1024, tensor.numel()
    while start < size:
        if flat[start:stop].any():
            return False
        start, stop = stop, 8 * stop
    return True
