"""One joining of a job: the link for its backend, and any roles that this worker hosts for it."""

import importlib.util
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from .._errors import ConfigError, JobError
from .._log import log, start_logging
from ..compression.partition import choose_kernels
from ..exchange.formations import Formations
from ..exchange.members import members_of
from ..exchange.server import Server
from ..exchange.timeline import prepare_folder
from ..settings import Cluster, Settings, status, with_secret
from ..transport.all_to_all import AllToAll
from ..transport.crew import Crew
from ..transport.link import JobOver, ServerLink, WorkerLink
from ..transport.local import LocalWorkerLink
from ..transport.progress import Progress
from ..transport.scheduler_client import SchedulerClient
from ..transport.worker import ZmqWorkerLink, introduction
from . import hosting

_by_scheduler: WeakValueDictionary[Cluster, "Connection"] = WeakValueDictionary()


class Connection:
    def __init__(self, settings: Settings, environ: Mapping[str, str] | None) -> None:
        """`self.settings` then has what only the scheduler knew of this worker's rank."""
        start_logging(settings.log_level)
        self.settings = settings = with_secret(settings)
        self.server: Server | None = None  # one in this process, whose state a worker can read
        self.formations: Formations | None = None  # if the job's workers may come and go
        self.is_at_fault = False  # for the job's failure
        self._threads = hosting.Threads()
        self._cluster = _cluster_of(settings)
        if self._cluster in _by_scheduler:
            raise ConfigError(
                "this process is in that job already. Use the Job that you have, or describe "
                "another scheduler in environ="
            )
        choose_kernels(settings.compute.kernels)
        if settings.trace:
            prepare_folder(settings.trace, settings.rank_info.local_rank)  # fails before we join
        self.report("joined")
        try:
            self.link = self._connect(environ)
        except JobOver as ending:
            self.report("left")
            log.info("%s", ending)
            raise SystemExit(0) from None
        except JobError as error:
            self.heard_of_failure(str(error))
            self._end_hosted(hosting.ENDING_SECONDS)
            raise JobError(*error.args) from None
        except BaseException:
            self._end_hosted(0)
            raise
        if self._cluster:
            _by_scheduler[self._cluster] = self

    def close(self, failed: bool) -> None:
        """Follows the end of the worker's pipeline."""
        if self._cluster:
            _by_scheduler.pop(self._cluster, None)
        if self.formations:
            self.formations.crew.leave(failed or self.formations.leaves_early)
        if failed:
            self._end_hosted(hosting.ENDING_SECONDS)
        else:
            self._threads.join(self.settings.timeout)

    def report(self, now: status.Status, cause: str = "") -> None:
        """Tells the launcher, if there is one."""
        status.report(self.settings.job_folder, self.settings.rank_info.local_rank, now, cause)

    def heard_of_failure(self, cause: str) -> None:
        if not self.is_at_fault:
            self.report("victim", cause)

    def _connect(self, environ: Mapping[str, str] | None) -> WorkerLink:
        settings, cluster = self.settings, self._cluster
        if settings.backend == "torch":
            return self._connect_over_torch()
        if cluster is None:
            local = LocalWorkerLink()
            self._serve(local.server)
            return local
        if cluster.workers:
            hosting.processes.start(settings, cluster, environ)
        elif cluster.by_hand and settings.rank_info.rank == 0:
            self._threads.start_roles(settings, cluster)
        watch = hosting.processes.check if cluster.workers else lambda: None
        scheduler = SchedulerClient(settings, cluster, watch)
        link = ZmqWorkerLink(settings, scheduler, Progress())
        try:
            answer = scheduler.join("worker", **introduction(settings, cluster))
            if answer["least"]:
                self.formations = Formations(crew := Crew(settings, cluster, scheduler, answer))
                link = crew.first_link(answer)
            else:
                link.open(answer, cluster)
        except BaseException as error:
            link.fail(f"{link.label} was stopped while joining: {error!r}")
            link.close()
            raise
        self.settings = replace(settings, rank_info=link.rank_info)
        return link

    def _connect_over_torch(self) -> WorkerLink:
        if importlib.util.find_spec("torch") is None:
            raise ConfigError('torch.distributed needs PyTorch: pip install ".[torch]"')
        from ..transport.gloo import Gloo

        gloo = Gloo(self.settings)
        self.settings = replace(self.settings, rank_info=gloo.rank_info)
        cycles = AllToAll(gloo, partial(members_of, workers=gloo.size))
        self._serve(cycles.server)
        return cycles.worker

    def _serve(self, link: ServerLink) -> None:
        self.server = Server(link, self.settings)
        self._threads.start(self.server.run)

    def _end_hosted(self, seconds: float) -> None:
        self._threads.join(seconds)
        if self._cluster and self._cluster.workers:
            hosting.processes.wait(seconds)


def _cluster_of(settings: Settings) -> Cluster | None:
    """None where the job needs no scheduler."""
    if settings.backend == "ps" and settings.cluster is None and settings.rank_info.size > 1:
        # The workers of one machine, started by hand: the first of them hosts the other roles.
        return Cluster("localhost", 0, 1, 1, label=settings.job_label)
    return settings.cluster
