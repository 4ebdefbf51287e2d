"""Worker processes of the torch backend that last for many tests, since PyTorch is slow to load.
Each test's function runs in a job of its own."""

import os
import pickle
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import cloudpickle

from jobs import TESTS, free_port


def variables_for(size, port=None):
    """For each rank, as launchers other than torchrun set them."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port or free_port(), "WORLD_SIZE": size}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    return [{k: str(v) for k, v in (shared | {"RANK": rank}).items()} for rank in range(size)]


class Ranks:
    def __init__(self, size):
        self.size, self._processes = size, []

    def run(self, function, **variables):
        """What the function returned on each rank."""
        self._processes = self._processes or [
            subprocess.Popen(
                [sys.executable, TESTS / "ranks.py"],
                env=os.environ | own | {"PYTHONPATH": str(TESTS / "pytorch")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            for own in variables_for(self.size)
        ]
        variables = {"BPSCOMPRESS_TIMEOUT": 60, "BYTEPS_MIN_COMPRESS_BYTES": 0} | variables
        try:
            for process in self._processes:
                cloudpickle.dump((function, variables), process.stdin)
                process.stdin.flush()
            with ThreadPoolExecutor(self.size) as pool:
                answers = list(pool.map(lambda each: pickle.load(each.stdout), self._processes))
            assert not any(trace for trace, _ in answers), "".join(trace for trace, _ in answers)
        except BaseException:
            self.close()
            raise
        return [result for _, result in answers]

    def close(self):
        while self._processes:
            with self._processes.pop() as process:
                process.kill()


def serve():
    import bpscompress as bps

    answers, original = os.fdopen(os.dup(1), "wb"), dict(os.environ)
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        function, variables = pickle.load(sys.stdin.buffer)
        os.environ.clear()
        os.environ.update(original | {name: str(value) for name, value in variables.items()})
        try:
            bps.init()
            answer = "", function()
            bps.shutdown()
        except BaseException:
            answer = traceback.format_exc(), None
            if bps.is_initialized():  # so that the others do not wait
                bps._lifecycle.current().pipeline.abort("failed its test")
        cloudpickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
