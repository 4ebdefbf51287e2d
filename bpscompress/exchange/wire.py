"""Data messages: any number of entries, each a fixed header and a raw body."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._errors import PayloadError

# Kinds of entry.
DEFINE, PUSH, RESULT, RECEIPT, TIMES, NOTE, RESTORE = 1, 2, 3, 4, 5, 6, 7
WITHDRAW, RETURNED, DROPPED, FORGET, BLOCKED, QUESTION, COUNTS = 8, 9, 10, 11, 12, 13, 14
CHECK, DISPUTED, RETRACT, RETRACTED, JOINED, BEGUN = 15, 16, 17, 18, 19, 20
# Flags of a push, of a result and of a withdrawal. A push with neither of the first two may have
# its weight in place of the learning rate.
LR_HERE, LR_IN_FILE, TRACED, TENTATIVE, TAKES_BACK, OPTIONAL = 1, 2, 4, 8, 16, 32
EXTENDS, CARRIED = 64, 128
OVERFLOW, PARTIAL = 1, 2  # the body of a partial result begins with the ranks that it lacks
SEND_BACK = 1

# A server acknowledges each message of this size or more, and only those count as in flight.
ACKNOWLEDGED_BYTES = 16384

HEADER = struct.Struct("<BBxxIIIQd")
HEADER_BYTES = HEADER.size
RANK = struct.Struct("<I")  # the body of a carried push that repeats another
MOMENTS = struct.Struct("<4d")  # the body of TIMES, which comes before a traced push's result


@dataclass(slots=True)
class Entry:
    kind: int
    flags: int
    tensor: int
    partition: int
    sequence: int  # how many calls came before on this name
    lr: float
    body: memoryview


def header(
    kind: int,
    length: int = 0,
    tensor: int = 0,
    partition: int = 0,
    sequence: int = 0,
    flags: int = 0,
    lr: float = 0.0,
) -> bytes:
    return HEADER.pack(kind, flags, tensor, partition, sequence, length, lr)


def packed_ranks(ranks: Sequence[int]) -> bytes:
    return b"".join(map(RANK.pack, (len(ranks), *ranks)))


def split_ranks(body: memoryview) -> tuple[list[int], memoryview]:
    """What `packed_ranks` has put in front, and the rest."""
    end = RANK.size * (1 + RANK.unpack_from(body)[0])
    return [rank for (rank,) in RANK.iter_unpack(body[RANK.size : end])], body[end:]


def entries(message: memoryview) -> Iterator[Entry]:
    offset, end = 0, len(message)
    while offset < end:
        start = offset + HEADER_BYTES
        if start > end:
            raise PayloadError("a message ends inside a header")
        kind, flags, tensor, partition, sequence, length, lr = HEADER.unpack_from(message, offset)
        offset = start + length
        if offset > end:
            raise PayloadError("a message ends inside a payload")
        yield Entry(kind, flags, tensor, partition, sequence, lr, message[start:offset])
