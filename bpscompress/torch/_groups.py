"""The workers among which a model is exchanged: all of the job's, or those in `group=`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakKeyDictionary

from .._errors import ConfigError
from .._log import listed
from ..algorithms.replicas import check_same
from ..exchange.members import prefix_for
from ..frontend.process_sets import ProcessSet, group_for_training
from ..runtime.group import Group
from ..runtime.job import Job
from ._import import Tensor, dist
from ._sharding import is_sharded, local

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

AnyGroup: TypeAlias = "dist.ProcessGroup | DeviceMesh | Group | ProcessSet | None"

_RECIPE = (
    'Make a mesh of two dimensions, call fully_shard(..., mesh=mesh["shard"]), and pass '
    'group=mesh["replicate"]'
)
_groups: WeakKeyDictionary[Job, dict[tuple[int, str], Group]] = WeakKeyDictionary()


def group_of(job: Job, given: AnyGroup) -> Group:
    """The same ranks always give the same object. It involves no other worker."""
    ranks = _ranks_of(job, group_for_training(given) if isinstance(given, ProcessSet) else given)
    if job.rank not in ranks:
        raise ConfigError(f"worker {job.rank} is not in the group that it has passed as group=")
    if len(ranks) == job.size:
        return job
    job.engine.serve_groups()
    prefix = prefix_for(ranks)
    made = Group(job.engine, job.registry, prefix)
    return _groups.setdefault(job, {}).setdefault((job.engine.resumes, prefix), made)


def check_shards(group: Group, named: Iterable[tuple[str, Tensor]]) -> None:
    """Raises unless the members are replicas, which hold the same part of each tensor. If any
    tensor is sharded, all members call this."""
    parts, others = {}, {*group.ranks} - {group.engine.rank}
    for name, tensor in named:
        if not is_sharded(tensor):
            continue
        mesh = tensor.device_mesh
        if both := others.intersection(mesh.mesh.flatten().tolist()):
            raise ConfigError(
                f"{name} is a DTensor that FSDP already spreads or averages over this worker and "
                f"{listed(sorted(both), 4)}, so they cannot also exchange it. {_RECIPE}"
            )
        parts[name] = f"part {mesh.get_coordinate()}, {tuple(local(tensor).shape)}"
    if parts:
        check_same(group, "shards", parts)


def _ranks_of(job: Job, given: AnyGroup) -> list[int]:
    if given is None or isinstance(given, Group):
        return [*(given or job).ranks]
    from torch.distributed.device_mesh import DeviceMesh

    if isinstance(given, DeviceMesh):
        if given.ndim != 1:
            raise ConfigError(f"group= takes one dimension of a mesh, not {given.ndim}. {_RECIPE}")
        given = given.get_group()
    outsider: object = dist.GroupMember.NON_GROUP_MEMBER  # a number, whatever the stubs say
    if given == outsider:
        return []
    if not isinstance(given, dist.ProcessGroup):
        raise ConfigError(
            f"group= takes a process group or a dimension of a DeviceMesh, not {given!r}"
        )
    if (size := dist.get_world_size()) != job.size:
        raise ConfigError(f"the script's process group has {size} ranks, and the job {job.size}")
    ranks = sorted(dist.get_process_group_ranks(given))
    if len(ranks) < size and dist.get_rank() != job.rank:
        raise ConfigError(
            f"worker {job.rank} has the rank {dist.get_rank()} in torch.distributed; pass "
            "rank=bps.rank() to init_process_group"
        )
    return ranks
