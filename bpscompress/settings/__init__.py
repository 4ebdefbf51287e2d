"""Every environment variable that bpscompress reads, parsed once into frozen values."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from .. import _limits
from .._errors import ConfigError
from .launchers import APART as APART
from .launchers import HOROVOD, TORCHRUN
from .launchers import torch_group as torch_group
from .secret import own_secret
from .start import ROLES, Launch, read_start
from .start import SERVED as SERVED
from .start import WHOLE_JOB as WHOLE_JOB
from .start import Cluster as Cluster
from .start import RankInfo as RankInfo
from .variables import Variables

PARTITION_BYTES = 4_096_000
MAX_THREADS = 256

# A launcher's private folder, which it removes when the job ends.
JOB_FOLDER = "_BPSCOMPRESS_JOB_FOLDER"
# The name of a launcher that tells the scheduler when one of its workers dies.
LAUNCH = "_BPSCOMPRESS_LAUNCH"

# MXNet reads this as it is imported. Without it a backward pass is a few large operations of
# MXNet's engine, and no gradient can leave before they end.
MXNET_OVERLAP = ("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN", "1")

# Those that are read under some launcher, for `doctor` to show.
JOB_VARIABLES = (
    *(f"DMLC_{name}" for name in ("ROLE", "PS_ROOT_URI", "PS_ROOT_PORT", "INTERFACE", "NODE_HOST")),
    *(f"DMLC_{name}" for name in ("NUM_WORKER", "WORKER_ID", "NUM_SERVER")),
    *(f"BYTEPS_{name}" for name in ("LOCAL_SIZE", "LOCAL_RANK", "GLOBAL_RANK", "LOG_LEVEL")),
    *(f"BYTEPS_{name}" for name in ("FORCE_DISTRIBUTED", "PARTITION_BYTES", "MIN_COMPRESS_BYTES")),
    *(f"BYTEPS_TRACE_{name}" for name in ("ON", "START_STEP", "END_STEP", "DIR")),
    "BYTEPS_ENABLE_ASYNC",
    *(f"GLOO_{name}" for name in ("SOCKET_IFNAME", "DEVICE_TRANSPORT")),
    "BPSCOMPRESS_HOST_SUM",
    "BPSCOMPRESS_MIN_WORKERS",
    "BPSCOMPRESS_SHARED_MEMORY",
    *(
        f"BPSCOMPRESS_{name}"
        for name in ("TIMEOUT", "PEER_TIMEOUT", "SECRET", "INSECURE", "KERNELS", "THREADS")
    ),
)

# These would describe another job.
_PLACE_VARIABLES = ("DMLC_PS_ROOT_PORT", "BYTEPS_LOCAL_RANK", "BYTEPS_LOCAL_SIZE", WHOLE_JOB)

# A part of a job must not take these of the whole for its own.
_OF_WHOLE_JOB = (
    *_PLACE_VARIABLES,
    *("DMLC_ROLE", "DMLC_NUM_WORKER", "DMLC_NUM_SERVER", JOB_FOLDER, LAUNCH),
    *(TORCHRUN, "MASTER_ADDR", "WORLD_SIZE"),
)

_LOG_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}


@dataclass(frozen=True)
class Compute:
    kernels: str | None  # None for the best that the processor has
    threads: int


@dataclass(frozen=True)
class Trace:
    folder: str
    first_step: int  # a name's steps count from 1, as in BytePS
    last_step: int


@dataclass(frozen=True)
class Settings(Launch):
    compute: Compute
    partition_bytes: int
    min_compress_bytes: int
    chose_threshold: bool  # the user has, so no front end lowers it
    host_sum: bool
    shares_memory: bool
    timeout: float
    peer_timeout: float
    log_level: int
    trace: Trace | None
    interface: str | None
    node_host: str | None
    gloo_interface: str | None  # the first, if Gloo has several
    gloo_transport: str
    min_workers: int  # for a scheduler. With 0, the job needs all its workers
    launch: str | None
    job_folder: str | None
    job_label: str  # tells apart the jobs on one host that have no scheduler and no launcher
    insecure: bool
    secret: str | None = field(repr=False)  # the variable's, until `with_secret`
    secret_file: str | None = None  # where it comes from, if not from the variable


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def read_compute(environ: Mapping[str, str] | None = None, sharers: int = 1) -> Compute:
    variables = Variables(environ)
    # The kernels wait on memory, so a few threads take all that there is to gain.
    threads = min(max(usable_cores() // sharers, 1), 4)
    return Compute(
        kernels=variables.choice("BPSCOMPRESS_KERNELS", ("portable", "avx2", "neon")),
        threads=variables.integer("BPSCOMPRESS_THREADS", threads, 1, MAX_THREADS),
    )


def read_role(environ: Mapping[str, str] | None = None) -> str | None:
    return Variables(environ).choice("DMLC_ROLE", ROLES)


def needs_secret(environ: Mapping[str, str]) -> bool:
    """Whether a launcher has to make one."""
    variables = Variables(environ)
    return not variables.text("BPSCOMPRESS_SECRET") and not variables.flag("BPSCOMPRESS_INSECURE")


def served(environ: Mapping[str, str], address: str) -> dict[str, str]:
    """The variables for a process of the job that `bpscompress serve` runs at that address."""
    own = {name: value for name, value in environ.items() if name not in _PLACE_VARIABLES}
    return own | {SERVED: "1", "DMLC_PS_ROOT_URI": address}


def for_part_of_job(
    environ: Mapping[str, str],
    rank: int,
    size: int,
    local_rank: int,
    local_size: int,
    address: str,
    token: str,
) -> dict[str, str]:
    """The variables for a worker of a job that some workers of this process's job make up."""
    own = {name: value for name, value in environ.items() if name not in _OF_WHOLE_JOB}
    names = HOROVOD.rank, HOROVOD.size, HOROVOD.local_rank, HOROVOD.local_size, HOROVOD.job[0]
    place = zip(names, map(str, (rank, size, local_rank, local_size, token)), strict=True)
    return own | dict(place) | {"DMLC_PS_ROOT_URI": address}


