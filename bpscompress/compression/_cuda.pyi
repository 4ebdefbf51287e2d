from typing import TypeAlias

# format, data, type, payload, round, scale, mu, momentum, ratio, residual, owed, sender,
# and the momentum and the residual to read from, or 0
EncodeRecord: TypeAlias = tuple[
    int, int, str, memoryview, int, float, float, int, float, int, int, int, int, int
]
# format, payload, data, type, divisor, scale, saturate
DecodeRecord: TypeAlias = tuple[int, memoryview, int, str, float, float, bool]

RUNTIME: int

class Queue:
    seconds: float
    def close(self) -> None: ...
    def encode(self, records: list[EncodeRecord]) -> list[tuple[bool, int]]: ...
    def decode(self, records: list[DecodeRecord]) -> list[bool]: ...
