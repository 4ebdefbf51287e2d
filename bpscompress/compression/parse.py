"""The one parser for compression settings, however they were typed."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from .._errors import ConfigError, suggest
from .built_in import BUILT_IN
from .codec import Codec, built_in_name, codec_names, find_codec
from .keys import NO, Choice, Real, Switch, Whole, plain_spelling
from .spec import Spec, codec_info

Params = Mapping[str, object] | str | None

# The keys that do not belong to one codec.
_EF = Switch("ef", "vanilla", recommended=True)
_MOMENTUM = Switch("momentum", "nesterov")
_MU = Real("mu", "a number from 0 up to, but not including, 1", lambda mu: 0 <= mu < 1)
_SEED = Whole("seed", "a whole number")
_MIN_BYTES = Whole("min_bytes", "a whole number of bytes, from 0", range(2**63))
_VALUES = Choice(
    "values",
    ("float32", "float16", "bfloat16"),
    {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"},
)
_EXCHANGE = Choice(
    "exchange", ("auto", "gradients", "updates"), {"gradient": "gradients", "update": "updates"}
)
_CODEC_KEYS = [key for info in BUILT_IN.values() for key in info.keys]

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
    "byteps_compressor_values": "values",
}
ATTRIBUTES |= {
    f"byteps_compressor_{key.name}": key.name
    for key in _CODEC_KEYS
    if key.name not in ATTRIBUTES.values()
}
_KEYS = (*dict.fromkeys(ATTRIBUTES.values()), "fp16", "exchange", "min_bytes")
_ALIASES: dict[str, dict[str, object]] = {
    alias: {"compressor": name, **implied}
    for name, info in BUILT_IN.items()
    for alias, implied in info.aliases.items()
}
# Methods that are not here, and the nearest that is. Their spelling would not lead to it.
_RELATIVES = {
    **dict.fromkeys(("qsgd", "terngrad"), "dithering"),
    **dict.fromkeys(("dgc", "sparse"), "topk"),
    **dict.fromkeys(("fp8", "float8"), "int8"),
    **dict.fromkeys(("fp4", "nf4", "int2", "2bit"), "int4"),
    **dict.fromkeys(("fp32", "float32", "off", "false"), "none"),
}
_AS_IN_BYTEPS = "byteps"  # the `exchange` of a codec that is named by BytePS's own key
# Each is on where the codec needs it. BytePS has both off.
_SAFE_DEFAULTS = {
    key.name: "auto" for key in (_EF, *_CODEC_KEYS) if isinstance(key, Switch) and key.recommended
}


def read_keys(name: str, params: Params) -> dict[str, object]:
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
    keys: dict[str, object] = {}
    for typed, given in _split(params) if isinstance(params, str) else params.items():
        for key, value in _meaning(name, typed, given).items():
            if key in keys and plain_spelling(keys[key]) != plain_spelling(value):
                raise ConfigError(
                    f"{name}: {key} is given twice, as {keys[key]!r} and, by {typed!r}, "
                    f"as {given!r}"
                )
            keys[key] = value
    if not isinstance(params, str) and "compressor" in keys and "compressor" not in _typed(params):
        keys.setdefault("exchange", _AS_IN_BYTEPS)
    return with_safe_defaults(keys) if isinstance(params, str) else keys


def _typed(params: Mapping[str, object]) -> set[str]:
    return {str(key).strip().lower() for key in params}


def with_safe_defaults(keys: Mapping[str, object]) -> dict[str, object]:
    """Biased codecs get error feedback and onebit gets scaling, unless the keys say otherwise."""
    return {**_SAFE_DEFAULTS, "exchange": "auto", **keys}


def layered(name: str, general: Params, own: Params) -> dict[str, object]:
    """A tensor's own keys over the general ones. Its own `none` also lifts 16-bit values, and the
    layer that names the codec decides whose defaults apply."""
    keys, own = read_keys(name, general), read_keys(name, own)
    if "compressor" in own:
        keys = {key: value for key, value in keys.items() if not _is_default(key, value)}
    if plain_spelling(own.get("compressor", "")) == "none":
        keys.pop("values", None)
    return own | keys | {key: value for key, value in own.items() if not _is_default(key, value)}


def wants_momentum(name: str, params: Params) -> bool:
    keys = read_keys(name, params)
    with _naming(name):
        return bool(_MOMENTUM.read(keys))


def parse_spec(name: str, params: Params) -> Spec:
    keys = read_keys(name, params)
    with _naming(name):
        return _spec_of(keys)


def parse_recorded(name: str, text: str) -> Spec:
    """For a spec's own text, in a message or a checkpoint. There, a key that is absent is off."""
    with _naming(name):
        keys = dict(_split(text))
        if keys.get("ef") == "server":
            return replace(_spec_of(keys | {"ef": "vanilla"}), server_only=True)
        return _spec_of(keys)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Puts the tensor's name in front of an error."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}" if name else str(error)) from error.__cause__


