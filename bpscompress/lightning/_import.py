"""Imports Lightning, or says how to get it."""

__all__ = ["Callback", "ClusterEnvironment", "DDPStrategy", "LightningModule", "Trainer"]

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.plugins.environments import ClusterEnvironment
    from lightning.pytorch.strategies import DDPStrategy
except ModuleNotFoundError as error:
    raise ImportError(
        f'bpscompress.lightning needs {error.name}; install the extra: pip install ".[lightning]"'
    ) from error
