"""Imports Accelerate, or says how to get it."""

__all__ = ["AcceleratedOptimizer", "Accelerator", "DistributedDataParallelKwargs"]

try:
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.optimizer import AcceleratedOptimizer
except ModuleNotFoundError as error:
    raise ImportError(
        f'bpscompress.accelerate needs {error.name}; install the extra: pip install ".[accelerate]"'
    ) from error
