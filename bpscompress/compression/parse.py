"""The one parser for compression settings, however they were typed."""

import numbers
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from decimal import Context, Decimal, InvalidOperation
from typing import Any

from .._errors import ConfigError, suggest
from .codec import BUILT_IN, Codec, codec_names, find_codec, plain_spelling
from .spec import QUANTIZE_BLOCK, SPARSE, Spec, is_biased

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
# Other names for a codec, with the keys that they imply.
_ALIASES: dict[str, dict[str, Any]] = {
    **{name: {"compressor": "none", "values": "float16"} for name in ("fp16", "float16", "half")},
    **{name: {"compressor": "none", "values": "bfloat16"} for name in ("bf16", "bfloat16")},
    **{name: {"compressor": "quantize", "bits": 8} for name in ("int8", "8bit")},
    **{name: {"compressor": "quantize", "bits": 4} for name in ("int4", "4bit")},
    **{name: {"compressor": "onebit"} for name in ("1bit", "sign")},
}
# Methods that are not here, and the nearest that is. Their spelling would not lead to it.
_RELATIVES = {
    **dict.fromkeys(("qsgd", "terngrad"), "dithering"),
    **dict.fromkeys(("dgc", "sparse", "powersgd", "lowrank"), "topk"),
    **dict.fromkeys(("fp8", "float8"), "int8"),
    **dict.fromkeys(("fp4", "nf4", "int2", "2bit"), "int4"),
    **dict.fromkeys(("fp32", "float32", "off", "false"), "none"),
}
# Each is on where the codec needs it. BytePS has both off.
_SAFE_DEFAULTS = {"ef": "auto", "scaling": "auto"}
_DEFAULT_K = "1%"
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0", "none")
_DECIMALS = Context(prec=60)  # not the thread's own, which the program may have changed

Params = Mapping[str, Any] | str | None


def read_keys(name: str, params: Params) -> dict[str, Any]:
    """The keys that are set, under their short names. The values are not judged yet.

    `params` is a mapping with short or `byteps_*` keys, or a string such as "topk,k=1%". A string
    gets the safe defaults, and a mapping keeps BytePS's.
    """
    if params is None:
        return {}
    if not isinstance(params, str | Mapping):
        raise ConfigError(
            f"{name}: compression settings must be a dict or a string, not {type(params).__name__}"
        )
    keys: dict[str, Any] = {}
    for typed, given in _split(params) if isinstance(params, str) else params.items():
        for key, value in _meaning(name, typed, given).items():
            if key in keys and _word(keys[key]) != _word(value):
                raise ConfigError(
                    f"{name}: {key} is given twice, as {keys[key]!r} and, by {typed!r}, "
                    f"as {given!r}"
                )
            keys[key] = value
    return with_safe_defaults(keys) if isinstance(params, str) else keys


def with_safe_defaults(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Biased codecs get error feedback and onebit gets scaling, unless the keys say otherwise."""
    return {**_SAFE_DEFAULTS, **keys}


def layered(name: str, general: Params, own: Params) -> dict[str, Any]:
    """A tensor's own keys over the general ones. Its own `none` also lifts 16-bit values, and the
    layer that names the codec decides whose defaults apply."""
    keys, own = read_keys(name, general), read_keys(name, own)
    if "compressor" in own:
        keys = {key: value for key, value in keys.items() if not _is_default(key, value)}
    if _word(own.get("compressor", "")) == "none":
        keys.pop("values", None)
    return own | keys | {key: value for key, value in own.items() if not _is_default(key, value)}


def wants_momentum(name: str, params: Params) -> bool:
    return _Values(name, read_keys(name, params)).switch("momentum", "nesterov")


def parse_spec(name: str, params: Params) -> Spec:
    return _spec_of(_Values(name, read_keys(name, params)))


def parse_recorded(name: str, text: str) -> Spec:
    """For a spec's own text, in a message or a checkpoint. There, a key that is absent is off."""
    return _spec_of(_Values(name, dict(_split(text))))


def _spec_of(given: "_Values") -> Spec:
    compressor = given.compressor()
    own: dict[str, Any] = {}
    if compressor in ("none", *SPARSE):
        own["values"] = given.choice("values", ("float32", "float16", "bfloat16"), _VALUES)
    if compressor in SPARSE:
        own["k"] = given.k()
    elif compressor == "onebit":
        block = given.block()
        if given.switch(
            "scaling", auto=lambda: True
        ):  # without it there is no scale for a block to share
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
    spec = Spec(
        compressor=compressor,
        ef=given.switch("ef", "vanilla", lambda: is_biased(compressor, own.get("k"))) and lossy,
        mu=given.mu() if given.switch("momentum", "nesterov") else None,
        **own,
    )
    off = frozenset(filter(given.is_turned_off, _SAFE_DEFAULTS))
    return replace(spec, opted_out=off & spec.lacks) if off else spec


def _meaning(name: str, typed: Any, value: Any) -> dict[str, Any]:
    """The short keys that one typed key and its value stand for."""
    key = str(typed).strip().lower()
    key = ATTRIBUTES.get(key, key)
    if key not in _KEYS:
        raise ConfigError(f"{name}: unknown key {typed!r}; {_suggest_key(key)}")
    if value is None or (isinstance(value, str) and not value.strip()):
        return {}
    if key == "fp16":
        return {"values": "float16"} if _Values(name, {key: value}).switch(key) else {}
    if key == "values":
        return {key: _VALUES.get(_word(value), value)}
    return (key == "compressor" and _alias(value)) or {key: value}


def _alias(name: Any) -> dict[str, Any]:
    """A user's own codec of that name wins."""
    keys = _ALIASES.get(_word(name).replace("-", ""), {}) if isinstance(name, str) else {}
    return {} if keys and find_codec(name) else keys


def _is_default(key: str, value: Any) -> bool:
    return key in _SAFE_DEFAULTS and _word(value) == "auto"


def _split(text: str) -> list[tuple[str, str]]:
    pairs = []
    # Spaces around `=` go, unless the value is empty and the next key follows.
    text = re.sub(r"=\s+(?!\s|\w+=)", "=", re.sub(r"\s+=", "=", text))
    for word in re.findall(r"[^\s,;]+", text):
        key, equals, value = word.partition("=")
        bare = "k" if re.fullmatch(r"[\d.]+(e-?\d+)?%?", word) else "compressor"  # as in "topk 1%"
        pairs.append((key, value) if equals else (bare, word))
    if sum(key == "compressor" for key, _ in pairs) > 1:  # as in "topk fp16"
        pairs = [
            ("values" if key == "compressor" and "values" in _alias(value) else key, value)
            for key, value in pairs
        ]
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

    def is_turned_off(self, key: str) -> bool:
        return key in self._keys and _word(self._keys[key]) in _NO

    def switch(self, key: str, on: str = "true", auto: Callable[[], bool] = bool) -> bool:
        word = _word(self._keys.get(key, "off"))
        if _is_default(key, word):
            return auto()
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

    def k(self) -> str:
        expected = "a fraction between 0 and 1, a percentage up to 100%, or a whole count"
        if "k" not in self._keys:
            return _DEFAULT_K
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
            choices = [*codec_names(), "fp16", "bf16", "int8", "int4", "1bit", "sign"]
            nearest = suggest(_RELATIVES.get(_word(typed), typed), choices)
            raise ConfigError(f"{self._name}: unknown compressor {typed!r}; {nearest}")
        return found[0]
