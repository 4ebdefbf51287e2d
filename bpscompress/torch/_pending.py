"""Results that lie in the gradients, until a step applies them or the script throws them away.

Their rounds are tentative. Those that are applied are kept, and the next round takes the others
back, so that nothing of them stays in a residual or a momentum.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakMethod

from .._errors import ConfigError
from ..compression.spec import Spec
from ..exchange.job import Job
from ._import import Tensor, torch

# These give a result of zeros only when there is nothing to send.
_NEVER_MISS = ("none", "onebit", "quantize", "topk")
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(slots=True)
class _Result:
    name: str
    has_state: bool
    was_zero: bool  # so that zeros do not show that it was thrown away
    refusal: str | None = None  # why no step may apply it


class Pending:
    steps: ClassVar[int] = 0  # of all optimizers in this process

    def __init__(self, job: Job) -> None:
        self._job = job
        self._results: dict[Tensor, _Result] = {}
        self._steps_at_exchange = 0
        # A script may also update the weights by hand. For those whose last result no optimizer
        # has applied, only a change in the weights themselves can show that.
        self._stepped: set[Tensor] = set()
        self._unstepped: dict[Tensor, Any] = {}
        job.before_saving.append(WeakMethod(self.look_at_weights))

    def __contains__(self, param: Tensor) -> bool:
        return param in self._results

    @property
    def has_state(self) -> bool:
        return any(result.has_state for result in self._results.values())

    @property
    def all_unset(self) -> bool:
        """Whether there are results, and the script has set all their gradients to None."""
        return bool(self._results) and all(param.grad is None for param in self._results)

    def add(self, param: Tensor, name: str, spec: Spec, result: Tensor) -> None:
        was_zero = spec.compressor not in _NEVER_MISS and is_zero(result)
        refusal = self._results[param].refusal if param in self._results else None
        self._results[param] = _Result(name, spec.ef or spec.mu is not None, was_zero, refusal)
        self._steps_at_exchange = Pending.steps
        if param not in self._stepped and (spec.lossy or spec.mu is not None):
            self._unstepped[param] = fingerprint(param)

    def is_held(self, param: Tensor, trust_zeros: bool = False) -> bool:
        """Whether the gradient still holds a result. If it was zeroed, the result is dropped."""
        if param not in self._results:
            return False
        self.look_at_weights()
        self._unstepped.clear()
        if (result := self._results.get(param)) is None:
            return False
        if param.grad is None or ((trust_zeros or not result.was_zero) and is_zero(param.grad)):
            self._forget(param)
        return param in self._results

    def drop(self, params: Iterable[Tensor]) -> None:
        self.look_at_weights()
        for param in self._results.keys() & params:
            self._forget(param)

    def refuse(self, param: Tensor, reason: str) -> None:
        """A pass has spoilt this result. If another optimizer has stepped since the exchange, the
        pass was probably for that one, so the error waits to see whether the result is applied."""
        if Pending.steps == self._steps_at_exchange:
            raise ConfigError(reason)
        self._results[param].refusal = reason

    def build_on(self, param: Tensor) -> None:
        """The next round's input includes this result, so the two stand or fall together."""
        self._job.extend(self._results[param].name)

    def apply(self, params: Iterable[Tensor]) -> None:
        """An optimizer is about to update these with their gradients."""
        params = list(params)
        self._stepped.update(params)
        applied = []
        for param in params:
            self._unstepped.pop(param, None)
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
        self._job.keep(result.name for result in results if result)

    def look_at_weights(self) -> None:
        if any(fingerprint(param) != then for param, then in self._unstepped.items()):
            self.keep(self._unstepped)
            self._unstepped.clear()

    def _forget(self, param: Tensor) -> None:
        del self._results[param]
        self._unstepped.pop(param, None)
        self._stepped.discard(param)


def is_zero(tensor: Tensor) -> bool:
    """Reads little of a tensor that is not."""
    if tensor.layout != torch.strided:
        return not tensor.to_dense().any()
    if not tensor.is_contiguous():
        return not tensor.any()
    flat, start, stop = tensor.view(-1), 0, 1024
    while start < len(flat):
        if flat[start:stop].any():
            return False
        start, stop = stop, 8 * stop
    return True


def fingerprint(tensor: Tensor) -> tuple[int, ...]:
    """The sum of its bits shows a sparse change, and a sample shows a dense one that cancels."""
    tensor = tensor.detach().to_dense()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = real.reshape(-1).view(_INTEGERS[real.element_size()])
    return int(bits.sum(dtype=bits.dtype)), *bits[:: len(bits) // 16 + 1].tolist()
