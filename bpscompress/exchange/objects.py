"""Python objects as bytes. Plain data and arrays become JSON and raw buffers; pickle, which runs
whatever it is told to, is left for other objects among peers that are vouched for."""

import json
import pickle
from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from .._errors import ConfigError, Error
from ..compression.partition import Array

_PLAIN, _PICKLED, _REFUSED = b"J", b"P", b"!"
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}
_BUFFERS = {kind.__name__: kind for kind in (bytes, bytearray)}
_NEEDS_SECRET = "needs pickle, which is not used when BPSCOMPRESS_INSECURE is set"


class _NotPlain(Exception):
    pass


def dumps(value: Any, trusted: bool) -> bytes:
    """Never raises for a bad value: the refusal travels, so that every worker raises it."""
    buffer = bytearray()
    try:
        return _PLAIN + json.dumps(_flatten(value, buffer)).encode() + b"\n" + buffer
    except (_NotPlain, RecursionError) as error:
        what = error if isinstance(error, _NotPlain) else "an object that holds itself"
    if not trusted:
        return _REFUSED + f"{what} {_NEEDS_SECRET}".encode()
    try:
        return _PICKLED + pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return _REFUSED + f"it cannot be pickled: {error!r}".encode(errors="backslashreplace")


def loads(data: bytes, trusted: bool, sender: int) -> Any:
    kind, body = data[:1], data[1:]
    if kind == _REFUSED:
        raise ConfigError(f"worker {sender} cannot send its object: {body.decode()}")
    if kind == _PICKLED:
        if not trusted:
            raise Error(f"worker {sender} sent an object that {_NEEDS_SECRET}")
        return pickle.loads(body)
    tree, _, buffer = body.partition(b"\n")
    return _restore(json.loads(tree), buffer)


def _flatten(value: Any, buffer: bytearray) -> Any:
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return ["int", hex(value)]
    if kind is float:
        return value
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *(_flatten(item, buffer) for item in value)]
    if kind in _MAPPINGS.values():
        return [kind.__name__, *(_flatten(pair, buffer) for pair in value.items())]
    start = len(buffer)
    if kind in _BUFFERS.values():
        buffer += value
        return [kind.__name__, start, len(buffer)]
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        array = np.asarray(value)
        buffer += array.tobytes()
        description = _flatten(dtype_to_descr(array.dtype), buffer)
        return ["array" if kind is np.ndarray else "scalar", description, array.shape, start]
    raise _NotPlain(f"an object of type {kind.__name__}")


def _restore(node: Any, buffer: bytes) -> Any:
    if not isinstance(node, list):
        return node
    tag, *rest = node
    if tag == "int":
        return int(rest[0], 16)
    if tag == "complex":
        return complex(*rest)
    if tag in _BUFFERS:
        return _BUFFERS[tag](buffer[rest[0] : rest[1]])
    if tag in ("array", "scalar"):
        dtype = descr_to_dtype(_restore(rest[0], buffer))
        if dtype.hasobject:
            raise Error("a peer sent an array of Python objects")
        array: Array = np.ndarray(rest[1], dtype, buffer, rest[2]).copy()
        return array if tag == "array" else array[()]
    return (_COLLECTIONS | _MAPPINGS)[tag](_restore(item, buffer) for item in rest)
