"""The one parser for compression settings, however they were typed."""

import numbers
import re
from collections.abc import Container, Mapping
from decimal import Context, Decimal, InvalidOperation
from typing import Any

from .._errors import ConfigError, suggest
from .codec import BUILT_IN, Codec, codec_names, find_codec, plain_spelling
from .spec import QUANTIZE_BLOCK, SPARSE, Spec

ATTRIBUTES = {
    "byteps_compressor_type": "compressor",
    "byteps_compressor_k": "k",
    "byteps_compressor_onebit_scaling": "scaling",
    "byteps_ef_type": "ef",
    "byteps_error_feedback_type": "ef",
    "byteps_momentum_type": "momentum",
    "byteps_momentum_mu": "mu",
    "byteps_seed": "seed",
    "byteps_dithering_partition": "partition",
    "byteps_dithering_normalize": "normalize",
    "byteps_compressor_bits": "bits",
    "byteps_compressor_block": "block",
    "byteps_compressor_values": "values",
}
_KEYS = (*dict.fromkeys(ATTRIBUTES.values()), "fp16")
# Natural levels end at the smallest normal float32, and linear ones at 16 bits.
_MOST_NATURAL_LEVELS, _MOST_LINEAR_LEVELS = 127, 32767
_VALUES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0", "none")
_DECIMALS = Context(prec=60)  # not the thread's own, which the program may have changed

Params = Mapping[str, Any] | str | None


def read_keys(name: str, params: Params) -> dict[str, Any]:
    """The keys that are set, under their short names. The values are not judged yet.

    `params` is a mapping with short or `byteps_*` keys, or a string such as "topk,k=1%".
    """
    if params is None:
        return {}
    if not isinstance(params, str | Mapping):
        raise ConfigError(
            f"{name}: compression settings must be a dict or a string, not {type(params).__name__}"
        )
    keys: dict[str, Any] = {}
    for typed, value in _split(params) if isinstance(params, str) else params.items():
        key = str(typed).strip().lower()
        key = ATTRIBUTES.get(key, key)
        if key not in _KEYS:
            raise ConfigError(f"{name}: unknown key {typed!r}; {_suggest_key(key)}")
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if key == "fp16":
            if not _Values(name, {key: value}).switch(key):
                continue
            key, value = "values", "float16"
        if key in keys and _word(keys[key]) != _word(value):
            raise ConfigError(
                f"{name}: {key} is given twice, as {keys[key]!r} and, by {typed!r}, as {value!r}"
            )
        keys[key] = value
    return keys


def layered(name: str, general: Params, own: Params) -> dict[str, Any]:
    """A tensor's own keys over the general ones. Its own `none` also lifts 16-bit values."""
    keys, own = read_keys(name, general), read_keys(name, own)
    if _word(own.get("compressor", "")) == "none":
        keys.pop("values", None)
    return keys | own


def wants_momentum(name: str, params: Params) -> bool:
    return _Values(name, read_keys(name, params)).switch("momentum", "nesterov")


def parse_spec(name: str, params: Params) -> Spec:
    given = _Values(name, read_keys(name, params))
    compressor = given.compressor()
    own: dict[str, Any] = {}
    if compressor in ("none", *SPARSE):
        own["values"] = given.choice("values", ("float32", "float16", "bfloat16"), _VALUES)
    if compressor in SPARSE:
        own["k"] = given.k(compressor)
    elif compressor == "onebit":
        block = given.block()
        if given.switch("scaling"):  # without it there is no scale for a block to share
            own |= {"scaling": True, "block": block}
    elif compressor == "quantize":
        own["bits"] = given.whole("bits", "4 or 8", (4, 8)) or 8
        own["block"] = given.block() or QUANTIZE_BLOCK
    elif compressor == "dithering":
        # BytePS's attributes give these two as numbers.
        partition = given.choice(
            "partition", ("linear", "natural"), {"0": "linear", "1": "natural"}
        )
        own["natural"] = partition == "natural"
        own["l2"] = given.choice("normalize", ("max", "l2"), {"0": "max", "1": "l2"}) == "l2"
        own["levels"] = given.levels(own["natural"])
    if compressor in ("randomk", "dithering") or compressor not in BUILT_IN:
        own["seed"] = given.whole("seed", "a whole number") or 0
    lossy = compressor != "none" or own["values"] is not None
    return Spec(
        compressor=compressor,
        ef=given.switch("ef", "vanilla") and lossy,
        mu=given.mu() if given.switch("momentum", "nesterov") else None,
        **own,
    )


