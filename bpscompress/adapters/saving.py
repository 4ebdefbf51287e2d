"""The job's state, in the folder or the file that is a framework's checkpoint."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import numpy as np

from .._errors import PayloadError
from .._log import log
from ..checkpoint.files import INDEX
from ..runtime.job import Job
from ..torch._import import Optimizer, Tensor, torch

Folder = str | os.PathLike[str]

_OWN = "framework()"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> object: ...


class Rates:
    """An optimizer's learning rates, which its scheduler sets only in its next step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> list[object]:
        return [group.get("lr") for group in self._optimizer.param_groups]

    def load_state_dict(self, rates: list[object]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = rate


def save(job: Job, folder: Folder, own: Sequence[Stateful]) -> None:
    """`own` differs between the workers, though the framework saves only rank 0's."""
    if own:
        torch.save([each.state_dict() for each in own], file := io.BytesIO())
        job.registry.arrays_of(_OWN)["saved"] = np.frombuffer(file.getvalue(), np.uint8)
    try:
        job.save_state(folder)
    finally:
        job.registry.drop_arrays(_OWN)


def load(job: Job, folder: Folder, own: Sequence[Stateful]) -> None:
    if not job.broadcast_object(Path(folder, INDEX).exists(), 0, "has_state()"):
        report_no_state(job)
        return
    job.load_state(folder)
    if (saved := job.registry.arrays_of(_OWN).get("saved")) is not None:
        states = torch.load(io.BytesIO(saved.tobytes()), "cpu", weights_only=True)
        for each, state in zip(own, states, strict=False):  # this run may have no loss scaler
            each.load_state_dict(state)
    job.registry.drop_arrays(_OWN)


def report_no_state(job: Job) -> None:
    if job.rank == 0:
        log.warning("the checkpoint has no state of bpscompress, so that starts afresh")


@contextmanager
def packed_into(job: Job, files: dict[str, Tensor]) -> Iterator[Folder]:
    """Lends a folder to save in. Rank 0 then gets its files, as tensors of bytes."""
    with TemporaryDirectory(prefix="bpscompress-") as folder:
        yield folder
        for path in sorted(Path(folder).iterdir()) if job.rank == 0 else ():
            files[path.name] = torch.from_numpy(np.fromfile(path, np.uint8))


@contextmanager
def unpacked(job: Job, files: object) -> Iterator[Folder]:
    """Lends a folder with those files. Each host has its own, so that none crosses a link."""
    if not isinstance(files, Mapping) or not all(
        Path(str(name)).name == name and isinstance(data, Tensor) for name, data in files.items()
    ):
        raise PayloadError("the checkpoint's state of bpscompress is damaged")
    with ExitStack() as stack:
        folder = ""
        if job.local_rank == 0:
            folder = stack.enter_context(TemporaryDirectory(prefix="bpscompress-"))
            for name, data in files.items():
                data.cpu().numpy().tofile(Path(folder, name))
        everyones = job.allgather_object((job.cross_rank, folder), "unpacked()")
        yield next(path for host, path in everyones if host == job.cross_rank and path)
        job.barrier()
