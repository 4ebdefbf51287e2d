"""Calls on tensors and variables, for a given back end. Keras's and TensorFlow's modules offer them
with different signatures."""

from collections.abc import Iterable

from .._log import counted
from ..compression.partition import Array
from ..frontend.collectives import Reduction
from ..frontend.options import Op, checked_cast, read_op
from ..frontend.process_sets import ProcessSet, members, root_in
from ._types import Backend, Tensor, Variable
from ._worker_state import broadcast_states, owners_of


def reduction(
    among: ProcessSet,
    op: Op | None,
    average: bool | None,
    name: str | None,
    before: float,
    after: float,
) -> Reduction:
    return Reduction(among, read_op(op, average), name, (float(before), float(after)))


def reduce(
    backend: Backend, value: object, how: Reduction, compression: object, scatters: bool = False
) -> Tensor:
    cast = checked_cast(how.name or "allreduce", compression)
    sent, context = cast.compress(backend.dense(value)[0])
    call = backend.uncompiled(backend.reducescatter if scatters else backend.allreduce)
    restored: Tensor = cast.decompress(call(sent, how), context)
    return restored


def broadcast(
    backend: Backend, value: object, root_rank: int, name: str | None, among: ProcessSet
) -> Tensor:
    return backend.uncompiled(backend.broadcast)(backend.dense(value)[0], among, root_rank, name)


def allgather(backend: Backend, value: object, name: str | None, among: ProcessSet) -> Tensor:
    return backend.uncompiled(backend.allgather)(backend.dense(value)[0], among, name)


def broadcast_variables(
    backend: Backend, variables: Iterable[Variable], root_rank: int, among: ProcessSet
) -> None:
    """A distributed optimizer's momentum in front and passes so far go with its variables."""
    variables = list(variables)
    owners = owners_of(variables)

    def roots(own: list[Array]) -> list[Array]:
        root = root_in(group := members(among), root_rank)
        count, engine = (
            group.broadcast_object(len(own), root, "broadcast/variables()"),
            group.engine,
        )
        if count != len(own):
            engine.fail(
                f"has {counted(len(own), 'variable')} to broadcast, and worker {root_rank} "
                f"{count}. Build the model and the optimizer on all workers first"
            )
        broadcast_states(group, owners, own, root)
        arrays, operations = [array.copy() for array in own], []
        for index, array in enumerate(arrays):
            name = group.full_name(f"broadcast/variable({index})")
            operations.append(engine.broadcast(name, (array.dtype, array.shape), root))
            engine.start(operations[-1], array)
        for operation in operations:
            engine.wait(operation)
        return arrays

    backend.uncompiled(backend.assign)(variables, roots)
