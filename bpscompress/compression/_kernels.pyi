from typing import Any

from numpy.typing import NDArray

def available() -> list[str]: ...

class Kernel:
    @property
    def payload_size(self) -> int: ...
    def __init__(
        self,
        kernels: str,
        codec: str,
        values: str,
        n: int,
        k: int,
        key: int,
        scaling: bool,
        plain: bool,
    ) -> None: ...
    def encode(
        self,
        data: NDArray[Any],
        type: str,
        payload: memoryview,
        round: int,
        scale: float,
        divisor: float,
        mu: float,
        momentum: NDArray[Any] | None,
        ratio: float,
        residual: NDArray[Any] | None,
        owed_bits: int,
    ) -> tuple[bool, int]: ...
    def check(self, payload: memoryview) -> None: ...
    def decode(
        self,
        payload: memoryview,
        data: NDArray[Any],
        type: str,
        divisor: float,
        scale: float,
        add: bool,
        saturate: bool,
    ) -> bool: ...
