"""How one tensor is compressed: validated, frozen, and free of keys that have no effect."""

import math
import warnings
from dataclasses import dataclass, field, replace

from .._errors import ConfigError
from .built_in import BUILT_IN, CodecInfo, KernelParameters
from .codec import needs_feedback
from .dtypes import DType, is_float
from .keys import Switch, Value

# A user's codec has no keys of its own. It always gets a key for random numbers.
_USER_CODEC = CodecInfo(random=True)


def codec_info(compressor: str) -> CodecInfo:
    return BUILT_IN.get(compressor, _USER_CODEC)


@dataclass(frozen=True, slots=True)
class Spec:
    """One tensor's compression settings. `parse_spec` makes it.

    Attributes:
        compressor: The codec's name.
        own: The codec's own keys with their values, in the order of its entry in `BUILT_IN`.
        values: The type in which floats are sent, or None for the tensor's own.
        ef: Whether error feedback is on.
        server_only: Whether workers encode for themselves, and keep what the codec drops. Only the
            server then has a residual, and no tensor is too small for the codec.
        mu: The coefficient of Nesterov momentum in front of the codec, or None without it.
        seed: The seed of a codec that draws random numbers.
        min_bytes: The size below which a tensor skips the codec, or None for the job's.
        opted_out: The keys in `lacks` that the user turned off on purpose.
        exchange: What an optimizer compresses: "gradients", "updates", "auto" for whichever suits
            it, or "byteps" for gradients that the user has not opted for.
    """

    compressor: str = "none"
    own: tuple[tuple[str, Value], ...] = ()
    values: str | None = None
    ef: bool = False
    mu: float | None = None
    seed: int = 0
    server_only: bool = False
    min_bytes: int | None = None
    opted_out: frozenset[str] = field(default=frozenset(), compare=False)
    exchange: str = field(default="byteps", compare=False)

    def __str__(self) -> str:
        """The form that people read and checkpoints store. `parse_recorded` reads it back."""
        words = [
            "" if self.compressor == "none" and self.values else self.compressor,
            *(
                f"{name}=false" if name in self.opted_out else key.text(value)
                for key, (name, value) in zip(self.info.keys, self.own, strict=True)
            ),
            self.values and f"values={self.values}",
            self.ef and ("ef=server" if self.server_only else "ef=vanilla"),
            "ef" in self.opted_out and "ef=none",
            self.mu is not None and f"momentum=nesterov mu={self.mu!r}",
            self.seed and f"seed={self.seed}",
        ]
        return " ".join(str(word) for word in words if word)

    def as_settings(self) -> str:
        """A settings string that gives exactly this spec."""
        text = str(replace(self, opted_out=self.lacks))
        return text if self.min_bytes is None else f"{text} min_bytes={self.min_bytes}"

    @property
    def info(self) -> CodecInfo:
        return codec_info(self.compressor)

    @property
    def lossy(self) -> bool:
        return self.compressor != "none" or self.values is not None

    @property
    def preserves_nonzero(self) -> bool:
        """Whether a result of all zeros shows that there was nothing to send."""
        return self.info.preserves_nonzero

    @property
    def needs_feedback(self) -> bool:
        """Whether the codec drops part of a gradient for good, unless error feedback is on."""
        if self.compressor not in BUILT_IN:
            return needs_feedback(self.compressor)
        rule = self.info.needs_feedback
        return rule(**dict(self.own)) if callable(rule) else rule

    @property
    def suits_adam(self) -> bool:
        return self.info.suits_adam or not self.needs_feedback

    @property
    def suits_updates(self) -> bool:
        """Whether it can compress an optimizer's updates, which must arrive whole in the end."""
        return self.mu is None and self.info.has_kernel and not self.lacks

    @property
    def lacks(self) -> frozenset[str]:
        """The keys that are off, and that the safe defaults would turn on for this codec."""
        off = {
            name
            for key, (name, value) in zip(self.info.keys, self.own, strict=True)
            if isinstance(key, Switch) and key.recommended and not value
        }
        return frozenset(off | {"ef"} if self.needs_feedback and not self.ef else off)

    def kernel_parameters(self, n: int) -> KernelParameters:
        """For a partition of `n` elements."""
        return self.info.kernel(n, **dict(self.own))

    def kept(self, n: int) -> int:
        """How many of a partition's `n` elements a sparse codec sends. It is 0 for the others."""
        return self.kernel_parameters(n).get("k", 0)

    def threshold(self, usual: int) -> int:
        return usual if self.min_bytes is None else self.min_bytes

    def applied_to(self, dtype: DType, size: int, min_bytes: int = 0) -> "Spec":
        """What is left of this spec for the kernels of one tensor. `min_bytes` is the job's."""
        if not is_float(dtype) or not self.info.has_kernel:
            return PLAIN
        if self.compressor != "none":
            if size * dtype.itemsize < self.threshold(min_bytes) and not self.server_only:
                return Spec(mu=self.mu)
            return self if self.min_bytes is None else replace(self, min_bytes=None)
        if self.values == dtype.name:
            return Spec(mu=self.mu)
        return self

    def factorizes(self, dtype: DType, shape: tuple[int, ...], min_bytes: int) -> bool:
        """Whether PowerSGD sends such a tensor as two factors. It sends any other as it is."""
        size, rank = math.prod(shape), dict(self.own).get("rank")
        is_small = size * dtype.itemsize < self.threshold(min_bytes)
        if not isinstance(rank, int) or not is_float(dtype) or is_small:
            return False
        return len(shape) > 1 and rank * (shape[0] + math.prod(shape[1:])) < size

    def with_kernel(self, name: str) -> "Spec":
        """For callers that have only flat arrays."""
        if not self.info.has_kernel:
            raise ConfigError(
                f"{name}: {self.compressor} works on a model's gradient matrices, so only an "
                "optimizer, a trainer, a tape or DDP's hook can use it. Here, try 'chunked'"
            )
        return self

    def caution(self) -> str | None:
        """Why this combination is known to train badly, unless the user has opted for that."""
        if self.ef:
            return None if self.opted_out else self.info.feedback_caution(**dict(self.own))
        if self.compressor in BUILT_IN and self.needs_feedback and "ef" not in self.opted_out:
            return (
                f"{self.compressor} without error feedback drops part of every gradient for "
                "good, and training suffers; set ef='vanilla'"
            )
        return None


PLAIN = Spec()


def warn(caution: str) -> None:
    # All come from this one line, so that Python shows each text once.
    warnings.warn(caution, stacklevel=1)
