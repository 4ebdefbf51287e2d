"""Control messages: a magic word, the protocol's version, and a JSON object with a `type`."""

import json
import struct
from typing import Any

VERSION = 3
REASON_LENGTH = 20_000  # a longer cause of failure is cut short

_HEADER = struct.Struct("<4sH")
_MAGIC = b"BPSC"

Control = dict[str, Any]


def encode(message: Control) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION) + json.dumps(message).encode()


def decode(data: bytes) -> Control | None:
    """None for bytes that are not ours. A message of another version has the type `foreign`."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        return None
    if (version := _HEADER.unpack_from(data)[1]) != VERSION:
        return {"type": "foreign", "version": version}
    try:
        message = json.loads(data[_HEADER.size :])
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) and isinstance(message.get("type"), str) else None
