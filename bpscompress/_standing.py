"""How a worker stands with its job, told to its launcher through a file in the launcher's folder.

An exit status cannot tell the worker that failed from those that only heard of it, and a worker
that is stuck has none.
"""

from contextlib import suppress
from pathlib import Path
from typing import Literal

Standing = Literal["joined", "left", "victim"]


def report(folder: str | None, local_rank: int, standing: Standing, cause: str = "") -> None:
    if folder:
        with suppress(OSError):
            draft = Path(folder, f"worker-{local_rank}.new")
            draft.write_bytes(f"{standing} {cause}".encode(errors="backslashreplace"))
            draft.replace(draft.with_suffix(""))


def read(folder: str, local_rank: int) -> tuple[str | None, str]:
    """The standing, which is None before `init`, and the cause that a victim heard."""
    with suppress(OSError):
        text = Path(folder, f"worker-{local_rank}").read_bytes().decode()
        standing, _, cause = text.partition(" ")
        return standing, cause
    return None, ""
