"""A model's parameters as algorithms see them, each with its settings and its optimizer's rule."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .. import algorithms
from .._errors import ConfigError
from ..algorithms import MomentumUnavailable, Parameter, UpdateRule
from ..compression.parse import Params, layered
from ..compression.partition import Array
from ..compression.spec import Spec
from ..frontend import reservations
from ..frontend.options import spec_for
from ..runtime.job import Job
from . import _compat, _sgd
from ._import import Optimizer, Tensor, torch
from ._sharding import local
from ._tensors import TorchTensor, checked


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return list(dict.fromkeys(p for group in optimizer.param_groups for p in group["params"]))


def check_optimizer(optimizer: object) -> None:
    if type(optimizer).__module__.startswith("deepspeed.runtime"):
        raise ConfigError("DeepSpeed is not supported; shard the model with FSDP2, and pass group=")
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")


def check_shape(name: str, tensor: Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ConfigError(f"{name} has no shape yet; run one forward pass first")


def trained_bytes(params: Iterable[Tensor]) -> list[int]:
    shaped = [param for param in params if not torch.nn.parameter.is_lazy(param)]
    trained = [param for param in shaped if param.requires_grad] or shaped
    return [each.numel() * each.element_size() for each in map(local, trained)]


class OptimizerView:
    """What a model's parameters have in common. `get` returns their optimizer, if there is one."""

    def __init__(self, get: Callable[[], Optimizer | None], settings: Params) -> None:
        self.get, self.settings, self.is_sgd = get, settings, _sgd.is_sgd(get())
        self.taken_momenta: dict[Tensor, float] = {}  # those that went in front of the codec


class TorchParameter(Parameter):
    def __init__(self, name: str, tensor: Tensor, optimizer: OptimizerView) -> None:
        check_shape(name, tensor)
        self.tensor = checked(name, tensor, may_be_sharded=True)
        self.name, self._optimizer = name, optimizer
        self.param_group: Mapping[str, Any] | None = None
        self.group_settings: Params = None  # these outlast the loading of a group that has none
        self.is_shared = False  # another optimizer steps with this gradient too

    def weights(self) -> TorchTensor:
        return TorchTensor(self.name, self.tensor)

    def gradient(self) -> TorchTensor:
        if self.tensor.grad is None:
            self.tensor.grad = torch.zeros_like(self.tensor)
        return TorchTensor(self.name, self.tensor.grad)

    def compression(self) -> Spec:
        keys = layered(self.name, self._optimizer.settings, self.group_settings)
        spec = spec_for(self.name, keys, self.tensor, self.update_rule())
        # Each of a shared parameter's optimizers keeps its own momentum.
        return replace(spec, mu=None) if self.is_shared and self.param_group else spec

    def compression_so_far(self) -> Spec | None:
        """None where it is too early to tell: a schedule may have yet to set the optimizer up."""
        try:
            return self.compression()
        except MomentumUnavailable:
            group, is_sgd = self.param_group, self._optimizer.is_sgd
            if not self.tensor.requires_grad or (is_sgd and group and not group["lr"]):
                return None
            raise

    def update_rule(self) -> UpdateRule | None:
        if (group := self.param_group) is None:
            return None
        if not self._optimizer.is_sgd:
            return UpdateRule.of_class(type(self._optimizer.get()))
        if group["momentum"] and group["dampening"]:
            return UpdateRule("SGD with dampening")
        return UpdateRule("SGD", float(group["momentum"]), not self.is_shared)

    def lr(self) -> float | None:
        return float(self.param_group["lr"]) if self.param_group else None

    def optimizer_state(self) -> dict[str, algorithms.Tensor]:
        """Quantized moments mean nothing without all their parts, so those are left out."""
        optimizer = self._optimizer.get()
        state = optimizer.state.get(self.tensor, {}) if optimizer else {}
        tensors = {str(key): x for key, x in state.items() if isinstance(x, Tensor)}
        if not all(x.is_floating_point() and x.layout == torch.strided for x in tensors.values()):
            return {}
        return {key: TorchTensor(self.name, x) for key, x in tensors.items()}

    def load_optimizer_state(self, saved: Mapping[str, Array]) -> None:
        """The optimizer may have loaded another worker's state, which has used other parameters."""
        if (optimizer := self._optimizer.get()) is None:
            return
        if not saved and self.optimizer_state():
            del optimizer.state[self.tensor]
        elif saved and not optimizer.state.get(self.tensor):
            like: dict[str, Tensor] = next(
                (x for x in optimizer.state.values() if x.keys() == saved.keys()), {}
            )
            optimizer.state[self.tensor] = {
                key: torch.empty_like(self.tensor)
                if saved[key].shape == local(self.tensor).shape and x.ndim
                else x.new_empty(saved[key].shape)
                for key, x in like.items()
            }
        super().load_optimizer_state(saved)

    def give_up_momentum(self, momentum: float) -> None:
        self._optimizer.taken_momenta[self.tensor] = momentum
        if optimizer := self._optimizer.get():
            _compat.make_scaler_unscale(optimizer)  # these gradients never reach a fused step


def find_groups(optimizer: Optimizer | None, parameters: Mapping[Tensor, TorchParameter]) -> None:
    """Loading a state dict replaces the groups, so this is done before each exchange."""
    for group in optimizer.param_groups if optimizer else ():
        for parameter in filter(None, map(parameters.get, group["params"])):
            parameter.param_group = group
            parameter.group_settings = group.get("compression_params", parameter.group_settings)


def name_in_job(
    job: Job, named: Sequence[tuple[str, Tensor]], optimizer: OptimizerView, label: str = ""
) -> tuple[reservations.Reservation, dict[Tensor, TorchParameter]]:
    """Gives the parameters names that begin with the label, or else with a number for the model."""
    parameters = {param: TorchParameter(name, param, optimizer) for name, param in named}
    find_groups(optimizer.get(), parameters)
    for parameter in parameters.values():
        parameter.compression_so_far()  # bad settings fail before a number is used up
    identity = "torch", *(name for name, _ in named)
    reservation = reservations.reserve(
        job, identity, lambda: label or str(job.engine.next_number("wrapper"))
    )
    for parameter in parameters.values():
        parameter.name = f"{reservation.names}/{parameter.name}"
    return reservation, parameters
