"""`bpscompress.run`: a job whose workers each call a function, for notebooks."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .._errors import ConfigError, JobError

Result = TypeVar("Result")

# These choose how Horovod starts its processes, or how much it says.
_WITHOUT_EFFECT = {"use_gloo", "use_mpi", "mpi_args", "verbose", "disable_cache", "start_timeout"}


def run(
    func: Callable[..., Result],
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    num_proc: int | None = None,
    *,
    np: int | None = None,
    hosts: str | None = None,
    **options: object,
) -> list[Result]:
    """Calls a function on several workers on this host, as `horovod.run` does.

    Args:
        func: It calls `init()` itself. It travels by cloudpickle, so a notebook may define it.
        args: Its arguments, which are the same on all workers.
        kwargs: Its arguments by keyword.
        num_proc: The number of workers, which is 1 by default. `np` means the same.
        hosts: May only name this one, as in "localhost:4".
        **options: Horovod's choices of Gloo, MPI and verbosity, which have no effect.

    Returns:
        What the function has returned on each worker, in the order of their ranks.

    Example:
        >>> losses = bpscompress.run(train, args=(0.01,), num_proc=4)
    """
    # Only this call pays for importing these.
    import cloudpickle

    from ..runtime.hosting import own_module
    from .launchers import run_job

    count = _count(num_proc, np)
    if refused := [
        key for key, x in options.items() if key not in _WITHOUT_EFFECT and x is not None
    ]:
        raise ConfigError(f"run() does not take {refused[0]}; docs/horovod.md says what it takes")
    if (hosts and hosts.strip().partition(":")[0] not in ("localhost", "127.0.0.1")) or "," in (
        hosts or ""
    ):
        raise ConfigError(f"run() starts workers only here, not on {hosts!r}; see docs/sites.md")
    if not callable(func):
        raise ConfigError(f"run() takes a function, not {func!r}")
    with tempfile.TemporaryDirectory(prefix="bpscompress-") as folder:
        with Path(folder, "call").open("wb") as file:
            pickle.dump([*map(os.path.abspath, sys.path)], file)
            try:
                cloudpickle.dump((func, tuple(args), dict(kwargs or {})), file)
            except (pickle.PicklingError, TypeError) as error:
                raise ConfigError(f"run() cannot send that function to workers: {error}") from None
        status = run_job(count, 1, own_module("bpscompress.launch.callee", folder), _show)
        results = [Path(folder, f"result{rank}") for rank in range(count)]
        if status == 128 + 2:
            raise KeyboardInterrupt
        if status or not all(each.exists() for each in results):
            errors = sorted(Path(folder).glob("error*"), key=lambda each: each.stat().st_mtime_ns)
            cause = errors[0].read_text() if errors else f"the workers ended with status {status}"
            raise JobError(cause)
        return [pickle.loads(each.read_bytes()) for each in results]


def _count(*given: Any) -> int:
    counts = {each for each in given if each is not None} or {1}
    if len(counts) > 1 or type(count := counts.pop()) is not int or count < 1:
        raise ConfigError("run() takes the number of workers once, as a whole number from 1")
    return count


def _show(tag: str, is_error: bool, line: bytes) -> None:
    """A notebook shows only what goes through these streams."""
    stream = sys.stderr if is_error else sys.stdout
    print(f"[{tag}] {line.decode(errors='replace')}", end="", file=stream, flush=True)
