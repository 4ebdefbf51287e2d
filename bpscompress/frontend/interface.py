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
from ..settings import RankInfo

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
        comm: Horovod's list of ranks or MPI communicator. It must be the whole job.
        process_sets: Horovod's argument, which must be empty.

    Example:
        >>> bps.init()
        >>> print(f"worker {bps.rank()} of {bps.size()}")
    """
    if isinstance(lazy, str):
        backend = lazy
    elif not isinstance(lazy, int | np.bool_ | None):
        comm = lazy
    if process_sets:
        raise ConfigError("init(process_sets=...): process sets are not offered")
    if comm is not None:
        _check_whole_job(comm, default.coming_rank_info(backend))
    default.init(backend)


def _check_whole_job(comm: Any, rank_info: RankInfo) -> None:
    if hasattr(comm, "Get_size"):
        if not comm:
            raise ConfigError("init(comm): a null communicator would leave this worker out")
        rank, size = comm.Get_rank(), comm.Get_size()
        whole = (rank, size) == (rank_info.rank, rank_info.size)
        given = f"makes this process rank {rank} of {size}"
    else:
        try:
            ranks = [operator.index(rank) for rank in comm]
        except TypeError:
            raise ConfigError(
                f"init(comm) takes a list of ranks or an MPI communicator, not {comm!r}"
            ) from None
        whole, given = (
            ranks in ([], list(range(rank_info.size))),
            f"lists the ranks {listed(ranks)}",
        )
    if not whole:
        raise ConfigError(
            f"init(comm): it {given}, but this is worker {rank_info.rank} of {rank_info.size}. "
            "A part of a job, or another order of its ranks, is not offered; start just the "
            "workers that are to train together, and call init() without comm"
        )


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


def name_for(name: str | None, call: str) -> str:
    return (
        f"{call}({default.default_job().engine.next_call(call) % _UNNAMED})"
        if name is None
        else name
    )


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
