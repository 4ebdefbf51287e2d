"""What a worker and a server send each other opens only whole, once, and in its own place."""

import hmac
import struct

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bpscompress.transport import sealing
from bpscompress.transport.envelopes import Sealer

KEY = bytes(range(32))


def on_the_wire(piece):
    return [memoryview(bytes(frame)) for frame in piece]


def opened(stamps, frames):
    piece = stamps.opened(frames)
    return piece and [bytes(frame) for frame in piece]


def line_between(caller, listener):
    hello = on_the_wire((here := caller.new_line()).put_on(caller.seal([b"hello"])))
    there = listener.answered_line(hello)
    assert opened(there, hello) == [b"hello"]
    return here, there


@pytest.mark.parametrize("piece", [[b""], [b"", b""], [b"12345678", b"x" * 40_000], [b"y" * 10**6]])
def test_a_piece_is_sealed_once_and_opens_on_every_line(piece, monkeypatch):
    monkeypatch.setattr(sealing, "_RECORDS_PER_KEY", 2)
    server = Sealer(KEY)
    lines = [line_between(Sealer(KEY), server) for _ in range(3)]
    sealed = [server.seal(piece) for _ in range(5)]
    assert len({bytes(body) for _, body in sealed}) == 5
    for each in (*sealed, sealed[0]):  # as after a break
        assert [opened(a, on_the_wire(b.put_on(each))) for a, b in lines] == [piece] * 3


def test_it_is_aes_gcm_under_a_key_from_the_salt():
    head, body = Sealer(KEY).seal([b"a gradient"])
    salt, number, _ = struct.unpack("<16sQ?", head)
    key = hmac.digest(KEY, f"{salt.hex()} 0".encode() + b"\1", "sha256")  # HKDF's expansion
    assert AESGCM(key).decrypt(number.to_bytes(12, "little"), bytes(body), head) == b"a gradient"


def test_nothing_opens_that_was_altered_moved_or_made_without_the_key():
    worker, server = Sealer(KEY), Sealer(KEY)
    (here, there), (elsewhere, _) = line_between(worker, server), line_between(worker, server)
    first, second = (on_the_wire(here.put_on(worker.seal([b"len", x]))) for x in (b"1st", b"2nd"))
    forged = [
        second,
        [first[0], second[1]],
        first[:1],
        [*first, first[1]],
        [first[0], first[1][:3]],
    ]
    forged.append(on_the_wire(elsewhere.put_on(worker.seal([b"len", b"1st"]))))
    forged += [on_the_wire(there.put_on(server.seal([b"len", b"1st"]))) for _ in range(2)]
    for which, frame in enumerate(first):
        for at in range(len(frame)):
            (altered := [bytearray(x) for x in first])[which][at] ^= 1
            forged.append(on_the_wire(altered))
    assert not any(opened(there, frames) for frames in forged)
    assert [opened(there, x) for x in (first, first, second)] == [
        [b"len", b"1st"],
        None,
        [b"len", b"2nd"],
    ]
    stranger = Sealer(bytes(32))
    hello = on_the_wire(stranger.new_line().put_on(stranger.seal([b"hello"])))
    assert server.answered_line(hello).opened(hello) is None
