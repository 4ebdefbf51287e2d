"""How one tensor is compressed: validated, frozen, and free of keys that have no effect."""

import warnings
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from .codec import BUILT_IN, needs_feedback
from .dtypes import is_float

SPARSE = ("topk", "randomk")
QUANTIZE_BLOCK = 256


def is_biased(compressor: str, k: str | None) -> bool:
    """Whether a codec drops part of a gradient for good, without error feedback."""
    if compressor not in BUILT_IN:
        return needs_feedback(compressor)
    return compressor in ("onebit", "quantize", *SPARSE) and k != "100%"


@dataclass(frozen=True, slots=True)
class Spec:
    compressor: str = "none"
    k: str | None = None  # an exact percentage such as "0.7%", or a count such as "250"
    scaling: bool = False
    values: str | None = None  # None for the tensor's own type
    ef: bool = False
    mu: float | None = None  # None without momentum
    seed: int = 0
    levels: int | None = None  # dithering's k
    natural: bool = False
    l2: bool = False
    bits: int | None = None
    block: int | None = None  # None where the partition has one scale
    opted_out: frozenset[str] = field(default=frozenset(), compare=False)  # by the user's own word

    def __str__(self) -> str:
        """The form that people read, and that `parse_recorded` reads back."""
        words = [
            "" if self.compressor == "none" and self.values else self.compressor,
            self.k and f"k={self.k}",
            self.levels and f"k={self.levels}",
            self.natural and "partition=natural",
            self.l2 and "normalize=l2",
            self.scaling and "scaling=true",
            "scaling" in self.opted_out and "scaling=false",
            self.bits and f"bits={self.bits}",
            self.block != (QUANTIZE_BLOCK if self.bits else None) and f"block={self.block}",
            self.values and f"values={self.values}",
            self.ef and "ef=vanilla",
            "ef" in self.opted_out and "ef=none",
            self.mu is not None and f"momentum=nesterov mu={self.mu!r}",
            self.seed and f"seed={self.seed}",
        ]
        return " ".join(str(word) for word in words if word)

    @property
    def lacks(self) -> frozenset[str]:
        """The keys that a settings string would turn on for this codec, and that are off."""
        needs = {
            "ef": is_biased(self.compressor, self.k) and not self.ef,
            "scaling": self.compressor == "onebit" and not self.scaling,
        }
        return frozenset(key for key, needed in needs.items() if needed)

    def as_settings(self) -> str:
        """A settings string that gives exactly this spec."""
        return str(replace(self, opted_out=self.lacks))

    @property
    def lossy(self) -> bool:
        return self.compressor != "none" or self.values is not None

    def kept(self, n: int) -> int:
        """How many of a partition's `n` elements a sparse codec sends."""
        if self.k is None:
            return 0
        if self.k.endswith("%"):
            return min(max(int(Fraction(self.k[:-1]) * n / 100), 1), n)
        return min(int(self.k), n)

    def applied_to(self, dtype: np.dtype[Any], size: int, min_bytes: int = 0) -> "Spec":
        """What is left of this spec for one tensor."""
        if not is_float(dtype):
            return PLAIN
        if self.compressor != "none":
            return Spec(mu=self.mu) if size * dtype.itemsize < min_bytes else self
        if self.values == dtype.name:
            return Spec(mu=self.mu)
        return self

    def caution(self) -> str | None:
        """Why this combination is known to train badly, unless the user has opted for that."""
        forgotten = self.lacks - self.opted_out if self.compressor in BUILT_IN else frozenset()
        if "scaling" in forgotten and self.ef:
            return (
                "onebit with error feedback needs scaling=True: a magnitude of 1 swamps the "
                "residual, and training suffers"
            )
        if self.levels and self.ef and (self.l2 or self.levels == 1):
            return (
                "dithering with one level or normalize='l2' adds more noise than error feedback "
                "can take back, and training suffers; leave ef off, or use quantize"
            )
        if "ef" in forgotten:
            return (
                f"{self.compressor} without error feedback drops part of every gradient for "
                "good, and training suffers; set ef='vanilla'"
            )
        return None


PLAIN = Spec()


def warn(caution: str) -> None:
    # All come from this one line, so that Python shows each text once.
    warnings.warn(caution, stacklevel=1)
