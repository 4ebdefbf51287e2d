"""Encrypts and authenticates what ranks send each other, with AES-256-GCM.

HKDF gives each job, purpose, sender and receiver a key of its own. A nonce is the number of
records that came before, which both sides count. So a record opens only in its own place.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand
from numpy.typing import NDArray

from .._errors import JobError
from ..settings.secret import stretched
from .link import room

_RECORD_BYTES = 1 << 20
TAG_BYTES = 16
_RECORDS_PER_KEY = 1 << 16  # even of the longest pieces, that is less than TLS 1.3 allows one key


class Forged(JobError):
    sender: str


class Ciphers:
    """Those for one sender's records, which are numbered from 0."""

    def __init__(self, root: bytes, name: str) -> None:
        self._root, self._name, self._epoch = root, name, -1

    def of(self, record: int) -> tuple[AESGCM, bytes]:
        """Its cipher and its nonce."""
        epoch, number = divmod(record, _RECORDS_PER_KEY)
        if epoch != self._epoch:
            info = f"{self._name} {epoch}".encode()
            self._cipher = AESGCM(HKDFExpand(SHA256(), 32, info).derive(self._root))
            self._epoch = epoch
        return self._cipher, number.to_bytes(12, "little")


def _stream(root: bytes, name: str) -> Iterator[tuple[AESGCM, bytes]]:
    """The cipher and the nonce for each record from one rank to another."""
    return map(Ciphers(root, name).of, itertools.count())


class Seal:
    """An array holds a share for each rank in turn from the `first` on, whose plain `lengths` both
    sides know."""

    def __init__(
        self,
        secret: str,
        job: bytes,
        purpose: str,
        rank: int,
        labels: Sequence[str],
        allocate: Callable[[int], memoryview] = room,
    ) -> None:
        """`job` is the same on all ranks, and holds fresh random bytes from each."""
        seed = stretched(secret, b"bpscompress/mesh/1")
        root = HKDF(SHA256(), 32, job, purpose.encode()).derive(seed)
        self._to = [_stream(root, f"{rank} {peer}") for peer in range(len(labels))]
        self._from = [_stream(root, f"{peer} {rank}") for peer in range(len(labels))]
        self._labels, self._rank, self._allocate = labels, rank, allocate

    @staticmethod
    def grown(lengths: Sequence[int]) -> list[int]:
        """The shares' lengths once they are sealed."""
        return [length + TAG_BYTES * -(-length // _RECORD_BYTES) for length in lengths]

    def wrap(
        self, plain: NDArray[np.uint8], lengths: Sequence[int], first: int = 0
    ) -> NDArray[np.uint8]:
        sealed = np.frombuffer(self._allocate(sum(self.grown(lengths))), np.uint8)
        for peer, inner, outer in _records(lengths, first):
            cipher, nonce = next(self._to[peer])
            cipher.encrypt_into(nonce, plain.data[inner], None, sealed.data[outer])
        return sealed

    def unwrap(
        self, sealed: NDArray[np.uint8], lengths: Sequence[int], first: int = 0
    ) -> NDArray[np.uint8]:
        plain = np.frombuffer(self._allocate(sum(lengths)), np.uint8)
        for peer, inner, outer in _records(lengths, first):
            cipher, nonce = next(self._from[peer])
            try:
                cipher.decrypt_into(nonce, sealed.data[outer], None, plain.data[inner])
            except InvalidTag:
                error = Forged(
                    f"a message from {self._labels[peer]} to {self._labels[self._rank]} was "
                    "altered, repeated or reordered on its way"
                )
                error.sender = self._labels[peer]
                raise error from None
        return plain


def _records(lengths: Sequence[int], first: int) -> Iterator[tuple[int, slice, slice]]:
    """Each one's peer, and its place among the plain bytes and among the sealed."""
    inner = outer = 0
    for peer, length in enumerate(lengths, first):
        for start in range(0, length, _RECORD_BYTES):
            size = min(_RECORD_BYTES, length - start)
            yield peer, slice(inner, inner + size), slice(outer, outer + size + TAG_BYTES)
            inner, outer = inner + size, outer + size + TAG_BYTES
