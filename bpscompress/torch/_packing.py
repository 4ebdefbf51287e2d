"""A worker's saved state in a form that suits `torch.save` and `torch.distributed.checkpoint`.

The latter keeps one rank's value for each key, loads only the keys that it is offered, and expects
a tensor to keep its size. So the state lies under a key with the rank in it, that key is there even
before there is any state, and the tensor is inside a tuple, which is stored whole.
"""

from collections.abc import Mapping

from .._errors import ConfigError, PayloadError
from .._log import log
from ..checkpoint import worker_state
from ..compression.partition import Array
from ..runtime.default import default_job
from ..runtime.group import Group
from ..runtime.job import Job
from ._import import Tensor, torch

KEY = "compression_state"

# The same state again. A rank that finds none of its own takes the momenta and the counters here.
_ANY_RANK = "any_rank"

Packed = dict[str, tuple[Tensor]]


def pack(saved: Array | None, rank: int, group: Group | None = None) -> Packed:
    own, part = _in_tuple(saved), _part(group)
    return {f"{part}rank_{rank}": own, part + _ANY_RANK: own}


def unpack(packed: object, rank: int | None, group: Group | None = None) -> Array | None:
    """Without a `rank` it is the state of whichever worker saved it."""
    if packed is None:
        return None
    part = _part(group)
    if isinstance(packed, tuple | list):  # stored without its keys, it still names its rank
        packed = {part + _ANY_RANK: packed}
    if isinstance(packed, Mapping) and (parts := _parts_in(packed)):
        if rank is None:
            part = parts[0]
        elif part not in parts:
            log.warning(
                "the compression state was saved for other groups of workers, and is left out"
            )
            return None
        for_all = packed[part + _ANY_RANK]
        match packed.get(f"{part}rank_{rank}", for_all), for_all:
            case [Tensor(dtype=torch.uint8) as own], [Tensor(dtype=torch.uint8) as anyones]:
                return next((each.cpu().numpy() for each in (own, anyones) if len(each)), None)
    raise PayloadError(f"the state dict's {KEY!r} is damaged: it must hold tensors of uint8")


def for_others(packed: object) -> Packed:
    """Without the residuals, which no other worker takes."""
    saved = unpack(packed, None)
    part = _parts_in(packed)[0] if isinstance(packed, Mapping) else ""
    return {part + _ANY_RANK: _in_tuple(None if saved is None else worker_state.for_others(saved))}


def is_empty(packed: Packed) -> bool:
    return not any(len(tensor) for (tensor,) in packed.values())


def _part(group: Group | None) -> str:
    """Each group has another part of the model. Its name outlasts a change in the number of
    replicas, but not in the number of parts."""
    if group is None or group.size == group.engine.size:
        return ""
    first, workers = group.ranks[0], group.engine.size
    stride = group.ranks[1] - first if group.size > 1 else 1
    span = stride * group.size
    if [*group.ranks] != [*range(first, first + span, stride)] or first % span >= stride:
        return f"from({first}/{workers})"
    # It is a dimension of a mesh, and this is its place in the other dimensions.
    return f"part({first // span * stride + first % span}/{workers // group.size})"


def _parts_in(packed: Mapping[object, object]) -> list[str]:
    return [str(key).removesuffix(_ANY_RANK) for key in packed if str(key).endswith(_ANY_RANK)]


def _in_tuple(saved: Array | None) -> tuple[Tensor]:
    return (torch.empty(0, dtype=torch.uint8) if saved is None else torch.from_numpy(saved),)


def packed_in(state_dict: object, owner: str) -> object:
    if not isinstance(state_dict, Mapping) or KEY not in state_dict:
        raise ConfigError(f"expected what {owner}.state_dict() returned")
    return state_dict[KEY]


class JobState:
    """All of this worker's residuals and momenta, for `torch.distributed.checkpoint`.

    An optimizer's state dict already has those of its own gradients. This object also covers the
    names that the script compresses itself, with `declare` and `push_pull`.

    Args:
        job: By default, the job that `init` has joined.

    Example:
        >>> state = {"model": model, "compression": bps.JobState()}
        >>> torch.distributed.checkpoint.save(state, checkpoint_id="checkpoint")
        >>> torch.distributed.checkpoint.load(state, checkpoint_id="checkpoint")
    """

    def __init__(self, job: Job | None = None) -> None:
        if not isinstance(job, Job | None):
            raise ConfigError(f"JobState takes a Job, not {type(job).__name__}")
        self._job = job

    def state_dict(self) -> dict[str, Packed]:
        """A copy of the state. It waits for no other worker."""
        job = self._job or default_job()
        return {KEY: pack(job.state_dict().get(KEY), job.rank)}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Takes what `state_dict` gave. From another worker's, it takes all but the residuals."""
        job = self._job or default_job()
        saved = unpack(packed_in(state_dict, "JobState"), job.rank)
        job.load_state_dict({} if saved is None else {KEY: saved})
