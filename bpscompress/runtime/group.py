"""Workers that make calls together: all of a job's, or some of them."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from .._errors import ConfigError
from .._limits import check_name
from .._log import listed
from ..checkpoint.registry import Registry
from ..compression import cuda
from ..compression.parse import parse_spec
from ..compression.partition import Array
from ..exchange.engine import Engine
from ..exchange.members import members_of
from .handle import AnyArray, Handle, writable

Value = TypeVar("Value")


class Group:
    """Some of a job's workers, which exchange among themselves. `Job.group` makes one.

    Its calls take the same arguments as the functions of the same names in `bpscompress`. Names
    belong to the group, so groups of different ranks may both use "w", and `root_rank` counts
    within the group.

    Example:
        >>> even = bps.default_job().group(range(0, bps.size(), 2))
        >>> if even.is_member:
        ...     even.push_pull(gradient, "w")
    """

    def __init__(self, engine: Engine, registry: Registry, prefix: str = "") -> None:
        self.engine, self.registry = engine, registry  # for front ends and algorithms
        self._prefix, self._made_after = prefix, engine.resumes

    @property
    def ranks(self) -> Sequence[int]:
        """The members' ranks in the job, in rising order."""
        return members_of(self._prefix, self.engine.size)

    @property
    def is_member(self) -> bool:
        """Whether this worker belongs to the group. Only members may make its calls."""
        return self.engine.rank in self.ranks

    @property
    def rank(self) -> int:
        """This worker's number within the group, from 0."""
        if not self.is_member:
            raise ConfigError(
                f"worker {self.engine.rank} has no rank in the group of {listed(self.ranks)}; "
                "ask is_member first"
            )
        return self.ranks.index(self.engine.rank)

    @property
    def size(self) -> int:
        """The number of workers in the group."""
        return len(self.ranks)

    def declare(self, name: str, **params: object) -> None:
        """Sets how a name is compressed."""
        self.engine.declare(
            self.full_name(name), parse_spec(check_name(name), params).with_kernel(name)
        )

    def push_pull_async(
        self,
        array: AnyArray,
        name: str,
        average: bool = True,
        lr: float | None = None,
        priority: int = 0,
    ) -> Handle[AnyArray]:
        """Starts `push_pull`, and returns at once."""
        metadata, on_device = writable(name, array)
        operation = self.engine.sum(self.full_name(name), metadata, average, lr, priority)
        return Handle(self.engine, operation, array, on_device)

    def push_pull(
        self,
        array: AnyArray,
        name: str,
        average: bool = True,
        lr: float | None = None,
        priority: int = 0,
    ) -> AnyArray:
        """Replaces `array` with its average or sum over the members, and returns it."""
        return self.push_pull_async(array, name, average, lr, priority).wait()

    def broadcast(self, array: AnyArray, name: str, root_rank: int = 0) -> AnyArray:
        """Replaces `array` with the root's, bit for bit, and returns it."""
        metadata, on_device = writable(name, array)
        operation = self.engine.broadcast(self.full_name(name), metadata, root_rank)
        return Handle(self.engine, operation, array, on_device).wait()

    def allgather(self, array: object, name: str) -> Array:
        """The members' arrays in rank order, joined along the first dimension."""
        if on_device := cuda.find(name, array):
            on_device.wait()
            array = on_device.to_host()
        return self.engine.allgather(np.asarray(array), self.full_name(name))

    def broadcast_object(self, obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
        """Returns a copy of the root's object."""
        name = self.full_name(name or "broadcast_object()")
        return self.engine.gather_objects(obj, name, self.engine.checked_root(name, root_rank))[0]

    def allgather_object(self, obj: Value, name: str | None = None) -> list[Value]:
        """Returns every member's object, in rank order."""
        return self.engine.gather_objects(obj, self.full_name(name or "allgather_object()"))

    def barrier(self) -> None:
        """Returns once every member has called it."""
        self.engine.barrier(self.full_name("barrier()"))

    def full_name(self, name: str) -> str:
        """What the group's name is called in the job, as in `stats()` and in messages."""
        if not self._prefix:
            return name
        if self._made_after != self.engine.resumes:
            raise ConfigError("this group was made before resume(); make it again")
        return self._prefix + check_name(name)
