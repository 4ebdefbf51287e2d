"""Runs a test's function in real worker processes, beside a real scheduler and real servers."""

import contextlib
import itertools
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import pytest

TESTS = Path(__file__).parent
ROOT = TESTS.parent
# Workers import the module of a test whose functions they run.
MODULE_FOLDERS = [
    str(folder) for folder in (TESTS, *(TESTS / x for x in ("core", "cuda", "processes")))
]
BIN = Path(sys.executable).parent
BPSCOMPRESS, BPSLAUNCH = str(BIN / "bpscompress"), str(BIN / "bpslaunch")

WORKER = """
import pickle, sys
import bpscompress
pickled = open(sys.argv[1], "rb").read()
if b"mxnet" in pickled:
    import bpscompress.mxnet  # from NumPy 1.24 on, it has to come before mxnet
function = pickle.loads(pickled)
bpscompress.init()
rank = bpscompress.rank()
result = function()
with open(f"{sys.argv[1]}.{rank}", "wb") as file:
    pickle.dump(result, file)
"""


_PROBE = "unshare -rnm sh -c 'mount -t tmpfs none /run && ip link add type veth'"
needs_namespaces = pytest.mark.skipif(
    f"__import__('subprocess').run({_PROBE!r}, shell=True, capture_output=True).returncode",
    reason="this platform has no user namespaces",
)

# Processes then use the network, as those of separate hosts do.
APART = {"BPSCOMPRESS_SHARED_MEMORY": "0"}


def slow(group, *values):
    """A case of a parametrized test that belongs to a group of slow tests."""
    return pytest.param(*values, marks=pytest.mark.slow(group))


def assert_all_fail(roles, *phrases):
    """Each ends with a JobError that has these phrases, or matches these compiled patterns."""
    for role in roles:
        status, output = role.ended()
        assert status == 1
        assert "JobError" in output
        for phrase in phrases:
            pattern = re.escape(phrase) if isinstance(phrase, str) else phrase
            assert re.search(pattern, output.rpartition("JobError")[2])


def processes_using(folder):
    """Those that were started with this temporary folder, however they were orphaned since."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"TMPDIR={folder}".encode() in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def free_port():
    """From below the range that the kernel hands out, and from a stretch of this process's own."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


# One test process takes the even ports and the other the odd, since each outruns its stretch.
_PARITY = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 2
_ports = itertools.count(10000 + os.getpid() % 100 * 150 + _PARITY, 2)


class Jobs:
    def __init__(self, folder):
        self.folder, self.cwd, self.tmp = folder, folder / "cwd", folder / "tmp"
        self.cwd.mkdir()
        self.tmp.mkdir()
        self._numbers = itertools.count()

    def env(self, **variables):
        """A variable given as None is left unset."""
        # Last, so that the emulation's sitecustomize hides this folder's.
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *MODULE_FOLDERS]))
        defaults = {"PYTHONPATH": path, "TMPDIR": self.tmp, "BPSCOMPRESS_TIMEOUT": 120}
        merged = {**os.environ, **defaults, **variables}
        return {name: str(value) for name, value in merged.items() if value is not None}

    def assert_nothing_is_left(self):
        wait_until(lambda: not processes_using(self.tmp))
        assert [path for path in self.tmp.iterdir() if "bpscompress" in path.name] == []

    def worker_command(self, function):
        path = self.folder / f"function{next(self._numbers)}"
        path.write_bytes(cloudpickle.dumps(function))
        return [sys.executable, "-c", WORKER, str(path)]

    def results(self, command, workers):
        return [pickle.loads(Path(f"{command[-1]}.{r}").read_bytes()) for r in range(workers)]

    def call(self, command, **variables):
        options = {"capture_output": True, "text": True, "timeout": 240}
        return subprocess.run(command, env=self.env(**variables), cwd=self.cwd, **options)

    def launch(self, function, workers=2, servers=1, **variables):
        """The finished `bpscompress run`."""
        run = [BPSCOMPRESS, "run", "-n", str(workers), "-s", str(servers), "--"]
        return self.call(run + self.worker_command(function), **variables)

    def run(self, function, workers=2, servers=1, **variables):
        """What the function returned on each worker."""
        done = self.launch(function, workers, servers, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        self.stderr = done.stderr
        return self.results(done.args, workers)


class Role(subprocess.Popen):
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as file:
            super().__init__(command, stdout=file, stderr=file, start_new_session=True, **options)

    @property
    def output(self):
        return self.log.read_text()

    def ended(self):
        """The exit status and the output."""
        return self.wait(60), self.output

    def wait_for(self, text):
        wait_until(lambda: text in self.output)


class Cluster:
    """Roles that are started one by one, each with its own variables, as on separate hosts."""

    def __init__(self, jobs):
        self.jobs, self.roles = jobs, []
        self.variables = {
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": free_port(),
            "DMLC_NUM_WORKER": 2,
            "DMLC_NUM_SERVER": 1,
            **APART,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for role in self.roles:
            if role.returncode is None:  # one that was killed may have left children
                os.killpg(role.pid, signal.SIGKILL)
            role.wait()
            print(role.output)

    def start(self, command, on=None, **variables):
        """`on` is a host of the benchmarks' network."""
        command = [*on.enter, *command] if on else command
        env = self.jobs.env(**self.variables | variables)
        log = self.jobs.folder / f"role{len(self.roles)}.log"
        self.roles.append(Role(command, log, env=env, cwd=self.jobs.cwd))
        return self.roles[-1]

    def scheduler(self, **variables):
        return self.start([BPSLAUNCH], DMLC_ROLE="scheduler", **variables)

    def server(self, **variables):
        return self.start([BPSLAUNCH], DMLC_ROLE="server", **variables)

    def worker(self, function, machine, **variables):
        command = self.jobs.worker_command(function)
        return self.start(command, DMLC_ROLE="worker", DMLC_WORKER_ID=machine, **variables)

    def everyone(self, function):
        """The scheduler, a server and two workers."""
        return self.scheduler(), self.server(), self.worker(function, 0), self.worker(function, 1)
