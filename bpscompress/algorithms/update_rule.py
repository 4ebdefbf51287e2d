"""What averaging needs to know of an optimizer: whether its momentum can move in front of the
codec, and whether error feedback should follow its learning rate."""

import re
from typing import NamedTuple

from .._errors import ConfigError

_ADAPTIVE = re.compile(
    "adam|adan|ada(belief|bound|delta|factor|grad)|ademamix|ftml|ftrl|^(fused)?lamb$|lion|muon|"
    "novograd|prodigy|ranger|rmsprop|shampoo|signum|soap|sophia|yogi",
    re.IGNORECASE,
)


class MomentumUnavailable(ConfigError):
    """The settings ask for the optimizer's momentum, and it has none to give, or none yet."""


class UpdateRule(NamedTuple):
    """How an optimizer applies one parameter's gradient. Front ends only fill this in."""

    optimizer: str  # as messages name it
    momentum: float | None = None  # that of plain SGD, which may be 0. None for any other update
    is_direct: bool = True  # nothing else, such as clipping or a second optimizer, uses the result
    is_adaptive: bool = False  # its steps have a size of their own, as Adam's do

    @classmethod
    def of_class(cls, kind: type, momentum: float | None = None) -> "UpdateRule":
        """Only an optimizer's name, or a base class's, tells its family."""
        is_adaptive = any(_ADAPTIVE.search(base.__name__) for base in kind.__mro__)
        return cls(kind.__name__, momentum, is_adaptive=is_adaptive)

    @property
    def is_sgd(self) -> bool:
        """Whether the update is linear in the gradients, which that of Adam and its kin is not."""
        return self.momentum is not None or self.optimizer.upper().startswith(("SGD", "NAG"))

    def momentum_to_take(self, name: str) -> float:
        if self.momentum:
            return self.momentum
        raise MomentumUnavailable(
            f"{name}: momentum='nesterov' takes over the momentum of SGD, but the optimizer is "
            + self.optimizer
            + " without momentum" * (self.momentum == 0)
        )

    def check_momentum(self, name: str, taken: float | None) -> None:
        if self.momentum != taken:
            raise ConfigError(
                f"{name}: the optimizer's momentum changed from {taken} to {self.momentum}, but "
                "momentum='nesterov' took it over, and it cannot change. If a scheduler cycles "
                "it, turn that off, as with cycle_momentum=False"
            )

    def follows_lr(self, momentum_is_taken: bool) -> bool:
        """Whether the update is the learning rate times the result.

        Only then are residuals rescaled as the learning rate changes. Near a learning rate of zero
        the rescaled residual is huge. An optimizer with a memory would replay it at the full
        learning rate, and clipping would drop it.
        """
        has_no_memory = self.momentum == 0 or (momentum_is_taken and self.momentum is not None)
        return has_no_memory and self.is_direct
