"""The `Backend` for Keras on PyTorch."""

from collections.abc import Callable, Sequence
from typing import SupportsFloat, cast

from .._errors import ConfigError
from ..algorithms.base import SumFor
from ..compression.partition import Array
from ..exchange.engine import Engine
from ..frontend.collectives import Reduction
from ..frontend.options import NoCast
from ..frontend.process_sets import ProcessSet, members, root_in
from ..torch import _starts
from ..torch._handles import result_of
from ..torch._import import torch
from ..torch._tensors import InPlace, as_array, as_tensor
from ._import import keras
from ._results import Results
from ._types import Function, Variable

_Tensors = Sequence[torch.Tensor | None]


def check_usable() -> None:
    pass


def uncompiled(function: Function) -> Function:
    plain: Callable[..., object] = torch.compiler.disable(function)
    return cast(Function, plain)


def dense(value: object) -> tuple[torch.Tensor, bool]:
    try:
        tensor = value if isinstance(value, torch.Tensor) else keras.ops.convert_to_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"expected a tensor, an array or numbers: {error}") from None
    return (tensor, False) if tensor.layout == torch.strided else (tensor.to_dense(), True)


def exchange(
    function: Callable[[_Tensors, list[float], bool], _Tensors | None],
    gradients: _Tensors,
    numbers: Sequence[SupportsFloat],
    then: Callable[[_Tensors], None],
    always: bool,
) -> None:
    tensors = [None if each is None else each.detach() for each in gradients]
    if (results := function(tensors, [float(each) for each in numbers], False)) is not None:
        then(results)


def zeros(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    tensor: torch.Tensor = keras.ops.zeros(shape, dtype)
    return tensor


def from_host(array: Array, dtype: str) -> torch.Tensor:
    tensor: torch.Tensor = keras.ops.convert_to_tensor(array, dtype)
    return tensor


def is_finite(result: torch.Tensor) -> bool:
    return bool(result.isfinite().all())


def start(
    engine: Engine, name: str, tensor: torch.Tensor, sum_for: SumFor, results: Results
) -> Callable[[], torch.Tensor]:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if not tensor.is_cpu:
        return InPlace(engine, name, tensor.clone(), sum_for).wait
    wait = results.start(engine, as_array(name, tensor), sum_for)
    if tensor.dtype == torch.bfloat16:  # its tensor holds only a view of the array
        return lambda: as_tensor(wait().copy(), tensor.dtype)
    return lambda: torch.from_numpy(wait())


def assign(variables: Sequence[Variable], function: Callable[[list[Array]], list[Array]]) -> None:
    tensors = [dense(variable)[0] for variable in variables]
    results = function([as_array("a variable", each.detach().cpu()) for each in tensors])
    for variable, tensor, result in zip(variables, tensors, results, strict=True):
        variable.assign(as_tensor(result, tensor.dtype).to(tensor.device))


def allreduce(tensor: torch.Tensor, how: Reduction) -> torch.Tensor:
    return result_of(tensor, _starts.reduce(tensor, how, NoCast()))


def reducescatter(tensor: torch.Tensor, how: Reduction) -> torch.Tensor:
    return result_of(tensor, _starts.reduce_and_scatter(tensor, how, NoCast()))


def broadcast(
    tensor: torch.Tensor, among: ProcessSet, root_rank: int, name: str | None
) -> torch.Tensor:
    root = root_in(group := members(among), root_rank)
    return result_of(tensor, _starts.broadcast(tensor, group, root, name))


def allgather(tensor: torch.Tensor, among: ProcessSet, name: str | None) -> torch.Tensor:
    return result_of(tensor, _starts.gather(tensor, members(among), name))
