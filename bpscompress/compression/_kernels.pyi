from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

def available() -> list[str]: ...
def in_standard_mode(function: Callable[..., Any], *arguments: Any) -> Any: ...
def uncleared(size: int) -> bytearray: ...

class Kernel:
    @property
    def payload_size(self) -> int: ...
    @property
    def address(self) -> int: ...
    def __init__(
        self,
        kernels: str,
        codec: str,
        values: str,
        n: int,
        *,
        plain: bool = ...,
        k: int = ...,
        key: int = ...,
        scaling: bool = ...,
        block: int = ...,
        levels: int = ...,
        natural: bool = ...,
        l2: bool = ...,
        user_bytes: int = ...,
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
        sender: int,
        old_momentum: NDArray[Any] | None = ...,
        old_residual: NDArray[Any] | None = ...,
    ) -> tuple[bool, int]: ...
    def reduce(
        self,
        payloads: Sequence[memoryview],
        result: memoryview,
        round: int,
        divisor: float,
        ratio: float,
        residual: NDArray[Any] | None,
        owed_bits: int,
    ) -> tuple[bool, int]: ...
    def stamp(self, payload: memoryview, round: int, finite: bool) -> None: ...
    def check(self, payload: memoryview) -> tuple[int, bool]: ...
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
