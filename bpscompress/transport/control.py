"""Control messages: a magic word, the protocol's version, and a JSON object with a `type`.

A `body` of bytes may follow the object, after a zero byte.
"""

import json
import struct
from typing import Any

VERSION = 5
REASON_LENGTH = 20_000  # a longer cause of failure is cut short

_HEADER = struct.Struct("<4sH")
_MAGIC = b"BPSC"

Control = dict[str, Any]


def encode(message: Control) -> bytes:
    fields = {key: value for key, value in message.items() if key != "body"}
    tail = (b"\0", message["body"]) if "body" in message else ()
    return b"".join([_HEADER.pack(_MAGIC, VERSION), json.dumps(fields).encode(), *tail])


def decode(data: bytes) -> Control | None:
    """None for bytes that are not ours. A message of another version has the type `foreign`."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        return None
    if (version := _HEADER.unpack_from(data)[1]) != VERSION:
        return {"type": "foreign", "version": version}
    text, has_body, body = data[_HEADER.size :].partition(b"\0")
    try:
        message = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if (
        not isinstance(message, dict)
        or not isinstance(message.get("type"), str)
        or "body" in message
    ):
        return None
    return message | {"body": body} if has_body else message
