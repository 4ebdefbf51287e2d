"""Imports Keras 3, or says how to get it."""

__all__ = ["keras"]

try:
    import keras
except ModuleNotFoundError as error:
    raise ImportError(
        f'bpscompress.keras needs {error.name}; install the extra: pip install ".[keras]". '
        "For Keras on PyTorch, set KERAS_BACKEND=torch"
    ) from error

if int(keras.__version__.partition(".")[0]) < 3:
    raise ImportError(
        f'bpscompress.keras needs Keras 3, not {keras.__version__}: pip install ".[keras]"'
    )
