"""Tells, from samples, when a script uses an exchanged gradient in a way that no hook reports."""

from collections.abc import Iterable
from typing import NamedTuple

from ._import import Tensor, torch
from ._sharding import local

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLE = 16384
_ALIGNED = 0.7  # the cosine from which one change counts as following another
_CHANGES_IN_A_ROW = 3


class _Watched(NamedTuple):
    fingerprint: tuple[int, ...]
    weights: Tensor  # these two are samples
    result: Tensor


class ManualUpdates:
    """Weights that the script updates without an optimizer.

    Loading, clamping and perturbing change weights too. So the first change counts only if it goes
    down the gradient, or if it keeps happening with no optimizer's step between.
    """

    def __init__(self) -> None:
        self._watched: dict[Tensor, _Watched] = {}
        self._changes = 0

    def watch(self, param: Tensor, result: Tensor) -> None:
        self._watched[param] = _Watched(fingerprint(param), _sample(param), _sample(result))

    def stepped(self, params: Iterable[Tensor]) -> None:
        if [param for param in params if self._watched.pop(param, None)]:
            self._changes = 0

    def forget(self, param: Tensor | None = None) -> None:
        """That parameter, or all of them."""
        if param is None:
            self._watched.clear()
        else:
            self._watched.pop(param, None)

    def take_updated(self) -> list[Tensor]:
        watched = self._watched
        if all(fingerprint(param) == then.fingerprint for param, then in watched.items()):
            return []
        self._watched = {}
        moves = torch.cat([(then.weights - _sample(x)).cpu() for x, then in watched.items()])
        results = torch.cat([then.result.cpu() for then in watched.values()])
        self._changes += _CHANGES_IN_A_ROW if _cosine(moves, results) > _ALIGNED else 1
        return list(watched) if self._changes >= _CHANGES_IN_A_ROW else []


class GradientCopies:
    """Gradients that the script copies, zeroes and later adds back, as multi-task training does.
    The largest parameter stands for all."""

    def __init__(self) -> None:
        self.are_added_back = False
        self._param: Tensor | None = None
        self._results: list[Tensor] = []  # samples of the last two, since any optimizer's step

    def note(self, param: Tensor, result: Tensor, same_step: bool) -> None:
        if self._param is None or param.numel() > self._param.numel():
            self._param, self._results = param, []
        if param is self._param and not self.are_added_back:
            self._results = [*self._results[-1:] * same_step, _sample(result)]

    def applying(self, param: Tensor) -> None:
        if param.grad is not None and len(self._results) == 2 and id(param) == id(self._param):
            (earlier, last), self._results = self._results, []
            used = _sample(param.grad)
            added, earlier = _apart_from(used, last), _apart_from(earlier, last)
            if added.norm() > 0.02 * used.norm():  # more than rounding
                self.are_added_back = _cosine(added, earlier) > _ALIGNED / 2


def fingerprint(tensor: Tensor) -> tuple[int, ...]:
    """The sum of its bits shows a sparse change, and a few of them a dense one that cancels."""
    real = _real(tensor).reshape(-1)
    bits = real.view(_INTEGERS[real.element_size()])
    return int(bits.sum(dtype=bits.dtype)), *bits[:: len(bits) // 16 + 1].tolist()


def _real(tensor: Tensor) -> Tensor:
    tensor = local(tensor).to_dense()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _sample(tensor: Tensor) -> Tensor:
    """In logical order. Flattening would copy all of a tensor that has another layout."""
    real = _real(tensor)
    places = torch.arange(0, real.numel(), real.numel() // _SAMPLE | 1, device=real.device)
    return real.take(places).float()


def _cosine(a: Tensor, b: Tensor) -> float:
    """NaN, which exceeds nothing, if either is zero."""
    return float((a / a.norm()) @ (b / b.norm()))


def _apart_from(a: Tensor, b: Tensor) -> Tensor:
    return a - b * ((a @ b) / (b @ b)).nan_to_num()