def _split(text: str) -> list[tuple[str, str]]:
    pairs = []
    # Spaces around `=` go, unless the value is empty and the next key follows.
    text = re.sub(r"=\s+(?!\s|\w+=)", "=", re.sub(r"\s+=", "=", text))
    for word in re.findall(r"[^\s,;]+", text):
        key, equals, value = word.partition("=")
        pairs.append((key, value) if equals else ("compressor", word))
    return pairs


def _word(value: Any) -> str:
    return plain_spelling(value.__name__ if isinstance(value, type) else str(value))


def _suggest_key(key: str) -> str:
    if key.startswith("byteps"):
        return suggest(key, ATTRIBUTES)
    spelt_out = {"errorfeedback": "ef", "feedback": "ef", "type": "compressor"}
    return suggest(spelt_out.get(_word(key), key), _KEYS)


class _Values:
    def __init__(self, name: str, keys: dict[str, Any]) -> None:
        self._name, self._keys = name, keys

    def _bad(self, key: str, expected: str) -> ConfigError:
        return ConfigError(f"{self._name}: {key} must be {expected}, not {self._keys[key]!r}")

    def _unknown(self, key: str, choices: tuple[str, ...]) -> ConfigError:
        value = self._keys[key]
        return ConfigError(f"{self._name}: unknown {key} {value!r}; {suggest(str(value), choices)}")

    def choice(
        self, key: str, choices: tuple[str, ...], aliases: Mapping[str, str] | None = None
    ) -> str | None:
        if key not in self._keys:
            return None
        word = _word(self._keys[key])
        word = (aliases or {}).get(word, word)
        if word not in choices:
            raise self._unknown(key, choices)
        return word

    def switch(self, key: str, on: str = "true") -> bool:
        word = _word(self._keys.get(key, "off"))
        if word not in (on, *_YES, *_NO):
            raise self._unknown(key, (on, "false"))
        return word not in _NO

    def _number(self, key: str, expected: str, suffix: str = "") -> Decimal:
        value = self._keys[key]
        # A float's str is its shortest decimal form, which is what the user typed.
        text = str(value).strip().removesuffix(suffix).strip()
        if isinstance(value, numbers.Rational) and not isinstance(value, numbers.Integral):
            text = str(float(value))
        try:
            number = Decimal(text)
        except InvalidOperation:
            raise self._bad(key, expected) from None
        if not number.is_finite() or abs(number.adjusted()) > 40:
            raise self._bad(key, expected)
        return number

    def k(self, compressor: str) -> str:
        expected = "a fraction between 0 and 1, a percentage up to 100%, or a whole count"
        if "k" not in self._keys:
            raise ConfigError(f"{self._name}: {compressor} needs k, {expected}")
        number = self._number("k", expected, "%")
        if not str(self._keys["k"]).strip().endswith("%"):
            if number >= 1:
                if number != int(number):
                    raise self._bad("k", expected)
                return str(int(number))
            number = _DECIMALS.multiply(number, 100)
        if not 0 < number <= 100:
            raise self._bad("k", expected)
        return f"{number.normalize(_DECIMALS):f}%"

    def mu(self) -> float:
        expected = "a number from 0 up to, but not including, 1"
        if "mu" not in self._keys:
            raise ConfigError(f"{self._name}: momentum='nesterov' needs mu, {expected}")
        if not 0 <= (number := self._number("mu", expected)) < 1:
            raise self._bad("mu", expected)
        return float(number)

    def whole(self, key: str, expected: str, allowed: Container[int] | None = None) -> int | None:
        if key not in self._keys:
            return None
        number = self._number(key, expected)
        if number != int(number) or (allowed is not None and int(number) not in allowed):
            raise self._bad(key, expected)
        return int(number)

    def block(self) -> int | None:
        return self.whole("block", "a whole number of elements, from 1", range(1, 2**63))

    def levels(self, natural: bool) -> int:
        most = _MOST_NATURAL_LEVELS if natural else _MOST_LINEAR_LEVELS
        expected = f"a whole number of levels, from 1 to {most}"
        if (levels := self.whole("k", expected, range(1, most + 1))) is None:
            raise ConfigError(f"{self._name}: dithering needs k, {expected}")
        return levels

    def compressor(self) -> str:
        typed = self._keys.get("compressor", "none")
        is_codec = issubclass(typed if isinstance(typed, type) else type(typed), Codec)
        if _word(typed) in BUILT_IN and not is_codec:
            return _word(typed)
        if not isinstance(typed, str):
            raise self._bad("compressor", "a codec's name, such as register_codec gives")
        try:
            found = find_codec(typed)
        except ConfigError as error:
            raise ConfigError(f"{self._name}: {error}") from error
        if found is None:
            raise self._unknown("compressor", tuple(codec_names()))
        return found[0]
