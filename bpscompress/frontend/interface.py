"""What BytePS's and Horovod's interfaces mean in every framework."""

import operator
from collections.abc import Callable, Sequence, Set
from typing import Any, NoReturn

import numpy as np

from .. import _api
from .._errors import ConfigError
from .._log import listed
from ..runtime import default
from ..runtime.group import Group
from .process_sets import ProcessSet, add_process_set, is_duplicate

# Calls without a name take turns with this many names, so that they leave nothing behind.
_UNNAMED = 64


def init(
    lazy: object = True,
    *,
    backend: str | None = None,
    comm: object = None,
    process_sets: object = None,
) -> None:
    """Joins the job that the launcher describes, or starts a job of one.

    It returns once every worker and server has joined. Calling it again does nothing.

    Args:
        lazy: BytePS's argument, which makes no difference. Horovod's `comm` may stand here too.
        backend: "ps" to insist on servers, or "torch" to exchange over `torch.distributed`.
        comm: Horovod's list of ranks, or an MPI communicator. The workers that pass the same one
            become a job of their own. All workers then pass one.
        process_sets: Those to use from the start. `add_process_set` can always add more.

    Example:
        >>> bps.init()
        >>> print(f"worker {bps.rank()} of {bps.size()}")
    """
    if isinstance(lazy, str):
        backend = lazy
    elif not isinstance(lazy, int | np.bool_ | None):
        comm = lazy
    is_dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    sets: Any = () if is_dynamic else process_sets or ()
    if not isinstance(sets, list | tuple) or not all(isinstance(x, ProcessSet) for x in sets):
        raise ConfigError(f'process_sets takes a list of ProcessSets or "dynamic", not {sets!r}')
    if comm is None:
        default.init(backend)
    else:
        default.init_part(backend, _ranks_of(comm))
    for each in sets:
        if not is_duplicate(each):
            add_process_set(each)


def _ranks_of(comm: Any) -> Callable[[Group], Sequence[int]]:
    if hasattr(comm, "allgather"):
        if not comm:
            raise ConfigError("init(comm): a null communicator would leave this worker out")
        return lambda job: comm.allgather(job.rank)
    try:
        ranks = [operator.index(rank) for rank in comm]
    except TypeError:
        raise ConfigError(
            f"init(comm) takes a list of ranks or an MPI communicator, not {comm!r}"
        ) from None
    return lambda job: ranks


def declare_if_set(name: str, **params: object) -> None:
    """Sets how a name is compressed. BytePS's scripts also declare names with no settings.

    Args:
        name: The name that `push_pull` will be given.
        **params: The settings that docs/compression.md lists.

    Example:
        >>> bps.declare("w", compressor="topk", k=0.01, ef="vanilla")
    """
    if params:
        _api.declare(name, **params)
    else:
        default.default_job().engine.check()


def name_for(name: str | None, call: str, group: Group) -> str:
    """In the job."""
    if name is None:
        name = f"{call}({group.engine.next_call(group.full_name(call)) % _UNNAMED})"
    return group.full_name(name)


def name_of_gradient(name: str | None) -> str | None:
    return name and f"{name}/gradient"


def check_same_names(group: Group, everyones: Sequence[Set[str]]) -> None:
    for rank, names in zip(group.ranks, everyones, strict=True):
        if odd := sorted(names ^ everyones[group.rank]):
            group.engine.fail(
                f"and worker {rank} disagree on what to broadcast: only one of them has "
                + listed(odd, 4)
            )


class _NotOffered(ConfigError, AttributeError):
    pass


def refusing(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a front end."""

    def refuse(name: str) -> NoReturn:
        raise _NotOffered(
            f"{name!r} is not offered by {module}; docs/migrating.md lists what is left out "
            "of BytePS's and Horovod's interfaces"
        )

    return refuse
