"""`bpscompress.keras.callbacks`, under the name that scripts for `tf.keras` import."""

from ...keras.callbacks import *  # noqa: F403
from ...keras.callbacks import __all__ as __all__
