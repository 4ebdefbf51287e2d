"""A worker of `bpscompress.run`. It takes the folder that holds the call, and gets the result."""

import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle


def main(folder: Path) -> None:
    rank = os.environ["BYTEPS_LOCAL_RANK"]
    try:
        with (folder / "call").open("rb") as file:
            sys.path[:0] = pickle.load(file)
            function, args, kwargs = pickle.load(file)
        result = cloudpickle.dumps(function(*args, **kwargs))
    except Exception:
        (folder / f"error{rank}").write_text(f"worker {rank} failed:\n{traceback.format_exc()}")
        raise
    (folder / f"result{rank}").write_bytes(result)


if __name__ == "__main__":
    main(Path(sys.argv.pop()))