def read_local_size(environ: Mapping[str, str] | None = None) -> int:
    """How many workers `bpslaunch` starts on this machine."""
    variables = Variables(environ)
    devices = variables.text("NVIDIA_VISIBLE_DEVICES") or "none"
    if devices.lower() in ("all", "none", "void"):
        return variables.integer("BYTEPS_LOCAL_SIZE", 1, 1)
    return max(sum(1 for device in devices.split(",") if device.strip()), 1)


def read_settings(
    role: str,
    environ: Mapping[str, str] | None = None,
    backend: str | None = None,
    *,
    resizing: bool = False,
) -> Settings:
    variables = Variables(environ)
    if variables.flag("BYTEPS_ENABLE_ASYNC"):
        raise ConfigError("BYTEPS_ENABLE_ASYNC is set, but asynchronous training is not offered")
    secret, insecure = variables.text("BPSCOMPRESS_SECRET"), variables.flag("BPSCOMPRESS_INSECURE")
    if secret and insecure:
        raise ConfigError("BPSCOMPRESS_SECRET and BPSCOMPRESS_INSECURE are both set; unset one")
    start = read_start(variables, role, backend, resizing)
    return Settings(
        **vars(start),
        compute=read_compute(environ, start.rank_info.local_size or start.rank_info.size),
        partition_bytes=min(
            variables.integer("BYTEPS_PARTITION_BYTES", PARTITION_BYTES, 1), _limits.PARTITION_BYTES
        ),
        min_compress_bytes=variables.integer("BYTEPS_MIN_COMPRESS_BYTES", 65536, 0),
        chose_threshold=variables.text("BYTEPS_MIN_COMPRESS_BYTES") is not None,
        host_sum=variables.flag("BPSCOMPRESS_HOST_SUM", default=True),
        shares_memory=variables.flag("BPSCOMPRESS_SHARED_MEMORY", default=True),
        timeout=variables.seconds("BPSCOMPRESS_TIMEOUT", 1800),
        peer_timeout=variables.seconds("BPSCOMPRESS_PEER_TIMEOUT", 30),
        log_level=_LOG_LEVELS[variables.choice("BYTEPS_LOG_LEVEL", tuple(_LOG_LEVELS)) or "info"],
        trace=_read_trace(variables),
        interface=variables.text("DMLC_INTERFACE"),
        node_host=variables.text("DMLC_NODE_HOST"),
        gloo_interface=(variables.text("GLOO_SOCKET_IFNAME") or "").partition(",")[0] or None,
        gloo_transport=variables.text("GLOO_DEVICE_TRANSPORT") or "TCP",
        min_workers=_checked_min_workers(read_min_workers(environ), start),
        launch=variables.text(LAUNCH),
        job_folder=variables.text(JOB_FOLDER),
        job_label=f"{variables.text('DMLC_PS_ROOT_URI')}:{variables.text('DMLC_PS_ROOT_PORT')}",
        insecure=insecure,
        secret=secret,
    )


