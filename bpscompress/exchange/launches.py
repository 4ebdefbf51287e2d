"""Partitions of arrays on a GPU, of any number of tensors, in one launch."""

import time
from typing import NamedTuple

from ..compression import cuda
from .channel import Channel
from .operations import Sum


class Part(NamedTuple):
    channel: Channel
    partition: int
    payload: memoryview

    @property
    def operation(self) -> Sum:
        assert isinstance(self.channel.current, Sum)
        return self.channel.current


def encode(parts: list[Part]) -> None:
    start = time.monotonic()
    cuda.encode([part.operation.encoding(part.partition, part.payload) for part in parts])
    _mark(parts, "encode", start)


def decode(parts: list[Part]) -> list[Channel]:
    """Returns each part's channel."""
    start = time.monotonic()
    decodings = [part.operation.decoding(part.partition, part.payload) for part in parts]
    for flagged in cuda.decode(decodings):
        flagged.state.restart()
    _mark(parts, "decode", start)
    return [part.channel for part in parts]


def _mark(parts: list[Part], stage: str, start: float) -> None:
    moments = start, time.monotonic()
    for channel, partition, _ in parts:
        if channel.marks:
            setattr(channel.marks[partition], stage, moments)
