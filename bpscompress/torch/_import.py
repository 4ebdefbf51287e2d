"""Imports PyTorch, or says how to get it."""

__all__ = ["Tensor", "torch"]

try:
    import torch
    from torch import Tensor
except ModuleNotFoundError as error:
    raise ImportError(
        f'bpscompress.torch needs {error.name}; install the extra: pip install ".[torch]"'
    ) from error
