"""Python objects as bytes. Plain data and arrays travel as msgpack. Pickle runs whatever it is told
to, so it is left for other objects, among peers that are vouched for."""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from .._errors import ConfigError, Error
from ..compression.partition import Array

_PLAIN, _PICKLED, _REFUSED = b"M", b"P", b"!"
# msgpack has just one type for each of these families, so they travel as a list with a tag.
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}
_SCALARS: dict[str, Callable[..., object]] = {
    "int": lambda text: int(text, 16),
    "complex": complex,
    "bytearray": bytearray,
}
_NEEDS_SECRET = "needs pickle, which is not used when BPSCOMPRESS_INSECURE is set"


def dumps(value: object, trusted: bool) -> bytes:
    """Never raises for a bad value: the refusal travels, so that every worker raises it."""
    try:
        return _PLAIN + bytes(msgpack.packb(_tagged(value), unicode_errors="surrogatepass"))
    except TypeError as error:
        what = str(error)
    except (RecursionError, ValueError):
        what = "an object that holds itself, is nested too deeply or has a part of over 4 GB"
    if not trusted:
        return _REFUSED + f"{what} {_NEEDS_SECRET}".encode()
    try:
        return _PICKLED + pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return _REFUSED + f"it cannot be pickled: {error!r}".encode(errors="backslashreplace")


def loads(data: memoryview, trusted: bool, sender: object) -> Any:
    kind, body = data[:1], data[1:]
    if kind == _REFUSED:
        raise ConfigError(f"worker {sender} cannot send its object: {str(body, 'utf-8')}")
    if kind == _PICKLED:
        if not trusted:
            raise Error(f"worker {sender} sent an object that {_NEEDS_SECRET}")
        return pickle.loads(body)
    return _restored(msgpack.unpackb(body, unicode_errors="surrogatepass"))


def _tagged(value: Any) -> object:
    kind = type(value)
    if value is None or kind in (bool, float, str, bytes) or (kind is int and abs(value) < 2**63):
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *map(_tagged, value)]
    if kind in _MAPPINGS.values():
        return [kind.__name__, *map(_tagged, value.items())]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind in (int, bytearray):
        return [kind.__name__, hex(value) if kind is int else value]
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        array, tag = np.asarray(value), "array" if kind is np.ndarray else "scalar"
        return [tag, _tagged(dtype_to_descr(array.dtype)), array.shape, array.tobytes()]
    raise TypeError(f"an object of type {kind.__name__}")


def _restored(node: object) -> Any:
    if not isinstance(node, list):
        return node
    tag, *rest = node
    if tag in _SCALARS:
        return _SCALARS[tag](*rest)
    if tag in ("array", "scalar"):
        if (dtype := descr_to_dtype(_restored(rest[0]))).hasobject:
            raise Error("a peer sent an array of Python objects")
        array: Array = np.ndarray(rest[1], dtype, rest[2]).copy()
        return array if tag == "array" else array[()]
    return (_COLLECTIONS | _MAPPINGS)[tag](map(_restored, rest))
