"""Worker processes that last for many tests, since the frameworks are slow to load. Each test's
function runs in a job of its own."""

import importlib
import io
import os
import pickle
import runpy
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress

import cloudpickle

from jobs import APART, MODULE_FOLDERS, ROOT, TESTS, free_port


def variables_for(size, port=None):
    """For each rank, as launchers other than torchrun set them."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port or free_port(), "WORLD_SIZE": size}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    return [{k: str(v) for k, v in (shared | {"RANK": rank}).items()} for rank in range(size)]


def without_torch(size):
    """The workers of one machine, the first of which hosts a scheduler and a server."""
    shared = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1, "DMLC_PS_ROOT_PORT": free_port()}
    return [shared | {"BYTEPS_LOCAL_SIZE": size, "BYTEPS_LOCAL_RANK": rank} for rank in range(size)]


def _on_hosts(counts):
    """As torchrun tells each rank."""
    for host, count in enumerate(counts):
        shared = {"GROUP_WORLD_SIZE": len(counts), "GROUP_RANK": host, "LOCAL_WORLD_SIZE": count}
        yield from (shared | {"LOCAL_RANK": rank} for rank in range(count))


class Ranks:
    def __init__(self, size, places=variables_for, module="bpscompress", **variables):
        self.size, self._places, self._processes = size, places, []
        self._command = [sys.executable, TESTS / "ranks.py", module]
        folders = (TESTS / name for name in ("pytorch", "keras3", "gluon", "cuda"))
        path = os.pathsep.join(map(str, [ROOT, *MODULE_FOLDERS, *folders]))
        self._env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables

    def run(self, function, size=None, hosts=None, **variables):
        """What the function returned on each rank. `hosts` has the number of ranks on each."""
        size, pipes = size or self.size, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        while len(self._processes) < size:
            self._processes.append(subprocess.Popen(self._command, env=self._env, **pipes))
        variables = {"BPSCOMPRESS_TIMEOUT": 60, "BYTEPS_MIN_COMPRESS_BYTES": 0} | variables
        processes, places = self._processes[:size], self._places(size)
        if hosts:
            places = [a | b | APART for a, b in zip(places, _on_hosts(hosts), strict=True)]
        try:
            for process, place in zip(processes, places, strict=True):
                cloudpickle.dump((function, place | variables), process.stdin)
                process.stdin.flush()
            with ThreadPoolExecutor(size) as pool:
                answers = list(pool.map(lambda each: pickle.load(each.stdout), processes))
        except BaseException:
            self.close()
            raise
        assert not any(trace for trace, _ in answers), "".join(trace for trace, _ in answers)
        return [result for _, result in answers]

    def close(self):
        while self._processes:
            with self._processes.pop() as process:
                process.kill()


def output_of(example, *arguments):
    """Runs one of the examples in this worker."""
    path, sys.argv[1:] = str(TESTS.parent / "examples" / example), map(str, arguments)
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()


def serve():
    import bpscompress as bps

    importlib.import_module(sys.argv[1])
    answers, original = os.fdopen(os.dup(1), "wb"), dict(os.environ)
    arguments, folder = [*sys.argv], os.getcwd()
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        function, variables = pickle.load(sys.stdin.buffer)
        # If a test changed these, a worker that is started later would seem to be another job's.
        sys.argv[:] = arguments
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(original | {name: str(value) for name, value in variables.items()})
        try:
            bps.init()
            answer = "", function()
            bps.shutdown()
        except BaseException:
            answer = traceback.format_exc(), None
            if bps.is_initialized():  # so that the others do not wait
                bps.default_job().engine.pipeline.abort("failed its test")
            with suppress(bps.JobError):
                bps.shutdown()
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            dist.destroy_process_group()
        cloudpickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
