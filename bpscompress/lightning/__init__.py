"""Compression for Lightning's `Trainer`."""

from ._strategy import CompressedStrategy

__all__ = ["CompressedStrategy"]
