"""Named arrays as the bytes of a safetensors file."""

import json

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from .._errors import ConfigError, PayloadError
from ..compression.partition import Array
from ..transport.link import Bytes

Arrays = dict[str, dict[str, Array]]  # by a name in the job, and then by key

OWN = "own_"  # begins the key of an array that belongs to one worker alone
# Another worker takes these all the same, since its optimizer may have loaded a mix of several.
OWN_MOMENTS = f"{OWN}optimizer."


def check(arrays: Arrays) -> None:
    for name, own in arrays.items():
        for key, value in own.items():
            dtype = np.asarray(value).dtype
            if not isinstance(key, str) or dtype.kind not in "biuf" or dtype.itemsize > 8:
                raise ConfigError(
                    f"{name}: its state {key!r} holds {dtype}. State must be arrays of NumPy's "
                    "own floats, integers or booleans, under keys that are strings"
                )


def encode(arrays: Arrays) -> bytes:
    check(arrays)
    pairs = ((name, *pair) for name, own in arrays.items() for pair in own.items())
    return safetensors.numpy.save(
        {json.dumps([name, key]): np.asarray(array, order="C") for name, key, array in pairs}
    )


def decode(data: Bytes) -> Arrays:
    arrays: Arrays = {}
    try:
        for label, array in safetensors.numpy.load(bytes(data)).items():
            name, key = map(str, json.loads(label))
            arrays.setdefault(name, {})[key] = np.require(array, requirements="W")
    except (SafetensorError, ValueError, TypeError, KeyError) as error:
        raise PayloadError(f"its arrays are damaged: {error}") from None
    return arrays
