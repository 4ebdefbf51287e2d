"""Makes a framework and the job agree on who the workers are."""

from .._errors import ConfigError
from .._log import counted
from ..runtime.default import coming_rank_info, default_job, init
from ..runtime.job import Job
from ..settings import RankInfo, read_role, torch_group
from ..settings.launchers import TORCHRUN
from ..settings.variables import Variables


def place_among_servers() -> RankInfo | None:
    """This worker's, if it was started for a job with servers, of which no framework knows."""
    if read_role() != "worker" or Variables(None).text(TORCHRUN):
        return None
    return coming_rank_info(None)


def join(framework: str, rank: int, size: int, remedy: str) -> Job:
    """Raises unless the framework, which deals out the data, sees the same workers as the job."""
    init("torch" if size > 1 and torch_group() and not read_role() else None)
    job = default_job()
    if job.engine.formations:
        raise ConfigError(
            f"{framework} cannot change its workers while it runs, so leave --min-workers out. "
            "Restart the job from a checkpoint, or use LocalSteps in a loop of your own"
        )
    if (rank, size) != (job.rank, job.size):
        raise ConfigError(
            f"this is worker {job.rank} of {job.size}, but {framework} takes it for number {rank} "
            f"of {counted(size, 'worker')}, so they would not train together. {remedy}"
        )
    return job


def refuse_sharding(what: str) -> ConfigError:
    return ConfigError(
        f"{what} is not supported by this adapter, which needs the whole model on each worker. "
        "For FSDP2, use LocalSteps or DistributedOptimizer with group=, as in docs/sharding.md"
    )