def _spec_of(given: Mapping[str, object]) -> Spec:
    compressor = _compressor(given.get("compressor", "none"))
    info = codec_info(compressor)
    own = {key.name: key.read(given, compressor) for key in info.keys}
    own |= info.adjust(**own)
    spec = Spec(compressor, tuple(own.items()))
    if info.sends_floats and "values" in given:
        spec = replace(spec, values=_VALUES.convert(given["values"]))
    if info.random and "seed" in given:
        spec = replace(spec, seed=_SEED.convert(given["seed"]))
    if compressor != "none" and "min_bytes" in given:
        spec = replace(spec, min_bytes=_MIN_BYTES.convert(given["min_bytes"]))
    if spec.needs_feedback if _is_default("ef", given.get("ef")) else _EF.read(given):
        spec = replace(spec, ef=spec.lossy)
    if _MOMENTUM.read(given):
        if not info.has_kernel:
            raise ConfigError(f"{compressor} leaves the momentum to the optimizer; drop momentum=")
        if "mu" not in given:
            raise ConfigError(f"momentum='nesterov' needs mu, {_MU.describe()}")
        spec = replace(spec, mu=_MU.convert(given["mu"]))
    if given.get("exchange", _AS_IN_BYTEPS) != _AS_IN_BYTEPS:
        spec = replace(spec, exchange=_EXCHANGE.convert(given["exchange"]))
        if spec.exchange == "updates" and not spec.suits_updates:
            raise ConfigError(
                "exchange=updates needs error feedback and scaling, and goes with neither "
                "momentum= nor powersgd"
            )
    off = {key for key in _SAFE_DEFAULTS if key in given and plain_spelling(given[key]) in NO}
    return replace(spec, opted_out=spec.lacks & off) if off else spec


def _compressor(typed: object) -> str:
    is_codec = issubclass(typed if isinstance(typed, type) else type(typed), Codec)
    if not is_codec and (name := built_in_name(typed)):
        return name
    if not isinstance(typed, str):
        raise ConfigError(
            f"compressor must be a codec's name, such as register_codec gives, not {typed!r}"
        )
    if found := find_codec(typed):
        return found[0]
    nearest = suggest(_RELATIVES.get(plain_spelling(typed), typed), [*codec_names(), *_ALIASES])
    raise ConfigError(f"unknown compressor {typed!r}; {nearest}")


def _meaning(name: str, typed: object, value: object) -> dict[str, object]:
    """The short keys that one typed key and its value stand for."""
    key = str(typed).strip().lower()
    key = ATTRIBUTES.get(key, key)
    if key not in _KEYS:
        raise ConfigError(f"{name}: unknown key {typed!r}; {_suggest_key(key)}")
    if value is None or (isinstance(value, str) and not value.strip()):
        return {}
    if key == "fp16":
        with _naming(name):
            return {"values": "float16"} if Switch(key).convert(value) else {}
    if key == "values":
        return {key: _VALUES.aliases.get(plain_spelling(value), value)}
    return (key == "compressor" and _alias(value)) or {key: value}


def _alias(name: object) -> dict[str, object]:
    """A user's own codec of that name wins."""
    if not isinstance(name, str):
        return {}
    keys = _ALIASES.get(plain_spelling(name).replace("-", ""), {})
    return {} if keys and find_codec(name) else keys


def _is_default(key: str, value: object) -> bool:
    return key in (*_SAFE_DEFAULTS, "exchange") and plain_spelling(value) in ("auto", _AS_IN_BYTEPS)


def _split(text: str) -> list[tuple[str, str]]:
    pairs = []
    # Spaces around `=` go, unless the value is empty and the next key follows.
    text = re.sub(r"=\s+(?!\s|\w+=)", "=", re.sub(r"\s+=", "=", text))
    for word in re.findall(r"[^\s,;]+", text):
        key, equals, value = word.partition("=")
        number = "rank" if re.search("power.?sgd|low.?rank", text, re.IGNORECASE) else "k"
        is_number = re.fullmatch(r"[\d.]+(e-?\d+)?%?", word)  # as in "topk 1%"
        bare = number if is_number else "compressor"
        pairs.append((key, value) if equals else (bare, word))
    if sum(key == "compressor" for key, _ in pairs) > 1:  # as in "topk fp16"
        pairs = [
            ("values" if key == "compressor" and "values" in _alias(value) else key, value)
            for key, value in pairs
        ]
    return pairs


def _suggest_key(key: str) -> str:
    if key.startswith("byteps"):
        return suggest(key, ATTRIBUTES)
    spelt_out = {"errorfeedback": "ef", "feedback": "ef", "type": "compressor"}
    spelt_out |= {"matrixapproximationrank": "rank", "threshold": "min_bytes"}
    return suggest(spelt_out.get(plain_spelling(key), key), _KEYS)
