"""PowerSGD: two thin factors travel in place of each matrix.

See Vogels, Karimireddy and Jaggi, "PowerSGD" (NeurIPS 2019).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, compress
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np

from .._errors import ConfigError
from ..checkpoint.registry import StateDict
from ..compression.partition import Array
from ..compression.spec import Spec
from ..compression.state import TentativeRound
from ..runtime.group import Group
from ..runtime.handle import Handle
from .base import Parameter, Tensor
from .space import Space, Values

_RESIDUAL = "own_residual"
# The workers' residuals have large parts that cancel in their sum. This number cancels likewise, so
# it shows when only some of them have been loaded.
_BALANCE = "own_balance"
_FACTOR_BITS = 21  # so that 1,024 products add up exactly in float64


@dataclass
class _Matrix:
    """One gradient on its way."""

    parameter: Parameter
    gradient: Tensor
    total: Values  # the gradient plus the residual
    residual: Values | None
    balance: float
    q: Array
    after: float
    keeps_residual: bool
    tentative: bool


@dataclass
class _Tried:
    """The state after a round that may yet be taken back."""

    trial: TentativeRound
    kept: StateDict  # the registry's, which it is to replace
    state: StateDict


class LowRank:
    """Approximates each matrix M as P Q^T, by one step of power iteration from the last Q.

    The factors of all matrices travel together, in two round trips.
    """

    def __init__(self, group: Group, label: str) -> None:
        self._group, self._label = group, label
        self._started: dict[Parameter, _Matrix] = {}
        self._tried: WeakKeyDictionary[Parameter, _Tried] = WeakKeyDictionary()

    def start(
        self,
        parameter: Parameter,
        gradient: Tensor,
        spec: Spec,
        scales: tuple[float, float],
        tentative: bool,
    ) -> None:
        """`finish` leaves the second scale times the average of the first times the gradient."""
        space, state, (before, after) = gradient.space, self._state(parameter), scales
        values = space.read(gradient)
        total = space.cast(values, space.xp.float32).reshape(len(values), -1) * before
        residual = space.restored(state[_RESIDUAL]) if spec.ef and _RESIDUAL in state else None
        if residual is not None:
            if residual.shape != total.shape:
                raise ConfigError(f"{parameter.name}: the state that was loaded has another shape")
            total += residual
        shape = total.shape[1], cast(int, dict(spec.own)["rank"])
        if np.shape(q := state.get("q", np.empty(0))) != shape:  # the same on all workers
            q = np.random.default_rng(0).standard_normal(shape, np.float32)
        balance = float(state.get(_BALANCE, 0))
        self._started[parameter] = _Matrix(
            parameter, gradient, total, residual, balance, q, after, spec.ef, tentative
        )

    @np.errstate(all="ignore")
    def finish(self) -> None:
        """All workers must have started the same parameters."""
        matrices, self._started = sorted(self._started.values(), key=_name_of), {}
        if not matrices:
            return
        balances = np.array([each.balance for each in matrices])
        *ps, balances = self._average("p", [*map(_own_p, matrices), balances], matrices)
        if unbalanced := [*compress(matrices, abs(balances) > 0.1 / self._group.size)]:
            for matrix in (each for each in unbalanced if each.residual is not None):
                matrix.total -= matrix.residual
            ps = self._average("p", [*map(_own_p, matrices)])
        ps = [*map(_orthonormal, ps)]
        qs = [_times(each, each.total.T, p) for each, p in zip(matrices, ps, strict=True)]
        for matrix, p, q in zip(matrices, ps, self._average("q", qs), strict=True):
            self._conclude(matrix, p, q)

    def abandon(self) -> None:
        self._started = {}

    def _state(self, parameter: Parameter) -> StateDict:
        kept = self._group.registry.arrays_of(self._group.full_name(parameter.name))
        tried = self._tried.pop(parameter, None)
        return tried.state if tried and tried.trial.extended and tried.kept is kept else kept

    def _average(
        self, which: str, factors: Sequence[Array], stands_for: Sequence[_Matrix] = ()
    ) -> list[Array]:
        flat = np.concatenate([factor.reshape(-1).astype(np.float32) for factor in factors])
        engine, name = self._group.engine, self._group.full_name(f"{self._label}/{which}()")
        operation = engine.sum(name, (flat.dtype, flat.shape), True, announce=False)
        operation.stands_for = sum(map(_bytes_of, stands_for))
        parts = np.split(
            Handle(engine, operation, flat).wait(), [*accumulate(map(np.size, factors))]
        )
        return [part.reshape(x.shape) for part, x in zip(parts, factors, strict=False)]

    def _conclude(self, matrix: _Matrix, p: Array, q: Array) -> None:
        space, name = matrix.gradient.space, self._group.full_name(matrix.parameter.name)
        result = _exact_product(space, p, q)
        state, kept = {}, self._group.registry.arrays_of(name)
        if np.isfinite(q).all():  # or else the next step starts from the old state
            lengths = np.sqrt(np.square(q, dtype=np.float64).sum(0))
            state["q"] = np.where(lengths > 0, q / lengths, matrix.q).astype(np.float32)
            if matrix.keeps_residual:
                matrix.total -= result
                state[_RESIDUAL] = space.stored(matrix.total)
                state[_BALANCE] = np.array(self._group.rank - (self._group.size - 1) / 2)
        if matrix.tentative:
            trial = self._group.engine.try_round(name, partial(kept.update, state))
            self._tried[matrix.parameter] = _Tried(trial, kept, state or kept)
        else:
            kept.update(state)
        result *= matrix.after
        space.write(matrix.gradient, result.reshape(matrix.gradient.metadata[1]))


def _name_of(matrix: _Matrix) -> str:
    return matrix.parameter.name


def _own_p(matrix: _Matrix) -> Array:
    return _times(matrix, matrix.total, matrix.q)


def _times(matrix: _Matrix, values: Values, factor: Array) -> Array:
    space = matrix.gradient.space
    return space.to_host(values @ space.from_host(factor))


def _bytes_of(matrix: _Matrix) -> int:
    return int(matrix.gradient.metadata[0].itemsize * len(matrix.total) * len(matrix.q))


def _orthonormal(p: Array) -> Array:
    """By Gram and Schmidt, since LAPACK's bits differ between hosts. A column that depends on the
    earlier ones becomes zero."""
    columns = np.array(p.T, np.float64, order="C")
    least = 1e-9 * np.sqrt(np.square(columns).sum(1))
    for index, column in enumerate(columns):
        length = np.sqrt(np.square(column).sum())
        column *= 0 if length <= least[index] else 1 / length
        later = columns[index + 1 :]
        later -= (later * column).sum(1, keepdims=True) * column
    return np.ascontiguousarray(columns.T, np.float32)


def _exact_product(space: Space, p: Array, q: Array) -> Values:
    """P Q^T. Each row is first rounded to a grid on which no sum rounds, so that every host and
    every GPU gets the same bits, in whatever order it adds."""
    left, right = (space.from_host(_on_a_grid(factor)) for factor in (p, q))
    return space.cast(left @ right.T, space.xp.float32)


def _on_a_grid(factor: Array) -> Array:
    shifts = _FACTOR_BITS - np.frexp(np.abs(factor).max(1, keepdims=True))[1]
    rounded: Array = np.ldexp(np.rint(np.ldexp(factor.astype(np.float64), shifts)), -shifts)
    return rounded
