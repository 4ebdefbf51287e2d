"""Runs scenarios under a launcher, and reads what each rank found."""

import pickle
import sys
from pathlib import Path

from jobs import BIN, BPSCOMPRESS, free_port

SCRIPT = str(Path(__file__).with_name("scenarios.py"))


def command_for(launcher, workers):
    size, port = str(workers), str(free_port())
    return {
        "servers": [BPSCOMPRESS, "run", "-n", size, "--", sys.executable],
        "torchrun": [BIN / "torchrun", "--nproc-per-node", size, "--master-port", port],
        "accelerate": [
            *(BIN / "accelerate", "launch", "--multi_gpu", "--num_processes", size),
            *("--main_process_port", port),
        ],
        "python": [sys.executable],
    }[launcher]


class Launched:
    def __init__(self, jobs, framework, launcher, scenarios, workers=2, name="first"):
        self.folder, self.workers = jobs.folder / name, workers
        self.folder.mkdir()
        variables = {"BYTEPS_MIN_COMPRESS_BYTES": 0, "OMP_NUM_THREADS": 1, "TEST_WORKERS": workers}
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": 1, "BPSCOMPRESS_TIMEOUT": 60}
        variables |= {} if launcher == "servers" else {"TEST_DEVICES": workers}
        command = [*command_for(launcher, workers), SCRIPT, framework, self.folder, *scenarios]
        self.done = jobs.call(command, **variables)
        self.output = self.done.stdout + self.done.stderr

    def __getitem__(self, scenario):
        """Each rank's result."""
        files = [self.folder / f"{scenario}.{rank}" for rank in range(self.workers)]
        assert all(file.exists() for file in files), self.output[-5000:]
        return [pickle.loads(file.read_bytes()) for file in files]
