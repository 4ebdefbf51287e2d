"""What a script must keep when its workers change."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from ..._errors import ConfigError
from ...algorithms.replicas import make_equal
from ...runtime.default import default_job
from .._import import Optimizer, Tensor, torch, uncompiled
from .._optimizer_parcels import as_bytes, from_bytes
from .._owners import owners_of
from .._replicas import broadcast_optimizer_state
from .._tensors import TorchTensor


class TorchState:
    """Holds all that training needs to go on from, as attributes with the names that it was given.

    Args:
        model: The model.
        optimizer: Its `DistributedOptimizer`.
        **kwargs: Further models and optimizers, objects that have a `state_dict`, such as a
            scheduler or an `ElasticSampler`, and plain values, such as the epoch.

    Example:
        >>> state = bps.elastic.TorchState(model, optimizer, epoch=0)
        >>> state.epoch += 1
        >>> state.commit()
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        if taken := [name for name in kwargs if name.startswith("_") or hasattr(TorchState, name)]:
            raise ConfigError(f"TorchState has its own use for the name {taken[0]!r}")
        self._names = ["model", "optimizer", *kwargs]
        self._callbacks: list[Callable[[], object]] = []
        self._after_save: Callable[[], None] = lambda: None
        self._vote: Callable[[], None] = lambda: None
        self.model, self.optimizer = model, optimizer
        vars(self).update(kwargs)
        self.save()

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Has these called whenever the workers have changed, as to adjust the learning rate."""
        self._callbacks += callbacks

    def commit(self) -> None:
        """Calls `save`, and then `check_host_updates`. All workers call this between two steps."""
        self.save()
        self.check_host_updates()

    @uncompiled
    def check_host_updates(self) -> None:
        """Lets workers join and leave here. If any do, the function under `run` starts again,
        with the state as it is now. It takes one round trip."""
        self._vote()

    @uncompiled
    def save(self) -> None:
        """Keeps a copy in memory, to go back to if the server is lost."""
        self._saved = {name: copy.deepcopy(self._read(name)) for name in self._names}
        self._after_save()

    @uncompiled
    def restore(self) -> None:
        """Goes back to that copy."""
        for optimizer in self._of_kind(Optimizer).values():
            for gradients in owners_of(optimizer):
                gradients.abandon_step()
        for name, saved in self._saved.items():
            self._write(name, copy.deepcopy(saved))

    @uncompiled
    def sync(self) -> None:
        """Gives every worker the state of rank 0."""
        tensors = {name: TorchTensor(name, x) for name, x in self._tensors().items()}
        make_equal(default_job(), "elastic", tensors)
        for optimizer in self._of_kind(Optimizer).values():
            broadcast_optimizer_state(optimizer)
        self._share_small_values()

    def _of_kind(self, kind: type) -> dict[str, Any]:
        return {name: x for name in self._names if isinstance(x := getattr(self, name), kind)}

    def _tensors(self) -> dict[str, Tensor]:
        models = self._of_kind(torch.nn.Module).items()
        found = (each.state_dict(prefix=f"elastic/{name}.") for name, each in models)
        return {key: x for each in found for key, x in each.items() if isinstance(x, Tensor)}

    def _small_values(self) -> bytes:
        large = self._of_kind(torch.nn.Module) | self._of_kind(Optimizer)
        return as_bytes({name: self._read(name) for name in self._names if name not in large})

    def _write_small_values(self, data: bytes) -> None:
        for name, value in from_bytes(data, default_job().engine.trusts_peers).items():
            self._write(name, value)

    def _share_small_values(self) -> None:
        job = default_job()
        own = self._small_values() if job.rank == 0 else None
        self._write_small_values(job.broadcast_object(own, 0, "elastic/values()"))

    def _read(self, name: str) -> object:
        value = getattr(self, name)
        return value.state_dict() if hasattr(value, "load_state_dict") else value

    def _write(self, name: str, saved: object) -> None:
        if hasattr(value := getattr(self, name), "load_state_dict"):
            value.load_state_dict(saved)
        else:
            setattr(self, name, saved)
