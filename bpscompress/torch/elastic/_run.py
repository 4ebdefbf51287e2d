"""Calls a script's training function again whenever its workers have changed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from ..._errors import ConfigError
from ...algorithms.replicas import digest
from ...algorithms.residuals import share_residuals_of
from ...runtime.block import Block, Need
from ...runtime.default import default_job, init
from ...runtime.job import Job
from ...runtime.parcels import Parcel, under
from ...transport.link import Interrupted
from .._import import DDP, Optimizer, torch
from .._optimizer_parcels import as_bytes, from_bytes, optimizer_parcel, optimizer_state_in
from .._tensors import TorchTensor
from ._state import TorchState

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PRESENT, _REGROUP, _LEAVING = range(3)
_END = "the end of elastic.run"


class _WorkersChange(BaseException):
    """Unwinds the script's function, past any `except Exception` of its own."""


def run(
    func: Callable[Concatenate[TorchState, Arguments], Result],
) -> Callable[Concatenate[TorchState, Arguments], Result]:
    """Decorates a training function, which takes a `TorchState` first and goes on from it.

    All workers begin with rank 0's state. In a job with a minimum of workers, the function is
    called again after each `commit` at which workers join or leave, with nothing rolled back.
    Only if the server was lost does the state go back to its last commit.

    Example:
        >>> @bps.elastic.run
        ... def train(state):
        ...     for state.step in range(state.step, 1000):
        ...         train_one_step()
        ...         state.commit()
        >>> train(bps.elastic.TorchState(model, optimizer, step=0))
    """

    @functools.wraps(func)
    def wrapper(state: TorchState, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not isinstance(state, TorchState):
            raise ConfigError(
                f"the first argument must be a TorchState, not {type(state).__name__}"
            )
        init()
        if (job := default_job()).engine.formations is None:
            state.sync()
            state.save()
            return func(state, *args, **kwargs)
        return _Run(job, state).until_done(lambda: func(state, *args, **kwargs))

    return wrapper


class _Run:
    """A `Keeper`."""

    has_journal = False

    def __init__(self, job: Job, state: TorchState) -> None:
        assert job.engine.formations is not None
        self._job, self._state, self._formations = job, state, job.engine.formations
        self._models, self._optimizers = map(state._of_kind, (torch.nn.Module, Optimizer))
        if any(isinstance(each, DDP) for each in self._models.values()):
            raise ConfigError(
                "DDP's process group cannot change its workers. Use a DistributedOptimizer"
            )
        self.facts = {name: f"{x.dtype} {tuple(x.shape)}" for name, x in state._tensors().items()}
        self.facts["the names in TorchState"] = str(sorted(state._names))
        self._block = Block(job, self)
        self._has_begun = False
        self._saved_version = self._formations.version

    def until_done(self, train: Callable[[], Result]) -> Result:
        state, block = self._state, self._block
        is_new = self._formations.awaits_state
        state._vote, state._after_save = self._vote, self._note_save
        block.open()
        try:
            while True:
                has_ended = False
                try:
                    for callback in state._callbacks if is_new else ():
                        callback()
                    state.save()
                    result = train()
                    state.save()
                    has_ended = True
                    if len(self._job.allgather_object(0, "elastic/end()")) == self._job.size:
                        return result
                except _WorkersChange:
                    pass
                except Interrupted as cause:
                    self._job.engine.pipeline.interrupt(str(cause))
                    state.restore()
                    self._formations.version = self._saved_version
                if block.regroup(not has_ended, _END * has_ended) and has_ended:
                    return result
                is_new = True
        finally:
            state._vote = state._after_save = lambda: None
            block.close()

    def digest(self) -> object:
        """Buffers and optimizers may differ from worker to worker."""
        named = (pair for each in self._models.values() for pair in each.named_parameters())
        return digest(TorchTensor(*pair).read() for pair in named), self._formations.version

    def clock(self) -> Any:
        return self._has_begun, self._job.engine.progress.step

    def wishes(self) -> object:
        return None

    def parcel(self, wishes: Any, need: Need) -> Parcel:
        parcel: Parcel = {"values": self._state._small_values()}
        parcel |= {key: as_bytes(x.clone()) for key, x in self._state._tensors().items()}
        for name, each in self._optimizers.items():
            parcel |= {f"{name}/{key}": x for key, x in optimizer_parcel(each.state_dict()).items()}
        return parcel

    def take(self, parcel: Parcel, need: Need) -> None:
        trusted = self._job.engine.trusts_peers
        for key, tensor in self._state._tensors().items():
            tensor.copy_(from_bytes(parcel[key], trusted))
        for name, each in self._optimizers.items():
            each.load_state_dict(optimizer_state_in(under(name, parcel), trusted))
        self._state._write_small_values(parcel["values"])

    def begin(self, clocks: Sequence[Any], was_interrupted: bool) -> None:
        if any(has_begun for has_begun, _ in clocks):
            self._state._share_small_values()
        else:
            self._state.sync()
        self._has_begun = True
        self._job.engine.progress.catch_up(max(step for _, step in clocks))

    def _note_save(self) -> None:
        self._block.advance()
        self._saved_version = self._formations.version

    def _vote(self) -> None:
        job, block = self._job, self._block
        votes = np.zeros((job.size, 3), np.float32)
        votes[job.rank] = 1, block.wants_to_regroup(), block.is_leaving
        job.push_pull(votes, "elastic/vote()", average=False)
        if votes[:, _PRESENT].all() and not votes[:, [_REGROUP, _LEAVING]].any():
            return
        self._state.save()  # a fault in what follows must not take the steps back
        leaving = [*map(int, np.flatnonzero(votes[:, _LEAVING]))]
        share = functools.partial(share_residuals_of, job)
        block.see_off(leaving, int(votes[:, _PRESENT].sum()), share)
        raise _WorkersChange
