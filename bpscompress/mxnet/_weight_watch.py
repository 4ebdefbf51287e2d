"""After `allreduce_grads`, a script may apply the results by itself or throw them away. Only the
weights can tell which it did, and so whether their tentative rounds are to be kept."""

from collections.abc import Iterable, Mapping

from ..algorithms.base import anywhere
from ..runtime.group import Group
from ._import import mx
from ._types import GluonParameter, NDArray


class WeightWatch:
    def __init__(self, group: Group, params: Mapping[str, GluonParameter]) -> None:
        """`params` go by the names of their gradients."""
        self._group, self._params = group, params
        self._resumes = group.engine.resumes  # no round outlasts its job
        with mx.autograd.pause():
            self._copies = {name: _weight(param).copy() for name, param in params.items()}

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._copies.pop(name, None)

    def keep_changed_here(self) -> None:
        """As far as this worker can tell alone."""
        if self._resumes == self._group.engine.resumes:
            self._group.engine.keep([*filter(self._has_changed, self._copies)])

    def keep_changed_anywhere(self, label: str) -> None:
        """All workers decide alike, since a round is taken back on all or on none."""
        if self._copies and self._resumes == self._group.engine.resumes:
            (changed,) = anywhere(self._group, label, map(self._has_changed, self._copies))
            pairs = zip(self._copies, changed, strict=True)
            self._group.engine.keep(name for name, has_changed in pairs if has_changed)
        self._copies = {}

    def _has_changed(self, name: str) -> bool:
        then, now = self._copies[name], _weight(self._params[name])
        if not then.size:
            return False
        with mx.autograd.pause():  # the net may have been cast or moved since
            now = now.as_in_context(then.context).astype(then.dtype, copy=False)
            return bool(mx.nd.not_equal(now, then).max().asscalar())


def _weight(param: GluonParameter) -> NDArray:
    return param.list_data()[0].as_nd_ndarray()
