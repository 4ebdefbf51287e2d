"""One worker's own state as bytes, for a framework's checkpoint. Nothing here waits for another
worker's call. docs/formats.md describes the bytes."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from .._errors import ConfigError, PayloadError
from ..compression.partition import Array
from ..compression.state import State, on_host
from ..exchange import records
from ..exchange.engine import Engine
from ..exchange.members import prefix_of
from ..exchange.records import RecordLayout, StateLayout
from ..transport.link import Bytes
from . import arrays
from .arrays import OWN, OWN_MOMENTS, Arrays
from .manifest import Manifest

VERSION = 1

_MAGIC = b"BPSOWNST"
_HEADER = struct.Struct("<8sIQ")  # the magic, the version, the manifest's length
_DAMAGED = "the saved compression state is damaged"


@dataclass
class _Tensor:
    saved_as: StateLayout  # under the front end's key in place of its name
    own: list[Bytes]  # a record for each partition
    served: dict[int, Bytes]  # the server's, for the partitions that this worker sums


@dataclass
class _Saved:
    workers: int
    rank: int | None  # None where the residuals have been left out
    tensors: list[_Tensor]
    arrays: Arrays
    for_host: bool = False  # its momenta are those of several workers, for some partitions


def save(engine: Engine, names: Mapping[str, str], own_arrays: Arrays) -> Array | None:
    """`own_arrays` go by the same keys as `names`."""
    with engine.own_state(set(names.values()), tentative_too=False):
        tensors = [*filter(None, (_read(engine, *pair) for pair in names.items()))]
    if not tensors and not own_arrays:
        return None
    for_host = any(len(engine.neighbours(name)) > 1 for name in names.values())
    return _encode(_Saved(engine.size, engine.rank, tensors, own_arrays, for_host))


def load(engine: Engine, names: Mapping[str, str], data: Array | None) -> Arrays:
    """Replaces the names' residuals and momenta, and returns the arrays that came with them."""
    saved = _Saved(engine.size, None, [], {}) if data is None else _decode(data)
    by_key = {tensor.saved_as.layout.name: tensor for tensor in saved.tensors}
    with engine.own_state(set(names.values()), tentative_too=True) as catalog:
        wanted = {key: name for key, name in names.items() if not catalog.is_checkpointed(name)}
        for key in wanted.keys() & by_key.keys():
            then, now = by_key[key].saved_as.layout.size, catalog.size_of(names[key])
            if now not in (None, then):
                raise ConfigError(
                    f"{names[key]}: its state was saved with {then:,} elements, and it has {now:,}"
                )
        for key, name in wanted.items():
            if key in by_key:
                _adopt(engine, name, by_key[key], saved)
            elif found := catalog.state_of(name):
                zeros = [State() for _ in found[1]]
                catalog.adopt(found[0], zeros, _counters(zeros))
    return saved.arrays if saved.rank == engine.rank else _without_residuals(saved.arrays)


def keys_in(data: Array) -> list[str]:
    saved = _decode(data)
    return [*(tensor.saved_as.layout.name for tensor in saved.tensors), *saved.arrays]


def for_others(data: Array) -> Array:
    """Without the residuals, which no other worker takes."""
    saved = _decode(data)
    for tensor in saved.tensors:
        pairs = zip(tensor.own, _own_layouts(tensor.saved_as, None), strict=True)
        tensor.own, tensor.served = [record[: layout.size] for record, layout in pairs], {}
    return _encode(replace(saved, rank=None, arrays=_without_residuals(saved.arrays)))


def _read(engine: Engine, key: str, name: str) -> _Tensor | None:
    if (found := engine.catalog.state_of(name)) is None:
        return None
    tensor, states = found
    own: list[Bytes] = [
        state.read_kept(lambda copy: copy.is_fallback, layout.record_of)
        for state, layout in zip(states, tensor.record_layouts(on_server=False), strict=True)
    ]
    if not (round := records.round_of(own[0])):
        return None
    served: dict[int, Bytes] = {}
    if tensor.layout.spec.ef:
        layouts = tensor.record_layouts(on_server=True)
        if (unsent := engine.catalog.unsent(name)) is not None:
            served = {i: record for i, record in unsent.items() if len(record) == layouts[i].size}
        else:
            for i, state in engine.served_states(name, len(layouts)).items():
                served[i] = state.read_kept(lambda copy: copy.round == round, layouts[i].record_of)
    return _Tensor(_renamed(tensor, key), own, served)


