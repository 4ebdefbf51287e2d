"""A job as one worker sees it: joining it, its groups and its state, and leaving it."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from threading import RLock
from types import TracebackType

from .._errors import ConfigError, JobError, suggest
from .._log import counted, log
from ..checkpoint import loading, saving
from ..checkpoint.registry import Registry, StateDict
from ..exchange.engine import Engine
from ..exchange.members import prefix_for
from ..exchange.stats import Stats
from ..settings import APART, read_resumed, read_settings
from ..transport.crew import Regrouping
from ..transport.link import Interrupted
from . import process
from .connection import Connection
from .group import Group
from .neighbours import link_neighbours

_BACKENDS = ("ps", "torch")


def check_backend(backend: object) -> None:
    if backend not in (None, *_BACKENDS):
        raise ConfigError(f"unknown backend {backend!r}; {suggest(str(backend), _BACKENDS)}")


class Job(Group):
    """Joins a job, and returns once every worker and server has joined.

    A job is the group of all its workers, so it has all of a `Group`'s calls. Most scripts need
    just the one that `init` makes. A process may be in several jobs at once, and each has its own
    names, state and failures.

    Args:
        backend: "ps" to insist on servers, or "torch" to exchange over `torch.distributed`.
            By default the way that the process was started decides.
        environ: The variables that describe a job with servers, in place of `os.environ`. With an
            empty mapping the job has just this worker.

    Example:
        >>> with bps.Job() as job:
        ...     job.declare("w", compressor="topk", k=0.01, ef="vanilla")
        ...     job.push_pull(gradient, "w")
    """

    def __init__(
        self, backend: str | None = None, environ: Mapping[str, str] | None = None
    ) -> None:
        check_backend(backend)
        if not isinstance(environ, Mapping | None):
            raise ConfigError(f"environ must be a mapping, not {type(environ).__name__}")
        self._environ = None
        if environ is not None:
            self._environ = {name: str(value) for name, value in environ.items()} | {APART: "1"}
        self._lock, self._has_left = RLock(), False
        self._connection = joined = Connection(
            read_settings("worker", self._environ, backend), self._environ
        )
        parts = joined.settings, joined.link, joined.heard_of_failure, joined.server
        engine = Engine(*parts, joined.formations)
        super().__init__(engine, Registry(engine))
        self._settle_in()

    def __enter__(self) -> "Job":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None and not isinstance(error, SystemExit):
            self.crash(error)
        self.shutdown()

    @property
    def is_active(self) -> bool:
        """Whether this worker is in the job: it has neither shut down nor suspended."""
        return not self._has_left

    @property
    def is_apart(self) -> bool:
        """Whether it was described by `environ`, and not by the process's own variables."""
        return self._environ is not None

    @property
    def local_rank(self) -> int:
        """This worker's number on its machine."""
        return self.engine.rank_info.local_rank

    @property
    def local_size(self) -> int:
        """The number of workers on each machine."""
        return self.engine.rank_info.local_size

    @property
    def cross_rank(self) -> int:
        """This machine's number."""
        return self.engine.rank_info.machine

    @property
    def cross_size(self) -> int:
        """The number of machines."""
        return self.engine.rank_info.machines

    def group(self, ranks: Iterable[int]) -> Group:
        """Makes a group of some workers. Every worker calls this, even one that is not in it.

        Args:
            ranks: The members' ranks in the job, in any order. All workers pass the same ones.

        Example:
            >>> first_two = job.group([0, 1])
        """
        try:
            members = sorted(map(operator.index, ranks))
        except TypeError:
            raise ConfigError(f"group() takes a list of ranks, not {ranks!r}") from None
        if not members or len({*members} & {*self.ranks}) < len(members):
            raise ConfigError(
                f"group({members}): list one or more ranks from 0 to {self.size - 1}, each once"
            )
        prefix = prefix_for(members)
        self.engine.serve_groups()
        for rank, theirs in enumerate(self.allgather_object(prefix, "group()")):
            if theirs != prefix:
                raise ConfigError(
                    f"group(): worker {self.rank} asks for the ranks {prefix[1:-1]}, and worker "
                    f"{rank} for {theirs[1:-1]}. All workers make every group, in the same order"
                )
        return Group(self.engine, self.registry, prefix)

    def stats(self) -> Stats:
        """This worker's traffic since it joined, in total and for each name."""
        return self.engine.stats()

    def save_state(self, folder: str | os.PathLike[str]) -> None:
        """Saves the state of all workers and servers. Every worker calls this."""
        self._with_all_present("save_state()", partial(saving.save, self.registry, folder))

    def load_state(self, folder: str | os.PathLike[str]) -> None:
        """Replaces all that `save_state` covers. Every worker calls this."""
        self._with_all_present("load_state()", partial(loading.load, self.registry, folder))

    def state_dict(self) -> StateDict:
        """A copy of this worker's own state, as arrays. It waits for no other worker."""
        return self.registry.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Replaces this worker's state. From another worker's, it takes all but the residuals.

        State that `load_state` has just brought is whole, so it stays until it has been used.
        """
        self.registry.load_state_dict(state_dict)

    def shutdown(self) -> None:
        """Finishes the exchanges that are under way, and leaves the job.

        Raises `JobError` if the job has failed and no call has said so yet.
        """
        with self._lock:
            self.engine.suspended = False
            self._leave(suspending=False)

    def suspend(self) -> None:
        """Leaves the job as `shutdown` does, but keeps declarations and trainers for `resume`."""
        if self.engine.formations:
            raise ConfigError(
                "a job with a minimum of workers regroups by itself, without suspend()"
            )
        with self._lock:
            self._leave(suspending=True)

    def resume(self, num_workers: int, num_servers: int, global_rank: int | None = None) -> None:
        """After `suspend`, joins a job of `num_workers` machines and `num_servers` servers."""
        with self._lock:
            engine = self.engine
            if not engine.suspended:
                raise ConfigError("resume() must follow suspend()")
            wanted = num_workers, num_servers, global_rank
            settings = read_resumed(*wanted, engine.rank_info, engine.backend, self._environ)
            self._connection = joined = Connection(settings, self._environ)
            engine.resume(joined.settings, joined.link, joined.heard_of_failure, joined.server)
            self.registry.replace_arrays({})
            self._has_left = False
            self._settle_in()
            if engine.rank == 0:
                log.info("resumed with %s", counted(engine.size, "worker"))

    def crash(self, error: BaseException) -> None:
        """Fails the job on all workers, naming `error` as what stopped this one."""
        if self.is_active and self.engine.pid == os.getpid():
            self.engine.failure_raised = True  # the error itself says enough
            if self.engine.formations:
                self.engine.formations.leaves_early = True
            if self.engine.pipeline.failure is None:
                self._connection.is_at_fault = True
                self.engine.pipeline.abort(f"stopped with {process.last_line(error)}")

    def _with_all_present(self, occasion: str, work: Callable[[], None]) -> None:
        """Where workers come and go, they first close the gaps in their ranks."""
        if (formations := self.engine.formations) is None:
            return work()
        if formations.awaits_state or formations.is_catching_up:
            return log.info("%s is left out, since the other workers are past it", occasion)
        while True:
            try:
                with formations.in_earnest():
                    return work()
            except Interrupted:
                if formations.regroup_block:
                    formations.regroup_block(occasion)
                else:
                    self.engine.regroup(Regrouping(takes_newcomers=False, occasion=occasion))
            if formations.crew.occasion != occasion:  # it had ended on another worker
                return None

    def _settle_in(self) -> None:
        process.add(self)
        try:
            link_neighbours(self.engine, self._connection.settings)
        except BaseException as error:
            self.crash(error)
            self._leave(suspending=False)
            raise

    def _leave(self, suspending: bool) -> None:
        engine, had_left = self.engine, self._has_left
        if had_left or engine.pid != os.getpid():
            self._has_left |= not suspending
            return
        engine.pipeline.close()
        engine.suspended, self._has_left = suspending, True
        process.remove(self)
        failure, formations = engine.pipeline.failure, engine.formations
        if formations and engine.pipeline.is_interrupted:
            failure = None if formations.has_had_block or formations.awaits_state else failure
        self._connection.close(failed=failure is not None)
        if failure is None and engine.pipeline.disputes.unread and not engine.failure_raised:
            failure = min(engine.pipeline.disputes.unread)  # of a call that nobody has waited for
        if (
            failure is None
            or self._connection.is_at_fault
            or (suspending and engine.failure_raised)
        ):
            self._connection.report("left")
        elif not engine.failure_raised:
            raise JobError(failure)
