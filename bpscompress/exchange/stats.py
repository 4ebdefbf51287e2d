"""What a worker has sent and received."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass


@dataclass(slots=True)
class ByteCounts:
    """The running counts for one name, which only the pipeline's thread changes."""

    raw_bytes: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0

    def __add__(self, other: "ByteCounts") -> "ByteCounts":
        return ByteCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Traffic:
    raw_bytes: int
    sent_bytes: int
    received_bytes: int

    @property
    def ratio(self) -> float:
        """`raw_bytes / sent_bytes`, or 1 before anything is sent."""
        return self.raw_bytes / self.sent_bytes if self.sent_bytes else 1.0


@dataclass(frozen=True)
class TensorStats(Traffic):
    compression: str  # what was really applied: "none" for a tensor under the size threshold


@dataclass(frozen=True)
class Stats(Traffic):
    servers: int  # 0 in a job of one
    tensors: Mapping[str, TensorStats]


@dataclass(frozen=True)
class Tallies:
    """What one pipeline has counted, or several in turn."""

    by_name: Mapping[str, ByteCounts]
    receipt_bytes: int

    def plus(self, other: "Tallies") -> "Tallies":
        both = {name: x + other.by_name.get(name, ByteCounts()) for name, x in self.by_name.items()}
        return Tallies({**other.by_name, **both}, self.receipt_bytes + other.receipt_bytes)

    def stats(self, spec_of: Callable[[str], object], servers: int) -> Stats:
        tensors = {
            name: TensorStats(x.raw_bytes, x.sent_bytes, x.received_bytes, str(spec_of(name)))
            for name, x in self.by_name.items()
        }
        return Stats(
            sum(tensor.raw_bytes for tensor in tensors.values()),
            sum(tensor.sent_bytes for tensor in tensors.values()),
            sum(tensor.received_bytes for tensor in tensors.values()) + self.receipt_bytes,
            servers,
            tensors,
        )
