"""How a worker stands with its job, told to its launcher through a file in the launcher's folder.

An exit status cannot tell the worker that failed from those that only heard of it, and a worker
that is stuck has none.
"""

from contextlib import suppress
from pathlib import Path
from typing import Literal

Standing = Literal["joined", "left", "victim"]


def report(folder: str | None, rank: int, standing: Standing) -> None:
    if folder:
        with suppress(OSError):
            draft = Path(folder, f"worker-{rank}.new")
            draft.write_text(standing)
            draft.replace(draft.with_suffix(""))


def read(folder: str, rank: int) -> str | None:
    """None for a worker that has not called `init`."""
    with suppress(OSError):
        return Path(folder, f"worker-{rank}").read_text()
    return None
