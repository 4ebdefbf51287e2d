"""Every environment variable that bpscompress reads, parsed once into frozen values."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from ._errors import ConfigError, suggest

PARTITION_BYTES = 4_096_000
MAX_PARTITION_BYTES = 2**31 - 1
MAX_THREADS = 256

# A launcher's private folder, which it removes when the job ends.
JOB_FOLDER = "_BPSCOMPRESS_JOB_FOLDER"

# MXNet reads this as it is imported. Without it a backward pass is a few large operations of
# MXNet's engine, and no gradient can leave before they end.
MXNET_OVERLAP = ("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN", "1")

_ROLES = ("scheduler", "server", "worker")
_LOG_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}
_FOREIGN_LAUNCHERS = {
    "torchrun": ("TORCHELASTIC_RUN_ID", "WORLD_SIZE"),
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE"),
    "srun": ("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"),
}


@dataclass(frozen=True)
class Compute:
    kernels: str | None  # None for the best that the processor has
    threads: int


@dataclass(frozen=True)
class Cluster:
    host: str
    port: int
    machines: int
    servers: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Place:
    """Where a worker stands among the others."""

    rank: int = 0
    local_rank: int = 0
    local_size: int = 1
    machine: int = 0
    machines: int = 1

    @property
    def size(self) -> int:
        return self.machines * self.local_size


@dataclass(frozen=True)
class Trace:
    folder: str
    first_step: int  # a name's steps count from 1, as in BytePS
    last_step: int


@dataclass(frozen=True)
class Settings:
    cluster: Cluster | None  # None where one machine's workers exchange among themselves
    place: Place
    compute: Compute
    partition_bytes: int
    min_compress_bytes: int
    timeout: float
    peer_timeout: float
    log_level: int
    trace: Trace | None
    interface: str | None
    node_host: str | None
    job_folder: str | None
    job_label: str  # tells apart the jobs on one host that have no scheduler and no launcher
    secret: str | None = field(repr=False)


class _Variables:
    def __init__(self, environ: Mapping[str, str] | None) -> None:
        self._environ = os.environ if environ is None else environ

    def text(self, name: str) -> str | None:
        return self._environ.get(name, "").strip() or None

    def required(self, name: str) -> str:
        if (value := self.text(name)) is None:
            raise ConfigError(f"{name} is not set, and a job with a scheduler needs it")
        return value

    def integer(self, name: str, default: int | None, least: int, most: int | None = None) -> int:
        if default is not None and self.text(name) is None:
            return default
        value = self.required(name)
        try:
            number = int(value)
        except ValueError:
            number = least - 1
        if number < least or (most is not None and number > most):
            bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
            raise ConfigError(f"{name} must be a whole number {bounds}, not {value!r}")
        return number

    def seconds(self, name: str, default: float) -> float:
        value = self.text(name)
        try:
            number = default if value is None else float(value)
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf:
            raise ConfigError(f"{name} must be a number of seconds above 0, not {value!r}")
        return min(number, 1e9)  # some waits overflow on more

    def choice(self, name: str, choices: tuple[str, ...]) -> str | None:
        value = self.text(name)
        if value is not None and value.lower() not in choices:
            raise ConfigError(f"{name} cannot be {value!r}; {suggest(value, choices)}")
        return value and value.lower()

    def flag(self, name: str) -> bool:
        yes, no = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
        return self.choice(name, yes + no) in yes


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def read_compute(environ: Mapping[str, str] | None = None, sharers: int = 1) -> Compute:
    variables = _Variables(environ)
    # The kernels wait on memory, so a few threads take all that there is to gain.
    threads = min(max(usable_cores() // sharers, 1), 4)
    return Compute(
        kernels=variables.choice("BPSCOMPRESS_KERNELS", ("portable", "avx2")),
        threads=variables.integer("BPSCOMPRESS_THREADS", threads, 1, MAX_THREADS),
    )


def read_role(environ: Mapping[str, str] | None = None) -> str | None:
    return _Variables(environ).choice("DMLC_ROLE", _ROLES)


def read_local_size(environ: Mapping[str, str] | None = None) -> int:
    """How many workers `bpslaunch` starts on this machine."""
    variables = _Variables(environ)
    devices = variables.text("NVIDIA_VISIBLE_DEVICES") or "none"
    if devices.lower() in ("all", "none", "void"):
        return variables.integer("BYTEPS_LOCAL_SIZE", 1, 1)
    return max(sum(1 for device in devices.split(",") if device.strip()), 1)


def read_settings(role: str, environ: Mapping[str, str] | None = None) -> Settings:
    variables = _Variables(environ)
    if variables.flag("BYTEPS_ENABLE_ASYNC"):
        raise ConfigError("BYTEPS_ENABLE_ASYNC is set, but asynchronous training is not offered")
    place = _read_place(variables) if role == "worker" else Place()
    distributed = role != "worker" or place.machines > 1
    if read_role(environ) and variables.flag("BYTEPS_FORCE_DISTRIBUTED"):
        distributed = True
    return Settings(
        cluster=_read_cluster(variables) if distributed else None,
        place=place,
        compute=read_compute(environ, place.local_size),
        partition_bytes=min(
            variables.integer("BYTEPS_PARTITION_BYTES", PARTITION_BYTES, 1), MAX_PARTITION_BYTES
        ),
        min_compress_bytes=variables.integer("BYTEPS_MIN_COMPRESS_BYTES", 65536, 0),
        timeout=variables.seconds("BPSCOMPRESS_TIMEOUT", 1800),
        peer_timeout=variables.seconds("BPSCOMPRESS_PEER_TIMEOUT", 30),
        log_level=_LOG_LEVELS[variables.choice("BYTEPS_LOG_LEVEL", tuple(_LOG_LEVELS)) or "info"],
        trace=_read_trace(variables),
        interface=variables.text("DMLC_INTERFACE"),
        node_host=variables.text("DMLC_NODE_HOST"),
        job_folder=variables.text(JOB_FOLDER),
        job_label=f"{variables.text('DMLC_PS_ROOT_URI')}:{variables.text('DMLC_PS_ROOT_PORT')}",
        secret=variables.text("BPSCOMPRESS_SECRET"),
    )


def _read_trace(variables: _Variables) -> Trace | None:
    if not variables.flag("BYTEPS_TRACE_ON"):
        return None
    end = variables.integer("BYTEPS_TRACE_END_STEP", 0, 0)
    first = variables.integer("BYTEPS_TRACE_START_STEP", min(end or 10, 10), 0)
    last = variables.integer("BYTEPS_TRACE_END_STEP", first + 10, max(first, 1))
    return Trace(os.path.abspath(variables.text("BYTEPS_TRACE_DIR") or "trace"), first, last)


def _read_cluster(variables: _Variables) -> Cluster:
    return Cluster(
        host=variables.required("DMLC_PS_ROOT_URI").strip("[]"),
        port=variables.integer("DMLC_PS_ROOT_PORT", None, 1, 65535),
        machines=variables.integer("DMLC_NUM_WORKER", None, 1),
        servers=variables.integer("DMLC_NUM_SERVER", None, 1),
    )


def _read_place(variables: _Variables) -> Place:
    role = variables.choice("DMLC_ROLE", _ROLES)
    if role is None:
        _refuse_to_train_alone(variables)
        return Place()
    if role != "worker":
        raise ConfigError(
            f"DMLC_ROLE is {role!r}, but only workers call init(); start a {role} with bpslaunch"
        )
    machines = variables.integer("DMLC_NUM_WORKER", None, 1)
    local_size = variables.integer("BYTEPS_LOCAL_SIZE", 1, 1)
    local_rank = variables.integer(
        "BYTEPS_LOCAL_RANK", 0 if local_size == 1 else None, 0, local_size - 1
    )
    if variables.text("BYTEPS_GLOBAL_RANK"):
        rank = variables.integer("BYTEPS_GLOBAL_RANK", None, 0, machines * local_size - 1)
        return Place(rank, local_rank, local_size, rank // local_size, machines)
    machine = variables.integer("DMLC_WORKER_ID", 0 if machines == 1 else None, 0, machines - 1)
    return Place(machine * local_size + local_rank, local_rank, local_size, machine, machines)


def _refuse_to_train_alone(variables: _Variables) -> None:
    """A process that was meant to have peers must not quietly become a job of one."""
    for name in ("DMLC_NUM_WORKER", "BYTEPS_LOCAL_SIZE"):
        if variables.integer(name, 1, 1) > 1:
            raise ConfigError(f"{name} is set but DMLC_ROLE is not; set DMLC_ROLE=worker")
    for launcher, (marker, size) in _FOREIGN_LAUNCHERS.items():
        if variables.text(marker) and variables.integer(size, 1, 0) > 1:
            raise ConfigError(
                f"this release cannot take its ranks from {launcher}. Use `bpscompress run`, "
                "or set DMLC_ROLE and the other DMLC_* variables"
            )
