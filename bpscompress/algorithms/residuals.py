"""Passes what a codec has held back of a leaving worker's gradients to those that stay."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..checkpoint.arrays import OWN
from ..checkpoint.registry import StateDict
from ..compression.compressor import Compressor
from ..compression.partition import Array
from ..compression.state import State
from ..runtime.job import Job

_KEY = f"{OWN}residual"


class _InPartition(NamedTuple):
    state: State
    size: int
    is_averaged: bool

    def read(self) -> Array | None:
        return self.state.kept.settled_residual()

    def mix(self, theirs: Array, workers: int) -> None:
        if self.is_averaged:
            self.state.scale_residual(1 - 1 / workers)
        self.state.add(None, theirs / np.float32(workers if self.is_averaged else workers - 1))


class _InRegistry(NamedTuple):
    arrays: StateDict

    def read(self) -> Array:
        return np.asarray(self.arrays[_KEY])

    def mix(self, theirs: Array, workers: int) -> None:
        own = self.read()
        self.arrays[_KEY] = own + (theirs.reshape(own.shape) - own) / workers


def share_residuals_of(job: Job, rank: int, workers: int) -> None:
    """That one of so many workers is leaving, and all call this between two steps. Afterwards the
    others' residuals have the same effect as those of all had, to within 8-bit rounding."""
    job.registry.before_saving.run()
    residuals, sizes, payloads = dict(_residuals(job)), {}, []
    for key, each in residuals.items() if rank == job.rank else ():
        if (values := each.read()) is not None and np.isfinite(values).all():
            payloads.append(_codec(values.size).compress(values.astype(np.float32).reshape(-1)))
            sizes[key] = values.size, len(payloads[-1])
    sizes = job.broadcast_object(sizes, rank, "handed_in()/sizes")
    data = np.empty(sum(length for _, length in sizes.values()), np.uint8)
    if payloads:
        data[:] = np.frombuffer(b"".join(payloads), np.uint8)
    job.broadcast(data, "handed_in()", rank)
    for key, (size, length) in sizes.items():
        payload, data = data[:length], data[length:]
        if key in residuals:
            residuals[key].mix(_codec(size).decompress(payload.data), workers)


def _residuals(job: Job) -> Iterator[tuple[tuple[str, int], _InPartition | _InRegistry]]:
    for tensor, states in job.engine.catalog.states():
        for index, layout in enumerate(tensor.record_layouts(on_server=False)):
            if layout.residual:
                found = _InPartition(states[index], layout.elements, tensor.average)
                yield (tensor.layout.name, index), found
    for name, arrays in job.registry.arrays_under("").items():
        if _KEY in arrays:
            yield (name, -1), _InRegistry(arrays)


def _codec(size: int) -> Compressor:
    return Compressor(size, compressor="quantize", bits=8)
