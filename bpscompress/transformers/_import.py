"""Imports Transformers, or says how to get it."""

__all__ = ["Trainer", "TrainerCallback", "get_last_checkpoint"]

try:
    import accelerate  # noqa: F401  # without it, Trainer would fail only when it is made
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_utils import get_last_checkpoint
except ModuleNotFoundError as error:
    raise ImportError(
        f"bpscompress.transformers needs {error.name}; install the extra: "
        'pip install ".[transformers]"'
    ) from error
