"""Encrypts and authenticates a conversation with a server, with AES-256-GCM.

ZeroMQ's CURVE is several times slower, and would encrypt a result once for each worker. A server
makes a random key, and its workers get that from the scheduler, under CURVE.

A piece is sealed once, under a key that comes from its sender's random salt, with its number as the
nonce. It may then go over many lines. Each line stamps it with a keyed BLAKE2 that counts the
pieces on that line, so it opens only in its own place. The two frames are:

    stamp, the line's name, salt, number, and the piece's first frame if it has two
    the piece's last frame, encrypted
"""

import hashlib
import hmac
import os
import struct
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag

from . import sockets
from .link import Bytes, room
from .sealing import TAG_BYTES, Ciphers
from .stream import Piece

_RANDOM_BYTES = _STAMP_BYTES = 16
_STAMPED = struct.Struct(f"{_STAMP_BYTES}s{_RANDOM_BYTES}s")
_SEALED = struct.Struct(f"<{_RANDOM_BYTES}sQ?")
_PLACE = struct.Struct("<?Q")


class Sealer:
    """For all that one end sends. Without a key it leaves the pieces as they are."""

    def __init__(self, key: bytes) -> None:
        self._key, self._salt, self._count = key, os.urandom(_RANDOM_BYTES), 0
        self._ciphers = Ciphers(key, self._salt.hex())

    def seal(self, piece: Sequence[Bytes]) -> Piece:
        """Its last frame is one that many peers' queues can share."""
        *first, last = piece
        if not self._key:
            return [*first, sockets.framed(last)]
        number, self._count = self._count, self._count + 1
        cipher, nonce = self._ciphers.of(number)
        head = b"".join([_SEALED.pack(self._salt, number, bool(first)), *first])
        body = room(len(last) + TAG_BYTES)
        cipher.encrypt_into(nonce, last, head, body)
        return [head, sockets.framed(body)]

    def new_line(self) -> "Stamps":
        return Stamps(self._key, os.urandom(_RANDOM_BYTES), is_caller=True)

    def answered_line(self, frames: Sequence[memoryview]) -> "Stamps":
        """For a connection that begins with these frames, whether or not they will open."""
        return Stamps(self._key, bytes(frames[0][_STAMP_BYTES : _STAMPED.size]), is_caller=False)


class Stamps:
    """One end of one connection."""

    def __init__(self, key: bytes, name: bytes, is_caller: bool) -> None:
        self._key, self._name, self._is_caller = key, name, is_caller
        self._stamp_key = hmac.digest(key, b"stamp" + name, "sha256")
        self._sent = self._received = 0
        self._ciphers: Ciphers | None = None  # the other end's

    def put_on(self, sealed: Piece) -> Piece:
        if not self._key:
            return sealed
        head, body = sealed
        assert isinstance(head, bytes)
        stamp = self._stamp(self._is_caller, self._sent, head)
        self._sent += 1
        return [b"".join([stamp, self._name, head]), body]

    def opened(self, frames: Sequence[memoryview]) -> Sequence[memoryview] | None:
        """The frames of the piece, or None if these are not what the other end sent next."""
        if not self._key:
            return frames
        stamped, head = frames[0][: _STAMPED.size], frames[0][_STAMPED.size :]
        due = self._stamp(not self._is_caller, self._received, head) + self._name
        if len(frames) != 2 or len(frames[1]) < TAG_BYTES or not hmac.compare_digest(stamped, due):
            return None
        salt, number, has_first = _SEALED.unpack_from(head)
        self._ciphers = self._ciphers or Ciphers(self._key, salt.hex())
        cipher, nonce = self._ciphers.of(number)
        last = room(len(frames[1]) - TAG_BYTES)
        try:
            cipher.decrypt_into(nonce, frames[1], head, last)
        except InvalidTag:
            return None
        self._received += 1
        return [head[_SEALED.size :], last] if has_first else [last]

    def _stamp(self, from_caller: bool, count: int, head: Bytes) -> bytes:
        text = b"".join([_PLACE.pack(from_caller, count), head])
        return hashlib.blake2b(text, key=self._stamp_key, digest_size=_STAMP_BYTES).digest()
