"""A partition's state as bytes, as a checkpoint holds it. docs/formats.md describes them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compression import _kernels
from ..compression.partition import Array, Layout
from ..compression.spec import Spec
from ..compression.state import State, on_host
from ..device.driver import Memory
from ..transport.link import Bytes

_HEADER = struct.Struct("<Qd")  # the round, and the remembered lr or 0


class RecordLayout(NamedTuple):
    """What a record holds. Its length follows from this alone."""

    elements: int
    momentum: bool
    residual: bool

    @classmethod
    def of(cls, spec: Spec, elements: int, on_server: bool) -> "RecordLayout":
        residual = spec.ef and (on_server or not spec.server_only)
        return cls(elements, spec.mu is not None and not on_server, residual)

    @property
    def size(self) -> int:
        return _HEADER.size + 4 * self.elements * (self.momentum + self.residual)

    def record_of(self, state: State) -> bytes:
        return b"".join(pack(state, self))


@dataclass(frozen=True)
class StateLayout:
    """A tensor that has state."""

    layout: Layout
    average: bool  # in its last round

    def record_layout(self, index: int, on_server: bool) -> RecordLayout:
        span = self.layout.span(index)
        return RecordLayout.of(self.layout.spec, span.stop - span.start, on_server)

    def record_layouts(self, on_server: bool) -> list[RecordLayout]:
        return [self.record_layout(index, on_server) for index in range(self.layout.count)]

    def size(self, on_server: bool) -> int:
        """Of all its records."""
        whole = RecordLayout.of(self.layout.spec, self.layout.size, on_server)
        return whole.size + (self.layout.count - 1) * _HEADER.size

    def difference(self, layout: Layout) -> str | None:
        saved = self.layout
        if saved.size != layout.size:
            return f"{saved.name!r} was saved with {saved.size:,} elements, and has {layout.size:,}"
        # A tensor that skipped the codec has only a momentum, which suits any codec.
        if saved.spec not in (layout.spec, Spec(mu=layout.spec.mu)):
            then, now = saved.spec.as_settings(), layout.spec.as_settings()
            words = [word for word in then.split() if word not in now.split()]
            advice = f". To go on as before, add '{' '.join(words)}' to its settings"
            return (
                f"{saved.name!r} was saved under '{then}', and now travels under '{now}', by its "
                "settings and threshold (min_bytes or BYTEPS_MIN_COMPRESS_BYTES)"
                + advice
                * (set(words) <= {"ef=none", "scaling=false"} and bool(words))
            )
        if saved.step != layout.step:
            return (
                f"{saved.name!r} was saved in partitions of {saved.step:,} {saved.dtype}, and now "
                f"has them of {layout.step:,} {layout.dtype} (BYTEPS_PARTITION_BYTES)"
            )
        return None


def counters(state: State) -> bytes:
    """A record without arrays."""
    return _HEADER.pack(state.round, state.lr or 0.0)


def round_of(record: Bytes) -> int:
    return int(_HEADER.unpack_from(record)[0])


def pack(state: State, kind: RecordLayout) -> list[Bytes]:
    """The record in pieces, which may be the state's own memory."""
    arrays = [state.momentum] * kind.momentum + [state.settled_residual()] * kind.residual
    return [
        counters(state),
        *(
            bytes(4 * kind.elements) if each is None else on_host(each).view(np.uint8).data
            for each in arrays
        ),
    ]


def unpack(record: bytearray | Bytes, kind: RecordLayout) -> State:
    """The state takes the record's memory over."""
    round, lr = _HEADER.unpack_from(record)
    floats = floats_of(record)
    return State(
        round,
        lr or None,
        floats[: kind.elements] if kind.momentum else None,
        floats[len(floats) - kind.elements :] if kind.residual else None,
    )


def refitted(saved: StateLayout, states: Sequence[State], layout: Layout) -> list[State]:
    """The same state for other settings or partitions, without what those do not keep."""
    if saved.difference(layout) is None:
        return list(states)

    def whole(arrays: list[Array | Memory | None], is_kept: bool) -> Array | None:
        if not is_kept or all(each is None for each in arrays):
            return None
        sizes = (kind.elements for kind in saved.record_layouts(on_server=False))
        pairs = zip(arrays, sizes, strict=True)
        pieces = [np.zeros(n, "f4") if x is None else on_host(x) for x, n in pairs]
        return np.asarray(np.concatenate(pieces))

    momentum = whole([state.momentum for state in states], layout.spec.mu is not None)
    residual = whole([state.settled_residual() for state in states], layout.spec.ef)
    return [
        State(
            states[0].round,
            states[0].lr,
            None if momentum is None else momentum[span],
            None if residual is None else residual[span],
        )
        for span in map(layout.span, range(layout.count))
    ]


def added(total: Array | None, floats: Array) -> Array:
    """The sum is kept in float64."""

    def add() -> Array:
        return floats.astype(np.float64) if total is None else np.add(total, floats, out=total)

    result: Array = _kernels.in_standard_mode(add)
    return result


def divide(total: Array, divisor: float, out: Array) -> None:
    """This uses `total` up."""

    def work() -> None:
        largest = np.finfo(out.dtype).max
        out[...] = np.clip(np.divide(total, divisor, out=total), -largest, largest, out=total)

    _kernels.in_standard_mode(work)


def floats_of(record: bytearray | Bytes) -> Array:
    return np.frombuffer(record, np.uint8)[_HEADER.size :].view(np.float32)
