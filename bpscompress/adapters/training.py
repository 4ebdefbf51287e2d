"""One model's training under a framework, from its first step to its last."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

from .._errors import ConfigError
from .._log import listed, log
from ..algorithms import Recipe
from ..algorithms.replicas import check_same
from ..frontend.local import LocalRun
from ..runtime.job import Job
from ..torch._import import Optimizer, torch, uncompiled
from ..torch._local_steps import LocalSteps
from ..torch._parameters import params_of
from . import saving
from .hook import Hook, hook_of
from .method import Method
from .replicas import ddp_in, make_models_equal
from .saving import Folder, Rates, Stateful
from .votes import Votes


class Training:
    """Starts the exchange. All workers make every call, except `agreed` and `figures`.

    Args:
        model: As the framework has wrapped it.
        optimizers: Without the framework's wrappers.
    """

    def __init__(
        self, job: Job, asked: Method, model: torch.nn.Module, optimizers: Sequence[Optimizer]
    ) -> None:
        self.job, self.votes, self._optimizers = job, Votes(job), optimizers
        method = asked.for_optimizers(optimizers)
        check_same(job, "method", {"the method": method})
        if asked.is_open and job.rank == 0:
            kinds = listed(dict.fromkeys(type(each).__name__ for each in optimizers))
            log.info("for %s, the adapter has chosen %s", kinds, method)
        LocalRun(job, Recipe()).forget()  # only the framework's checkpoint is to be resumed from
        self._sent_before, self._dense_bytes = job.stats().sent_bytes, 0
        self._sync: LocalSteps | None = None
        self._hook: Hook | None = None
        if method.every is None:
            self._compress_gradients(method, model)
        else:
            self._sync = LocalSteps(model, [*optimizers], method.every, method.compression_params)
            self._sync.__enter__()
        self._waited_before = self._waited
        self.is_running, self._counters = True, ExitStack()
        for each in optimizers:
            self._counters.enter_context(each.register_step_post_hook(self._count_step))

    @property
    def is_local(self) -> bool:
        """Whether the workers are taking local steps, and so hold different weights."""
        return self.is_running and self._sync is not None

    @property
    def lag(self) -> int:
        """The steps that a vote may be given to arrive, so that nobody waits for it."""
        return self._sync.every if self._sync else 1

    def agreed(self) -> AbstractContextManager[None]:
        return self._sync.agreed() if self._sync and self.is_running else nullcontext()

    def figures(self) -> dict[str, float]:
        """This worker's totals, beside an exchange of the whole gradient in every step."""
        sent = self.job.stats().sent_bytes - self._sent_before
        dense = self._dense_bytes if self._sync or self._hook else 0
        return {
            "bpscompress/sent_bytes": sent,
            "bpscompress/saved_bytes": max(dense - sent, 0),
            "bpscompress/ratio": dense / sent if dense and sent else 1.0,
            "bpscompress/waited_seconds": self._waited - self._waited_before,
        }

    def save(self, folder: Folder, scaler: Stateful | None, *schedulers: Stateful) -> None:
        if self._sync or self._hook:
            saving.save(self.job, folder, self._own(scaler, schedulers))

    def load(self, folder: Folder, scaler: Stateful | None, *schedulers: Stateful) -> None:
        """Follows the framework's own loading."""
        if self._sync or self._hook:
            saving.load(self.job, folder, self._own(scaler, schedulers))

    def finish(self) -> None:
        """Exchanges what is left, so that all workers hold the same weights."""
        if self.is_running:
            self.votes.close()
            self._stop(None)

    def abandon(self, error: BaseException) -> None:
        """Waits for no other worker, and leaves the model with the weights last agreed on."""
        if not self.is_running:
            return
        params = [x for each in self._optimizers for x in params_of(each) if self._sync]
        with self.agreed():
            agreed = {x: x.detach().to("cpu", copy=True) for x in params if x.requires_grad}
        self._stop(error)
        for param, weights in agreed.items():
            param.detach().copy_(weights)

    @property
    def _waited(self) -> float:
        return sum(each.waited for each in (self.votes, self._sync, self._hook) if each)

    def _compress_gradients(self, method: Method, model: torch.nn.Module) -> None:
        if (ddp := ddp_in(model)) is not None:
            make_models_equal(self.job, model)
            self._hook = hook_of(self.job, ddp, method.compression_params, self._optimizers)
        elif self.job.size > 1:
            raise ConfigError(
                "gradients are exchanged through DDP, but the model is a plain "
                f"{type(model).__name__}. Use the model that the framework has prepared"
            )
        else:
            log.warning("there is one worker, so no gradient is exchanged or compressed")

    def _own(self, scaler: Stateful | None, schedulers: Sequence[Stateful]) -> list[Stateful]:
        """Under local steps, a worker whose gradient overflows lowers its own loss scale, and its
        framework may then hold its schedulers back."""
        if scaler is None or self._sync is None:
            return []
        return [scaler, *map(Rates, self._optimizers), *schedulers]

    def _stop(self, error: BaseException | None) -> None:
        self.is_running = False
        self._counters.close()
        if self._sync:
            self._sync.__exit__(None, error, None)

    @uncompiled
    def _count_step(self, optimizer: Optimizer, *_: object) -> None:
        self._dense_bytes += sum(x.nbytes for x in params_of(optimizer) if x.requires_grad)
