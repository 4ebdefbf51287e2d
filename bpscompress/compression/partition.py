"""One partition's rounds on the CPU: its kernel, with its momentum and residual."""

import math
import struct
from collections.abc import Sequence
from typing import SupportsFloat

import numpy as np

from .._errors import ConfigError, PayloadError
from . import slabs
from .dtypes import CUDA_TYPES, Array, Floats, kernel_type
from .kernel_choice import choose_kernels, make_kernel, wire_type
from .layout import Layout
from .state import Buffer, RoundStart, State, lr_ratio, on_host
from .user_kernel import UserKernel

__all__ = ["Array", "Layout", "Partition", "checked_lr", "choose_kernels"]

_ROUND = struct.Struct("<8xI")  # in a payload's header


def checked_lr(name: str, lr: SupportsFloat | None) -> float | None:
    if lr is None:
        return None
    try:
        value = float(lr)
    except (TypeError, ValueError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ConfigError(f"{name}: lr must be a finite number, 0 or more, not {lr!r}")
    return value


class Partition:
    """One part of a tensor, as a worker or a server sees it. `cuda.py` runs it on a GPU."""

    __slots__ = (
        "_name", "_values", "has_cuda_kernel", "holds_integers", "kernel", "nbytes",
        "payload_size", "saturates", "sender", "size", "span", "spec", "state", "type",
    )  # fmt: skip

    def __init__(
        self,
        layout: Layout,
        index: int,
        kernels: str,
        rank: int | None = 0,
        state: State | None = None,
    ) -> None:
        """A server has no `rank`."""
        self.span = layout.span(index)
        self.size = self.span.stop - self.span.start
        self.nbytes: int = self.size * layout.dtype.itemsize
        self.state = state or State()
        self._name, self.spec = layout.name, layout.spec
        self.sender = 0 if rank is None else rank + 1
        self.type, self._values = kernel_type(layout.dtype), wire_type(layout)
        self.holds_integers = self._values == "integer"
        n = self.nbytes if self.holds_integers else self.size
        self.kernel = make_kernel(layout, index, n, kernels)
        self.payload_size = self.kernel.payload_size
        self.has_cuda_kernel = self.spec.info.cuda and self.type in CUDA_TYPES
        # A residual grows without bound as the learning rate falls, and an L2 norm with the size.
        # Neither may end as Inf in float16 weights.
        self.saturates = self.spec.ef or self.spec.kernel_parameters(n).get("l2", False)

    def encode(
        self,
        x: Array,
        payload: memoryview,
        lr: float | None,
        scale: float = 1.0,
        divisor: float = 1.0,
        start: RoundStart | None = None,
    ) -> bool:
        """Runs a round on the partition's contiguous elements, and fills `payload`. Returns False
        if it had to flag the payload as not finite."""
        state, momentum, old = self.state, None, self.open_round(start, lr) if start else None
        if self.spec.mu is not None and self.sender:
            momentum = state.momentum = self._on_host(state.momentum)
        finite, state.owed = self.kernel.encode(
            x,
            kernel_type(x.dtype),
            payload,
            state.round % 2**32,
            scale,
            divisor,
            self.spec.mu or 0.0,
            momentum,
            *self._feedback(lr),
            state.owed,
            self.sender,
            *((old.momentum, old.residual) if old else ()),
        )
        state.advance(lr, finite)
        return finite

    def open_round(
        self, start: RoundStart, lr: float | None, device: int | None = None
    ) -> State | None:
        """Returns the state that the kernel is to read from, if that is not the one that it writes.
        One that rewrites all of the state then needs no pass to copy it first."""
        rewrites = (
            lr != 0 and not isinstance(self.kernel, UserKernel) and self.state.lies_on(device)
        )
        source = self.state.open_round(start, copies=not rewrites)
        return source if rewrites else None

    def follow(self, result: memoryview) -> None:
        """Counts rounds as the server does. A worker's own count is off if it alone has loaded a
        state, or has sat rounds out, and random-k would then draw other positions than the rest."""
        if len(result) >= _ROUND.size:
            (ended,) = _ROUND.unpack_from(result)
            if ended != (self.state.round - 1) % 2**32:
                self.state.round = ended + 1

    def state_before(
        self, x: Array, payload: memoryview, lr: float | None, scale: float, old_lr: float | None
    ) -> State:
        """Works the last `encode` backwards from its input and its output, to within rounding.
        After an input that was not finite, there is nothing left to work from."""
        sent = np.empty(self.size, "float64" if self._values == "float64" else "float32")
        if not self.decode(payload, sent):
            return State(self.state.round - 1, old_lr)
        ratio = lr_ratio(old_lr, lr) if self.feeds_back(lr) else None
        scaled = x.astype(np.float32) * np.float32(scale)
        return self.state.worked_backwards(scaled, sent, self.spec.mu, ratio, old_lr)

    def load(self, state: State) -> None:
        """Takes a copy, into the memory that it has or would get."""
        if state.residual is not None and self.state.residual is None:
            self.state.residual = self._on_host(None)
        self.state.become(state)

    def reduce(
        self,
        payloads: Sequence[memoryview],
        result: memoryview,
        lr: float | None,
        divisor: float,
        weights: Sequence[float] = (),
    ) -> None:
        """Runs a server's round on the payloads' floats, weighted and summed in this order."""
        # A flagged payload decodes to NaN, which flags the result and restarts the residual.
        if weights or self._values == "float64" or isinstance(self.kernel, UserKernel):
            total = np.empty(self.size, "float64" if self._values == "float64" else "float32")
            for rank, payload in enumerate(payloads):
                self.decode(payload, total, scale=weights[rank] if weights else 1.0, add=rank > 0)
            self.encode(total, result, lr, divisor=divisor)
            return
        state = self.state
        ratio, residual = self._feedback(lr)
        try:
            finite, state.owed = self.kernel.reduce(
                payloads, result, state.round % 2**32, divisor, ratio, residual, state.owed
            )
        except ValueError as problem:
            raise self._refusal(problem) from None
        state.advance(lr, finite)

    def feeds_back(self, lr: float | None) -> bool:
        # A round at lr 0 moves no weight, so what it took from the residual would be lost.
        return self.spec.ef and lr != 0 and not (self.sender and self.spec.server_only)

    def _feedback(self, lr: float | None) -> tuple[float, Floats | None]:
        """The ratio, and the residual on the host."""
        if not self.feeds_back(lr):
            return 1.0, None
        residual = self.state.residual
        if not isinstance(residual, np.ndarray):
            residual = self.state.residual = self._on_host(residual)
        return lr_ratio(self.state.lr, lr), residual

    def _on_host(self, floats: Buffer | None) -> Floats:
        return slabs.zeros(self.size) if floats is None else on_host(floats)

    def check(self, payload: memoryview) -> None:
        try:
            self.kernel.check(payload)
        except ValueError as problem:
            raise self._refusal(problem) from None

    def decode(
        self,
        payload: memoryview,
        out: Array,
        divisor: float = 1.0,
        scale: float = 1.0,
        add: bool = False,
    ) -> bool:
        """Returns False if the payload was flagged as non-finite; `out` is then all NaN."""
        type = kernel_type(out.dtype)
        saturate = type == "float16" and self.saturates
        try:
            return self.kernel.decode(payload, out, type, divisor, scale, add, saturate)
        except ValueError as problem:
            raise self._refusal(problem) from problem.__cause__

    def _refusal(self, problem: ValueError) -> PayloadError:
        return PayloadError(f"{self._name or 'Compressor'}: cannot decode the payload: {problem}")
