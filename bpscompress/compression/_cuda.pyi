from typing import Any

RUNTIME: int

class Queue:
    seconds: float
    def encode(self, records: list[tuple[Any, ...]]) -> list[tuple[bool, int]]: ...
    def decode(self, records: list[tuple[Any, ...]]) -> list[bool]: ...