def with_secret(settings: Settings) -> Settings:
    """For a process that is about to join. One that opens ports of ours and was given no secret
    takes the user's own, which this may make."""
    has_ports = settings.backend == "ps" and (settings.cluster or settings.rank_info.size > 1)
    if settings.secret or settings.insecure or not has_ports:
        return settings
    secret, path = own_secret()
    return replace(settings, secret=secret, secret_file=str(path))


def read_resumed(
    machines: object,
    servers: object,
    rank: object,
    old: RankInfo,
    backend: str | None = None,
    environ: Mapping[str, str] | None = None,
) -> Settings:
    """The environment's settings, with the arguments of `resume` for three of its variables."""
    rank = old.rank if rank is None or rank == -1 else rank
    environ = os.environ if environ is None else environ
    same = read_settings("worker", environ, backend)
    if same.cluster and same.cluster.is_served:
        raise ConfigError("under `bpscompress join` there is no resume(); serve with --min-workers")
    if same.launcher:
        size, cluster = same.rank_info.size, same.cluster
        # Where the user has set no DMLC_NUM_WORKER, either count may be meant.
        hosts = (1,) if same.launcher == "bpslaunch" else (size, old.machines)
        if (
            machines not in hosts
            or rank != same.rank_info.rank
            or (cluster and cluster.servers and servers != cluster.servers)
        ):
            raise ConfigError(
                f"resume({machines}, {servers}, {rank}): {same.launcher} has fixed this job's "
                "workers, servers and ranks. A job that changes its size needs a scheduler of its "
                "own, with bpslaunch and BYTEPS_FORCE_DISTRIBUTED=1"
            )
        return same
    given = {
        "DMLC_ROLE": "worker",
        "DMLC_NUM_WORKER": str(machines),
        "DMLC_NUM_SERVER": str(servers),
        "BYTEPS_GLOBAL_RANK": str(rank),
    }
    try:
        return read_settings("worker", {**environ, **given}, resizing=True)
    except ConfigError as error:
        raise ConfigError(f"resume({machines}, {servers}, {rank}): {error}") from None


def read_min_workers(environ: Mapping[str, str] | None = None) -> int:
    return Variables(environ).integer("BPSCOMPRESS_MIN_WORKERS", 0, 1, _limits.WORKERS)


def _checked_min_workers(least: int, start: Launch) -> int:
    has_scheduler = start.cluster is not None and not start.cluster.workers
    if least and not has_scheduler and start.rank_info.size > 1:
        fix = "Start the job with `bpscompress serve` and `join`, or with `bpscompress run`"
        if start.launcher == "torchrun":
            fix = "Use torchrun's own --nnodes=MIN:MAX and --max-restarts, with checkpoints"
        raise ConfigError(f"BPSCOMPRESS_MIN_WORKERS needs a scheduler of its own. {fix}")
    return least


def _read_trace(variables: Variables) -> Trace | None:
    if not variables.flag("BYTEPS_TRACE_ON"):
        return None
    end = variables.integer("BYTEPS_TRACE_END_STEP", 0, 0)
    first = variables.integer("BYTEPS_TRACE_START_STEP", min(end or 10, 10), 0)
    last = variables.integer("BYTEPS_TRACE_END_STEP", first + 10, max(first, 1))
    return Trace(os.path.abspath(variables.text("BYTEPS_TRACE_DIR") or "trace"), first, last)
