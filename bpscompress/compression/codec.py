"""Users' own codecs: their base class, and finding one by its name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._errors import ConfigError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BUILT_IN = ("none", "onebit", "topk", "randomk", "dithering", "quantize")
ENTRY_POINTS = "bpscompress.codecs"


class Codec(ABC):
    """Turns one partition into bytes, and back.

    Momentum, error feedback, other float types and NaN are dealt with around it, so it sees only
    finite float32. One instance serves all partitions, on several threads: keep no state in it.
    `key` is a whole number below 2**64 that both ends share, and is new for each tensor, partition
    and round.
    """

    @abstractmethod
    def payload_size(self, n: int) -> int:
        """The bytes for a partition of `n` elements, where `n` is at least 1."""

    @abstractmethod
    def encode(self, x: NDArray[np.float32], out: NDArray[np.uint8], key: int) -> None:
        """Writes the flat, read-only `x` into `out`, which holds `payload_size(x.size)` zeros."""

    @abstractmethod
    def decode(self, payload: NDArray[np.uint8], out: NDArray[np.float32], key: int) -> None:
        """Writes what the read-only `payload` stands for into `out`, which holds zeros."""


Codec.__module__ = "bpscompress"

_known: dict[str, tuple[str, Codec]] = {}  # by plain spelling: the name as given, and the codec
_biased: dict[str, bool] = {}


def plain_spelling(name: str) -> str:
    return re.sub(r"(?<=[a-z])[-_ ]", "", name.strip().lower())


def register_codec(name: str, codec: type[Codec] | Codec) -> None:
    """Makes `compressor=name` mean this codec, in this process.

    Servers are processes of their own, and find a codec by its entry point instead.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII):
        raise ConfigError(
            f"a codec's name starts with a letter, and goes on with letters, digits, '_', '-' "
            f"or '.'; {name!r} does not"
        )
    if plain_spelling(name) in BUILT_IN:
        raise ConfigError(f"{name!r} is a built-in codec; choose another name")
    if (entry := _installed(name)) and _load(entry) is not codec:
        raise ConfigError(
            f"{name!r} is installed as {entry.value}, which is what servers would use; "
            "choose another name"
        )
    _known[plain_spelling(name)] = name, _instance(name, codec)
    _biased.pop(plain_spelling(name), None)


def find_codec(name: str) -> tuple[str, Codec] | None:
    """A name may come from a peer, so it is only ever compared with what this host has."""
    if plain_spelling(name) not in _known and (entry := _installed(name)):
        register_codec(entry.name, _load(entry))
    return _known.get(plain_spelling(name))


def needs_feedback(name: str) -> bool:
    """Whether a user's codec is biased, and error feedback can mend that.

    One that draws nothing from its key makes the same error every time, so it is biased. Feedback
    converges if that error is smaller than the input.
    """
    if (name := plain_spelling(name)) not in _biased:
        codec, x = _known[name][1], np.random.default_rng(0).standard_normal(4096, np.float32)
        x.flags.writeable, results = False, np.zeros((2, x.size), np.float32)
        with suppress(Exception):  # its first real use says what is wrong
            for key, result in enumerate(results):
                codec.encode(x, payload := np.zeros(codec.payload_size(x.size), np.uint8), key)
                codec.decode(payload, result, key)
        error = np.linalg.norm(results[0] - x) / np.linalg.norm(x)
        _biased[name] = np.array_equal(*results) and bool(0 < error < 1)
    return _biased[name]


def codec_names() -> list[str]:
    own = {name for name, _ in _known.values()} | {entry.name for entry in _entry_points()}
    return [*BUILT_IN, *sorted(own)]


def _entry_points() -> Iterable["EntryPoint"]:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    return entry_points(group=ENTRY_POINTS)


def _installed(name: str) -> "EntryPoint | None":
    wanted = plain_spelling(name)
    return next((each for each in _entry_points() if plain_spelling(each.name) == wanted), None)


def _load(entry: "EntryPoint") -> Any:
    try:
        return entry.load()
    except Exception as error:
        raise ConfigError(
            f"codec {entry.name!r} is installed, but {entry.value} fails to load: {error!r}"
        ) from error


def _instance(name: str, codec: Any) -> Codec:
    if isinstance(codec, type) and issubclass(codec, Codec):
        try:
            return codec()
        except TypeError as error:
            raise ConfigError(f"codec {name!r} cannot be made: {error}") from error
    if not isinstance(codec, Codec):
        raise ConfigError(
            f"codec {name!r} must be a subclass of bpscompress.Codec, or an instance of one, "
            f"not {codec!r}"
        )
    return codec
