"""The default job, which the module-level functions and the front ends use."""

from collections.abc import Callable, Sequence
from threading import RLock

from .._errors import ConfigError
from ..settings import RankInfo, read_settings, torch_group
from .job import Job, check_backend
from .splitting import variables_for_part

_lock = RLock()
_job: Job | None = None


def default_job() -> Job:
    """The job that `init` has joined.

    Example:
        >>> bps.init()
        >>> first_two = bps.default_job().group([0, 1])
    """
    if _job is None or not (_job.is_active or _job.engine.suspended):
        raise ConfigError("there is no job; call init() first")
    engine = _job.engine
    is_alone = engine.size == 1 and not (engine.resumes or _job.is_apart)
    if is_alone and (group := torch_group()) and group[1] > 1:
        raise ConfigError(
            f"the script's process group has {group[1]} ranks, but each called init() before it "
            "was made, and so would train alone. Call init() after init_process_group()"
        )
    return _job


def is_initialized() -> bool:
    """Whether this process is in its default job: after `init` or `resume`, until it leaves."""
    return _job is not None and _job.is_active


def coming_rank_info(backend: str | None) -> RankInfo:
    """This worker's rank and the job's size, as they will be after `init`."""
    if not is_initialized():
        settings = read_settings("worker", backend=backend)
        if not (settings.cluster and settings.cluster.is_served):
            return settings.rank_info
        init(backend)  # only the scheduler knows
    return default_job().engine.rank_info


def init(backend: str | None = None) -> None:
    """Joins the job that the environment describes, or starts a job of one.

    It returns once every worker and server has joined. Calling it again does nothing.

    Args:
        backend: "ps" to insist on servers, or "torch" to exchange over `torch.distributed`.
            By default the way that the process was started decides.

    Example:
        >>> bps.init()
        >>> print(f"worker {bps.rank()} of {bps.size()}")
    """
    global _job
    check_backend(backend)
    with _lock:
        if not is_initialized():
            shutdown()  # one that was suspended is given up
            _job = Job(backend)


def init_part(backend: str | None, ranks_in: Callable[[Job], Sequence[int]]) -> None:
    """As `init`, for a job of just the ranks that the function finds in the whole one."""
    global _job
    with _lock:
        was_in_job = is_initialized()
        init(backend)
        assert _job is not None
        if _job.is_apart or list(ranks := ranks_in(_job)) in ([], list(_job.ranks)):
            return
        if was_in_job:
            raise ConfigError(
                f"init(comm): worker {_job.rank} of {_job.size} is in a job already; call "
                "shutdown() before you ask for a part of it"
            )
        try:
            variables = variables_for_part(_job, read_settings("worker", backend=backend), ranks)
        finally:
            shutdown()
        _job = Job(environ=variables)


def shutdown() -> None:
    """Finishes the exchanges that are under way, and leaves the job. `init` may follow again.

    It also runs when Python exits. It raises `JobError` if the job has failed and no call has
    said so yet.
    """
    global _job
    with _lock:
        job, _job = _job, None
        if job is not None:
            job.shutdown()


def suspend() -> None:
    """Leaves the job as `shutdown` does, but keeps declarations and trainers for `resume`."""
    default_job().suspend()


def resume(num_workers: int, num_servers: int, global_rank: int | None = None) -> None:
    """After `suspend`, joins another job at the same address.

    Residuals and momenta start from zero, unless `load_state` follows.

    Args:
        num_workers: The number of machines with workers, as in BytePS.
        num_servers: The number of servers.
        global_rank: This worker's rank in the new job. By default it keeps the one it had.

    Example:
        >>> bps.save_state("checkpoint")
        >>> bps.suspend()
        >>> bps.resume(3, 2)
        >>> bps.load_state("checkpoint")
    """
    default_job().resume(num_workers, num_servers, global_rank)
