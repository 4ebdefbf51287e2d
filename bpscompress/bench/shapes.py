"""A model's tensors: built in, or from the user's code, shapes, weights or gradients."""

import json
import math
from pathlib import Path

import numpy as np

from .._errors import ConfigError, suggest
from ..exchange.catalog import TensorMetadata
from . import saved_weights
from .gradients import read_gradients
from .torch_models import names_code, read_module

Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, TensorMetadata]

_EXAMPLE = '{"conv1": [64, 3, 7, 7], "fc": [1000, 2048]}'
_MOST_ELEMENTS = 2**40


def resnet50() -> Shapes:
    shapes: Shapes = {}

    def convolution(name: str, outputs: int, inputs: int, side: int) -> None:
        shapes[f"{name}.weight"] = outputs, inputs, side, side
        shapes[f"{name}.gamma"] = shapes[f"{name}.beta"] = (outputs,)

    convolution("stem", 64, 3, 7)
    inputs = 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        for block in range(blocks):
            name = f"stage{stage + 1}.{block}"
            convolution(f"{name}.conv1", width, inputs, 1)
            convolution(f"{name}.conv2", width, width, 3)
            convolution(f"{name}.conv3", 4 * width, width, 1)
            if block == 0:
                convolution(f"{name}.shortcut", 4 * width, inputs, 1)
            inputs = 4 * width
    return shapes | {"output.weight": (1000, inputs), "output.bias": (1000,)}


def gpt2() -> Shapes:
    """The smallest GPT-2."""
    width = 768
    shapes: Shapes = {"token_embedding": (50257, width), "positions": (1024, width)}
    layers = {"qkv": (3, 1), "attention_out": (1, 1), "up": (4, 1), "down": (1, 4)}
    for block in range(12):
        for name, (outputs, inputs) in layers.items():
            shapes[f"block{block}.{name}.weight"] = outputs * width, inputs * width
            shapes[f"block{block}.{name}.bias"] = (outputs * width,)
        for name in ("norm1.gamma", "norm1.beta", "norm2.gamma", "norm2.beta"):
            shapes[f"block{block}.{name}"] = (width,)
    return shapes | {"norm.gamma": (width,), "norm.beta": (width,)}


def llama_1b() -> Shapes:
    """Llama 3.2 1B, whose output layer is its embedding."""
    width, hidden, keys = 2048, 8192, 512
    shapes: Shapes = {"token_embedding": (128256, width)}
    layers: Shapes = {
        "norm1": (width,),
        "query": (width, width),
        "key": (keys, width),
        "value": (keys, width),
        "attention_out": (width, width),
        "norm2": (width,),
        "gate": (hidden, width),
        "up": (hidden, width),
        "down": (width, hidden),
    }
    for block in range(16):
        shapes |= {f"block{block}.{name}.weight": shape for name, shape in layers.items()}
    return shapes | {"norm.weight": (width,)}


BUILT_IN = {"resnet50": resnet50, "gpt2": gpt2, "llama-1b": llama_1b, "transformer": gpt2}


def holds_gradients(model: str) -> bool:
    has_shapes = Path(model).suffix.lower() in (".json", ".py", *saved_weights.SUFFIXES)
    return not (model in BUILT_IN or has_shapes or names_code(model))


def read_model(model: str) -> Tensors:
    """`model` is what the user gave for --model."""
    return describe_model(model)[0]


def describe_model(model: str) -> tuple[Tensors, list[str] | None]:
    """The tensors, and the names of the embeddings if the model itself says which they are."""
    path, embeddings = Path(model), None
    if holds_gradients(model):
        if path.suffix.lower() not in (".npy", ".npz") and not path.exists():
            raise ConfigError(
                f"unknown model {model!r}; {suggest(model, BUILT_IN)} (or give file.py:name, "
                "package.module:name, or a file of weights, shapes or gradients)"
            )
        return {name: (x.dtype, x.shape) for name, x in read_gradients(path).items()}, None
    if model in BUILT_IN:
        shapes = BUILT_IN[model]()
    elif names_code(model):
        shapes, embeddings = read_module(model)
    elif path.suffix.lower() == ".py":
        raise ConfigError(f"--model {model}: add the model's name in that file, as in {model}:Net")
    elif path.suffix.lower() == ".json":
        shapes = _read_shapes(path)
    else:
        shapes = saved_weights.read_weights(path)
    return {name: (np.dtype("float32"), shape) for name, shape in shapes.items()}, embeddings


def total_elements(tensors: Tensors) -> int:
    return sum(math.prod(shape) for _, shape in tensors.values())


def total_bytes(tensors: Tensors) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in tensors.values())


def _read_shapes(path: Path) -> Shapes:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for name, shape in pairs:
            if name in found:
                raise ConfigError(f"{path}: {name!r} is given twice")
            found[name] = shape
        return found

    try:
        given = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except ConfigError:
        raise
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON: {error}. Shapes look like {_EXAMPLE}") from None
    if isinstance(given, list) and all(isinstance(shape, list) for shape in given):
        given = {f"tensor{number}": shape for number, shape in enumerate(given)}
    if not isinstance(given, dict) or not given:
        raise ConfigError(f"{path} must hold one shape or more, as in {_EXAMPLE}")
    return {name: _shape(path, name, shape) for name, shape in given.items()}


def _shape(path: Path, name: str, given: object) -> tuple[int, ...]:
    typed = given if isinstance(given, list) else [given]
    numbers = [n for n in typed if isinstance(n, int | float) and not isinstance(n, bool)]
    lengths = [int(n) for n in numbers if 1 <= n <= _MOST_ELEMENTS and n == int(n)]
    if not name or len(lengths) < len(typed):
        raise ConfigError(
            f"{path}: {name!r} is {json.dumps(given)[:80]}, but a tensor needs a name, and a list "
            f"of whole numbers from 1, as in {_EXAMPLE}"
        )
    if math.prod(lengths) > _MOST_ELEMENTS:
        raise ConfigError(f"{path}: {name!r} has more than {_MOST_ELEMENTS:,} elements")
    return tuple(lengths)
