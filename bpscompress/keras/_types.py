"""What this package uses of Keras's objects, which have no annotations, and of a back end."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, SupportsFloat, TypeVar

from ..algorithms.base import SumFor
from ..compression.partition import Array
from ..exchange.engine import Engine
from ..frontend.collectives import Reduction
from ..frontend.process_sets import ProcessSet
from ._results import Results

Function = TypeVar("Function", bound=Callable[..., object])


class Tensor(Protocol):
    """A back end's. Inside an `Exchange` on TensorFlow, it is a NumPy array."""

    dtype: object

    def __iadd__(self, other: "Tensor") -> "Tensor": ...
    def __mul__(self, factor: float) -> "Tensor": ...


class Variable(Protocol):
    """Keras's or TensorFlow's."""

    dtype: object
    name: str
    shape: Sequence[int]

    def __float__(self) -> float: ...
    def __int__(self) -> int: ...
    def __mul__(self, factor: float) -> Tensor: ...
    def assign(self, value: object) -> object: ...
    def numpy(self) -> Array: ...


class Optimizer(Protocol):
    built: bool
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    gradient_accumulation_steps: int | None
    inner_optimizer: "Optimizer"  # only a loss scaler has it
    learning_rate: SupportsFloat
    momentum: float  # only some have it
    name: str
    variables: list[Variable]  # the first is the count of updates, as in Keras's files

    def add_variable(self, shape: Sequence[int], dtype: object, name: str) -> Variable: ...
    def build(self, variables: list[Variable]) -> None: ...
    def scale_loss(self, loss: float) -> SupportsFloat: ...


class Store(Protocol):
    """One object's group in a file."""

    def __getitem__(self, key: str) -> object: ...
    def __setitem__(self, key: str, value: Array) -> None: ...
    def keys(self) -> Sequence[str]: ...


OptionalTensors = Sequence[Tensor | None]
Apply = Callable[[Iterable[Tensor | None], list[Variable] | None], None]

# Takes the gradients, the numbers, and whether a graph has fixed which gradients there are.
# Returns the results, or None if the round has more passes to come.
Exchange = Callable[[OptionalTensors, list[float], bool], OptionalTensors | None]


class Backend(Protocol):
    """What differs between Keras's back ends. Each is a module with these functions."""

    def check_usable(self) -> None:
        """Raises if gradients cannot be exchanged from here."""

    def uncompiled(self, function: Function) -> Function:
        """Keeps the back end's compiler from rewriting the function."""

    def dense(self, value: object) -> tuple[Tensor, bool]:
        """As a dense tensor, and whether it was sparse."""

    def exchange(
        self,
        function: Exchange,
        gradients: OptionalTensors,
        numbers: Sequence[SupportsFloat],
        then: Callable[[OptionalTensors], None],
        always: bool,
    ) -> None:
        """Runs `function` in each step, and `then` on any results, which there may `always` be."""

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """Of the kind that an `Exchange` is handed."""

    def from_host(self, array: Array, dtype: str) -> Tensor:
        """Of that kind too. It may be the array itself."""

    def is_finite(self, result: Tensor) -> bool:
        """For what `start` has waited for."""

    def start(
        self, engine: Engine, name: str, tensor: Tensor, sum_for: SumFor, results: Results
    ) -> Callable[[], Tensor]:
        """Never while a graph is traced. The tensor stays as it is, and the function waits."""

    def assign(
        self, variables: Sequence[Variable], function: Callable[[list[Array]], list[Array]]
    ) -> None:
        """`function` gets their values, leaves those alone, and returns the new ones."""

    def allreduce(self, tensor: Tensor, how: Reduction) -> Tensor: ...

    def reducescatter(self, tensor: Tensor, how: Reduction) -> Tensor: ...

    def broadcast(
        self, tensor: Tensor, among: ProcessSet, root_rank: int, name: str | None
    ) -> Tensor: ...

    def allgather(self, tensor: Tensor, among: ProcessSet, name: str | None) -> Tensor: ...


class Backward(Protocol):
    """For a back end that tells of each gradient as the backward pass makes it."""

    def is_next(self) -> bool:
        """Whether the loss that is being scaled goes straight into a backward pass and `apply`."""

    def watch(
        self,
        loss: object,
        variables: Sequence[Variable | None],
        arrived: Callable[[int, Tensor], None],
    ) -> Callable[[], None]:
        """`arrived` gets each of its gradients with the index, until the result is called."""

    def mark(self, gradient: Tensor) -> object:
        """It is equal only for the same memory with the same values, while that is held."""
