"""Horovod's process sets, which are the default job's groups under other names."""

import operator
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from .._errors import ConfigError
from .._log import listed
from ..exchange.members import prefix_for
from ..runtime.default import default_job, is_initialized
from ..runtime.group import Group
from ..runtime.job import Job


class ProcessSet:
    """Some of the workers, for the `process_set` of a call or an optimizer.

    Pass it to `init(process_sets=[...])` or to `add_process_set`, on all workers, before its use.

    Args:
        ranks_or_comm: The members' ranks in the job, in any order.

    Example:
        >>> even = bps.add_process_set(range(0, bps.size(), 2))
        >>> if even.included():
        ...     mean = bps.allreduce(tensor, process_set=even)
    """

    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self._ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ConfigError(
                f"a ProcessSet takes a list of ranks, not {ranks_or_comm!r}"
            ) from None

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def __deepcopy__(self, memo: object) -> "ProcessSet":
        return self

    @property
    def ranks(self) -> list[int]:
        """The members' ranks in the job, in rising order."""
        is_whole = self is global_process_set and is_initialized()
        return list(default_job().ranks if is_whole else self._ranks)

    @property
    def process_set_id(self) -> int | None:
        """Its number in the job, or None unless it has been added."""
        if self is global_process_set:
            return 0
        return _added().get(self, (None,))[0] if is_initialized() else None

    def size(self) -> int | None:
        """The number of members, or None unless it has been added."""
        return None if self.process_set_id is None else _group_of(self).size

    def rank(self) -> int | None:
        """This worker's number among the members, or None unless it has been added."""
        return None if self.process_set_id is None else members(self).rank

    def included(self) -> bool:
        """Whether this worker is a member."""
        return default_job().rank in self.ranks


global_process_set = ProcessSet([])

_by_job: WeakKeyDictionary[Job, dict[ProcessSet, tuple[int, Group]]] = WeakKeyDictionary()
_alone: WeakKeyDictionary[Job, Group] = WeakKeyDictionary()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Makes a process set usable, and returns it. All workers call this, in the same order.

    Args:
        process_set: The set, or its members' ranks.

    Example:
        >>> first_two = bps.add_process_set([0, 1])
    """
    new = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if is_duplicate(new):
        raise ConfigError(f"there is a process set of the ranks {listed(new.ranks)} already")
    taken = {number for number, _ in _added().values()}
    _added()[new] = next(x for x in count(1) if x not in taken), default_job().group(new.ranks)
    return new


def remove_process_set(process_set: ProcessSet) -> bool:
    """Ends its use, and returns whether it was in use. The global one cannot be removed."""
    return _added().pop(_checked(process_set), None) is not None


def is_duplicate(process_set: ProcessSet) -> bool:
    return any(each.ranks == process_set.ranks for each in (global_process_set, *_added()))


def with_id(number: int) -> ProcessSet:
    return _find(f"the id {number}", lambda each: each.process_set_id == number)


def with_ranks(ranks: list[int]) -> ProcessSet:
    return _find(f"the ranks {listed(ranks)}", lambda each: each.ranks == ranks)


def _find(what: str, fits: Callable[[ProcessSet], bool]) -> ProcessSet:
    if (found := next(filter(fits, (global_process_set, *_added())), None)) is None:
        raise ConfigError(f"no process set has {what}; pass one to init() or add_process_set()")
    return found


def members(process_set: ProcessSet) -> Group:
    """Raises unless this worker may make calls in it."""
    if process_set is global_process_set:
        return default_job()
    if not (group := _group_of(process_set)).is_member:
        raise ConfigError(
            f"worker {group.engine.rank} is not in the process set of the ranks "
            f"{listed(group.ranks)}; ask its included() first"
        )
    return group


def root_in(group: Group, root_rank: Any) -> int:
    """Horovod counts a root's rank in the job, and a group within itself."""
    if isinstance(group, Job):
        return group.engine.checked_root("broadcast", root_rank)
    if root_rank not in group.ranks:
        raise ConfigError(
            f"root_rank is {root_rank!r}, but the process set has the ranks {listed(group.ranks)}"
        )
    return group.ranks.index(root_rank)


def group_for_training(process_set: ProcessSet) -> Group:
    """As in Horovod, a worker that is no member trains by itself."""
    if (group := _group_of(process_set)).is_member:
        return group
    job = default_job()
    return _alone.setdefault(job, Group(job.engine, job.registry, prefix_for([job.rank])))


def _group_of(process_set: ProcessSet) -> Group:
    if process_set is global_process_set:
        return default_job()
    if (found := _added().get(_checked(process_set))) is None:
        raise ConfigError(
            f"the process set of the ranks {listed(process_set.ranks)} is not in use. Pass it to "
            "init(process_sets=[...]) or add_process_set(), unless another has the same ranks"
        )
    return found[1]


def _added() -> dict[ProcessSet, tuple[int, Group]]:
    return _by_job.setdefault(default_job(), {})


def _checked(process_set: object) -> ProcessSet:
    if not isinstance(process_set, ProcessSet):
        raise ConfigError(f"process_set must be a ProcessSet, not {process_set!r}")
    return process_set
