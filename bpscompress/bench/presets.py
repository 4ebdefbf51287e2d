"""What is measured unless the user names something else."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from .._errors import ConfigError
from ..compression.compressor import Compressor
from ..compression.parse import parse_spec, read_keys
from ..compression.spec import Spec
from ..settings import PARTITION_BYTES

# From the gentlest to the harshest.
PRESETS = {
    "none": "none",
    "bfloat16": "values=bfloat16",
    "quantize-8": "quantize bits=8 ef=vanilla",
    "quantize-4": "quantize bits=4 ef=vanilla",
    "dithering-4": "dithering k=4",
    "onebit-256": "onebit scaling=true block=256 ef=vanilla",
    "onebit": "onebit scaling=true ef=vanilla",
    "topk-1%": "topk k=1% ef=vanilla",
    "randomk-1%": "randomk k=1% ef=vanilla",
    "topk-0.1%": "topk k=0.1% ef=vanilla",
}
LOSSY = list(PRESETS)[1:]
PEERS = {
    "gloo": "Gloo all-reduce",
    "ddp": "DDP",
    "ddp-fp16": "DDP, fp16 hook",
    "ddp-powersgd": "DDP, PowerSGD rank 1",
    "mxnet": "MXNet dist_sync",
    "mxnet-2bit": "MXNet dist_sync, 2-bit",
}
# The ways into bpscompress, and the framework that each needs.
WAYS = {"push_pull": None, "optimizer": "torch", "hook": "torch", "keras": "keras"}
INPUTS = {
    "normal": "normal numbers",
    "zeros": "99.9% zeros",
    "rows": "rows of very different scale",
    "ascending": "ascending numbers",
}

OPTIMIZERS = {"sgd": "Nesterov SGD", "adam": "Adam"}
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def chosen_codecs(typed: Sequence[str] | None, default: Sequence[str] = ()) -> dict[str, Spec]:
    """By label. Each is a preset's name, or settings such as "topk k=2% ef=vanilla"."""
    # Whoever measures a poor combination is about to see for themselves.
    warnings.filterwarnings("ignore", ".*training suffers")
    codecs = {}
    for text in typed or default or PRESETS:
        preset = PRESETS.get(text.lower())
        try:
            spec = parse_spec(name := f"--codec {text!r}", preset or text).with_kernel(name)
        except ConfigError as error:
            if len(text.split()) > 1 or "=" in text:
                raise
            raise ConfigError(f"{error} (the presets are {', '.join(PRESETS)})") from None
        codecs[text.lower() if preset else str(spec)] = spec
    return codecs


def as_params(spec: Spec | str) -> dict[str, str]:
    """The keywords that `declare` takes."""
    keys = read_keys("", (parse_spec("", spec) if isinstance(spec, str) else spec).as_settings())
    return {key: str(value) for key, value in keys.items() if value != "auto"}


def compressor_for(
    spec: Spec, size: int, dtype: str = "float32", partition_bytes: int = PARTITION_BYTES
) -> Compressor:
    return Compressor(size, dtype, partition_bytes=partition_bytes, **as_params(spec))