def _adopt(engine: Engine, name: str, found: _Tensor, saved: _Saved) -> None:
    tensor, old = _renamed(found.saved_as, name), saved.workers
    new = old if prefix_of(name) else engine.size
    copies = (memoryview(bytearray(record)) for record in found.own)
    states = list(map(records.unpack, copies, _own_layouts(tensor, saved.rank)))
    if saved.rank != engine.rank:
        present = engine.catalog.state_of(name)
        if present and states[0].round == present[1][0].read_kept(
            lambda copy: copy.is_fallback, lambda state: state.round
        ):
            return  # this worker has its own state of that moment
        states = [
            replace(x, residual=None, momentum=None if saved.for_host else x.momentum)
            for x in states
        ]
    for_servers = _counters(states)
    if (saved.rank, old) == (engine.rank, new):
        for_servers |= {index: bytes(record) for index, record in found.served.items()}
    elif old != new:
        # An average now divides a residual by another number, and a sum has more momenta or fewer.
        for state in states:
            if (floats := state.residual if tensor.average else state.momentum) is not None:
                on_host(floats)[:] *= new / old if tensor.average else old / new
    engine.catalog.adopt(tensor, states, for_servers)


def _without_residuals(own: Arrays) -> Arrays:
    def is_shared(key: str) -> bool:
        return not key.startswith(OWN) or key.startswith(OWN_MOMENTS)

    return {name: {key: x for key, x in own[name].items() if is_shared(key)} for name in own}


def _own_layouts(tensor: StateLayout, rank: int | None) -> list[RecordLayout]:
    layouts = tensor.record_layouts(on_server=False)
    return [each._replace(residual=False) for each in layouts] if rank is None else layouts


def _counters(states: list[State]) -> dict[int, Bytes]:
    return dict(enumerate(map(records.counters, states)))


def _renamed(tensor: StateLayout, name: str) -> StateLayout:
    return replace(tensor, layout=replace(tensor.layout, name=name))


def _encode(saved: _Saved) -> Array:
    tensors, tail = saved.tensors, arrays.encode(saved.arrays) if saved.arrays else b""
    more = {"rank": saved.rank, "served": [list(x.served) for x in tensors], "arrays": len(tail)}
    more |= {"for_host": True} if saved.for_host else {}
    text = Manifest(saved.workers, [each.saved_as for each in tensors], more).encode()
    data = bytearray(_HEADER.pack(_MAGIC, VERSION, len(text)) + text)
    while tensors:  # each is freed as it is copied
        tensor = tensors.pop(0)
        for record in (*tensor.own, *tensor.served.values()):
            data += record
    data += tail
    return np.frombuffer(data, np.uint8)


def _decode(array: Array) -> _Saved:
    """The records are views of the array."""
    data = np.ascontiguousarray(array).reshape(-1).data
    if data.format != "B" or len(data) < _HEADER.size or data[:8] != _MAGIC:
        raise PayloadError(_DAMAGED)
    _, version, length = _HEADER.unpack_from(data)
    if version > VERSION:
        raise ConfigError(
            f"the saved compression state has the format version {version}, and this release "
            f"reads up to {VERSION}. It is from a newer bpscompress"
        )
    offset = _HEADER.size

    def take(size: int) -> memoryview:
        nonlocal offset
        offset += size
        return data[offset - size : offset]

    try:
        manifest = Manifest.decode(bytes(take(length)))
        match manifest.more:
            case {"rank": None | int() as rank, "served": list(served)}:
                tensors = []
                for number, tensor in enumerate(manifest.tensors):
                    own: list[Bytes] = [take(each.size) for each in _own_layouts(tensor, rank)]
                    layouts = dict(enumerate(tensor.record_layouts(on_server=True)))
                    tensors.append(
                        _Tensor(tensor, own, {i: take(layouts[i].size) for i in served[number]})
                    )
                if len(data) - offset == manifest.more.get("arrays", 0) and offset <= len(data):
                    found = arrays.decode(data[offset:]) if data[offset:] else manifest.notes()
                    for_host = bool(manifest.more.get("for_host"))
                    return _Saved(manifest.workers, rank, tensors, found, for_host)
    except (PayloadError, LookupError, TypeError) as error:
        raise PayloadError(_DAMAGED) from error
    raise PayloadError(_DAMAGED)
