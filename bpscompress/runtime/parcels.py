"""A worker's state as letters. Each value has its own, so that no copy of all is made twice."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..exchange import objects

Parcel = dict[str, Any]


def wrapped(parcel: Mapping[str, object], trusted: bool) -> Iterator[bytes]:
    yield objects.dumps(list(parcel), trusted)
    for value in parcel.values():
        yield objects.dumps(value, trusted)


def under(name: str, parcel: Parcel) -> Parcel:
    """The values whose keys begin with that name and a slash."""
    start = f"{name}/"
    return {key.removeprefix(start): x for key, x in parcel.items() if key.startswith(start)}


class Unwrapper:
    def __init__(self, trusted: bool) -> None:
        self._trusted = trusted
        self._keys: list[str] | None = None
        self._parcel: Parcel = {}

    def add(self, letter: bytes) -> Parcel | None:
        """The parcel, once it is whole."""
        value = objects.loads(memoryview(letter), self._trusted, "that has the state")
        if self._keys is None:
            self._keys = value
        else:
            self._parcel[self._keys[len(self._parcel)]] = value
        if len(self._parcel) < len(self._keys):
            return None
        parcel, self._keys, self._parcel = self._parcel, None, {}
        return parcel
