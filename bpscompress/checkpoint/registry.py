"""A worker's one registry of state, which every way of saving draws on.

State is kept by name. The engine holds the residuals and momenta of the names that are compressed.
Algorithms keep whatever else they must remember here, as arrays, or register as a `Holder`.
"""

from collections.abc import Callable, Mapping
from typing import Protocol
from weakref import WeakMethod, WeakValueDictionary

import numpy as np

from .._errors import ConfigError
from ..compression.partition import Array
from ..exchange.engine import Engine
from . import worker_state
from .arrays import Arrays

StateDict = dict[str, Array]

KEY = "compression_state"


class Hooks:
    """Methods to call, for as long as their objects live."""

    def __init__(self) -> None:
        self._methods: list[WeakMethod[Callable[[], None]]] = []

    def add(self, method: Callable[[], None]) -> None:
        self._methods = [*(each for each in self._methods if each()), WeakMethod(method)]

    def run(self) -> None:
        for method in filter(None, [each() for each in self._methods]):
            method()


class Holder(Protocol):
    """Keeps its state in a form of its own, such as in a model, and hands it over for saving."""

    def arrays_to_save(self, finish_calls: bool) -> Arrays:
        """They may be views. Without `finish_calls` it must not wait for other workers, and they
        are read only after the calls that all workers have made have ended."""

    def before_load(self, finish_calls: bool) -> None: ...

    def after_load(self) -> None:
        """Its new state is in `Registry.arrays_under`."""


class Registry:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.before_saving = Hooks()  # front ends keep the tentative rounds that were applied
        self.before_loading = Hooks()  # front ends declare their tensors as they are now
        self.holders: WeakValueDictionary[str, Holder] = WeakValueDictionary()  # by label
        self._arrays: Arrays = {}
        self._checkpointed: set[str] = set()  # loaded by `load_state`, and not used since

    def arrays_of(self, name: str) -> StateDict:
        """What is kept under that name, to be read and changed in place. Loading replaces it, so
        ask for it each time. It may be loaded before its owner exists, and it outlives the owner.

        An array of floats whose key begins with "own_" belongs to this worker alone. In a job of
        another size, every worker gets the mean of those, and rank 0's other arrays.
        """
        self._checkpointed.discard(name)
        return self._arrays.setdefault(name, {})

    def has_arrays(self, name: str) -> bool:
        return bool(self._arrays.get(name))

    def arrays(self) -> Arrays:
        own = {name: _on_host(arrays) for name, arrays in self._arrays.copy().items() if arrays}
        return own | self._held("", finish_calls=False)

    def arrays_under(self, label: str) -> Arrays:
        return {name: x for name, x in self._arrays.items() if x and _is_under(name, label)}

    def drop_arrays(self, label: str) -> None:
        for name in self.arrays_under(label):
            self._checkpointed.discard(name)
            del self._arrays[name]

    def holders_under(self, label: str) -> list[Holder]:
        return [each for name, each in self.holders.items() if _is_under(name, label)]

    def replace_arrays(self, arrays: Arrays) -> None:
        self._arrays, self._checkpointed = arrays, set(arrays)

    def save(self, names: Mapping[str, str], held: Arrays | None = None) -> Array | None:
        """A copy of these names' state, as an array of bytes, or None if they have none.

        `names` has each one under a key that will mean the same tensor to whoever loads it.
        """
        found = self._arrays | (held or {})
        arrays = {key: _on_host(found[name]) for key, name in names.items() if found.get(name)}
        return worker_state.save(self.engine, names, arrays)

    def load(self, names: Mapping[str, str], saved: Array | None) -> None:
        """Replaces these names' state with what `save` gave.

        From another worker's, this takes all but the residuals, which would then count twice.
        State that `load_state` has just brought stays, since it is whole.
        """
        arrays = worker_state.load(self.engine, names, saved)
        for key, name in names.items():
            if name not in self._checkpointed:
                self._arrays[name] = arrays.get(key, {})

    def state_dict(self, label: str = "") -> StateDict:
        """The state of the label, and of all names under it. With no label, that is everything."""
        self.before_saving.run()
        held = self._held(label, finish_calls=True)
        saved = self.save(self._names_under(label) | {x.removeprefix(label): x for x in held}, held)
        return {} if saved is None else {KEY: saved}

    def load_state_dict(self, state_dict: StateDict, label: str = "") -> None:
        if not isinstance(state_dict, Mapping) or state_dict.keys() - {KEY}:
            raise ConfigError("load_state_dict() expects what state_dict() returned")
        self.before_saving.run()
        self.before_loading.run()
        saved = state_dict.get(KEY)
        keys = () if saved is None else worker_state.keys_in(saved)
        found = {key: label + key for key in keys}
        own = {key: x for key, x in found.items() if self.engine.rank in self.engine.members(x)}
        for holder in (holders := self.holders_under(label)):
            holder.before_load(finish_calls=True)
        self.load(self._names_under(label) | own, saved)
        for holder in holders:
            holder.after_load()

    def _held(self, label: str, finish_calls: bool) -> Arrays:
        parts = (each.arrays_to_save(finish_calls) for each in self.holders_under(label))
        return {name: arrays for part in parts for name, arrays in part.items()}

    def _names_under(self, label: str) -> dict[str, str]:
        names = sorted({*self.engine.catalog.names(), *self._arrays})
        return {name.removeprefix(label): name for name in names if _is_under(name, label)}


def _on_host(arrays: StateDict) -> StateDict:
    """An algorithm may keep whatever NumPy can convert, such as a tensor on a GPU."""
    return {key: np.asarray(value) for key, value in arrays.items()}


def _is_under(name: str, label: str) -> bool:
    return not label or f"{name}/".startswith(f"{label}/")
