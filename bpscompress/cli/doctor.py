"""`bpscompress doctor`: what this host has, how it reads the job's variables, and what to mend."""

import difflib
import importlib.metadata
import logging
import os
import platform
import shutil
import socket
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import zmq

from .._errors import ConfigError, Error, JobError
from .._log import counted, start_logging
from .._version import __version__
from ..compression import cuda
from ..compression.partition import choose_kernels
from ..device import driver
from ..launch import launchers
from ..launch.processes import import_failure
from ..settings import (
    JOB_VARIABLES,
    Cluster,
    Settings,
    read_compute,
    read_role,
    read_settings,
    with_secret,
)
from ..settings.secret import SHORT_SECRET
from ..transport import addresses
from ..transport.probe import probe
from ..transport.scheduler_client import SchedulerClient

_PATIENCE_SECONDS = 3.0
_FOR_THE_BUILD = ("BPSCOMPRESS_CUDA", "BPSCOMPRESS_CUDA_ARCHS")
_COUNTS = ("DMLC_NUM_WORKER", "DMLC_WORKER_ID", "DMLC_NUM_SERVER")


class Finding(NamedTuple):
    subject: str
    text: str
    fix: str | None = None  # for a problem


def run() -> int:
    start_logging(logging.ERROR)
    problems = 0
    for check in (_versions, _kernels, _cuda, _frameworks, _variables, _job):
        for subject, text, fix in check():
            _show(subject, f"PROBLEM: {text}" if fix else text)
            if fix:
                _show("", f"Fix: {fix}")
                problems += 1
    print(f"\n{counted(problems, 'problem') if problems else 'No problem'} found.")
    return 1 if problems else 0


def _show(subject: str, text: str) -> None:
    """Only a terminal gets folded lines, so that logs can be searched."""
    lines = [text]
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns - 13, 40)
        lines = textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)
    print(f"{subject:12}" + f"\n{'':12}".join(lines), flush=True)


def _installed(*distributions: str) -> str | None:
    for distribution in distributions:
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def _versions() -> Iterator[Finding]:
    yield Finding("bpscompress", f"{__version__}, in {os.path.dirname(os.path.dirname(__file__))}")
    yield Finding(
        "Python", f"{platform.python_version()} on {platform.machine()}, {sys.executable}"
    )
    yield Finding("NumPy", str(_installed("numpy")))
    versions = f"{zmq.zmq_version()}, through pyzmq {zmq.pyzmq_version()}"
    if zmq.has("curve"):
        yield Finding("ZeroMQ", f"{versions}, with encryption")
    else:
        fix = "pip install --force-reinstall --only-binary pyzmq pyzmq"
        yield Finding("ZeroMQ", f"{versions} cannot encrypt, so no job can have a secret", fix)


def _kernels() -> Iterator[Finding]:
    try:
        compute = read_compute()
        chosen, best = choose_kernels(compute.kernels), choose_kernels(None)
    except ConfigError as error:
        yield Finding("kernels", str(error), "correct that variable, or unset it")
        return
    slower = f"; {best} is faster, without BPSCOMPRESS_KERNELS" if chosen != best else ""
    yield Finding("kernels", f"{chosen}, on up to {counted(compute.threads, 'thread')}{slower}")


def _cuda() -> Iterator[Finding]:
    version = cuda.built_for()
    built = f"the kernels are built, with CUDA {version}" if version else cuda.NOT_BUILT
    try:
        names = driver.device_names()
    except Error as error:
        absent = str(error).removeprefix("CUDA: ")
        yield Finding("CUDA", f"off: {absent}. The CPU needs none. For a GPU, {built}")
        return
    for device, name in enumerate(names):
        if reason := cuda.why_off(device):
            fix = "install again, with an nvcc on the PATH that this driver and this GPU support"
            fix = "free some of its memory" if "out of memory" in reason else fix
            yield Finding("CUDA", f"{name}: arrays go through the host, since {reason}", fix)
        else:
            yield Finding("CUDA", f"on for GPU {device}, {name}: {built}")


def _frameworks() -> Iterator[Finding]:
    version = _installed("mxnet", *(f"mxnet-cu{cuda}" for cuda in (117, 116, 112, 110, 102)))
    if not (why := import_failure("bpscompress.mxnet._import")):
        yield Finding("MXNet", f"{version or 'a build from source'}, which loads")
    elif version is None:
        yield Finding("MXNet", 'not installed. For Gluon: pip install ".[mxnet]"')
    else:
        fix = 'in the checkout, pip install ".[mxnet]"; MXNet also needs libquadmath0 and libgomp1'
        yield Finding("MXNet", f"{version} does not load: {why}", fix)
    yield Finding("PyTorch", _installed("torch") or 'not installed: pip install ".[torch]"')
    version, tensorflow = _installed("keras"), _installed("tensorflow", "tensorflow-cpu")
    if version is None:
        yield Finding("Keras", 'not installed: pip install ".[keras]"')
    elif version.startswith("2."):
        yield Finding("Keras", f'{version}, too old for bpscompress.keras: pip install ".[keras]"')
    else:
        yield Finding("Keras", f"{version}, with TensorFlow {tensorflow or 'not installed'}")


def _variables() -> Iterator[Finding]:
    names = sorted(n for n in os.environ if n.startswith(("DMLC_", "BYTEPS_", "BPSCOMPRESS_")))
    shown = [
        f"{name}={'(hidden)' if name == 'BPSCOMPRESS_SECRET' else os.environ[name]}"
        for name in names
        if name in JOB_VARIABLES
    ]
    yield Finding("variables", " ".join(shown) or "none is set")
    idle = []
    for name in (name for name in names if name not in (*JOB_VARIABLES, *_FOR_THE_BUILD)):
        nearest = difflib.get_close_matches(name, JOB_VARIABLES, n=1, cutoff=0.92)
        if nearest or name.startswith("BPSCOMPRESS_"):
            fix = f"name it {nearest[0]}" if nearest else "unset it; docs/running.md has the names"
            yield Finding("variables", f"nothing reads {name}", fix)
        else:
            idle.append(name)
    if idle:
        yield Finding("variables", f"these have no effect: {', '.join(idle)}")


def _job() -> Iterator[Finding]:
    try:
        role, settings = _read_job()
        chosen = addresses.chosen_address(settings)
    except ConfigError as error:
        yield Finding("job", str(error), "correct that variable; docs/running.md describes each")
        return
    rank_info, cluster = settings.rank_info, settings.cluster
    if role != "worker":
        assert cluster is not None
        sizes = f"{counted(cluster.machines, 'machine')} and {counted(cluster.servers, 'server')}"
        yield Finding("job", f"this is {'the' if role == 'scheduler' else 'a'} {role}, for {sizes}")
    elif rank_info.size == 1 and cluster is None:
        yield Finding("job", "a job of one, with no scheduler or server")
    elif not rank_info.local_size:
        yield Finding(
            "job", f"this is worker {rank_info.rank} of {rank_info.size}, by {settings.launcher}"
        )
    else:
        source = f", by {settings.launcher}" if settings.launcher else ""
        where = f"number {rank_info.local_rank} of {rank_info.local_size} on this machine{source}"
        yield Finding("job", f"this is worker {rank_info.rank} of {rank_info.size}, and {where}")
    yield Finding(
        "settings",
        f"partitions of {settings.partition_bytes:,} bytes, no codec under "
        f"{settings.min_compress_bytes:,}; waits {settings.timeout:g} s for a live peer, and "
        f"{settings.peer_timeout:g} s for a silent one",
    )
    if cluster and cluster.workers and (idle := [n for n in _COUNTS if n in os.environ]):
        yield Finding("job", f"under {settings.launcher} these have no effect: {', '.join(idle)}")
    try:
        settings = with_secret(settings)
    except ConfigError as error:
        text, _, fix = str(error).rpartition(". ")
        yield Finding("security", text, fix)
        return
    if cluster or rank_info.size > 1:
        yield _security(settings)
    if cluster and not cluster.label:
        yield from _network(role, settings, cluster, chosen and chosen[0])
    elif settings.backend == "torch":
        yield Finding("scheduler", "none is needed: torch.distributed carries the payloads")
    elif rank_info.size > 1:
        yield Finding("scheduler", "this machine's workers start their own, on loopback")


def _security(settings: Settings) -> Finding:
    if settings.secret is None and settings.backend == "torch":
        return Finding("security", "payloads are not encrypted; BPSCOMPRESS_SECRET turns that on")
    if settings.secret is None:
        text = "anyone who can reach the job's ports can join or stop it"
        return Finding("security", text, "unset BPSCOMPRESS_INSECURE")
    source = settings.secret_file or "BPSCOMPRESS_SECRET"
    if len(settings.secret) < SHORT_SECRET:
        fix = "use the same long phrase on every host"
        return Finding("security", f"the secret in {source} is short enough to guess", fix)
    return Finding("security", f"links are encrypted, with the secret in {source}")


def _read_job() -> tuple[str, Settings]:
    role = read_role()
    if role == "worker" and "BYTEPS_LOCAL_RANK" not in os.environ:
        return role, launchers.read_machine()  # as for the first worker that bpslaunch would start
    return role or "worker", read_settings(role or "worker")


def _network(
    role: str, settings: Settings, cluster: Cluster, chosen: str | None
) -> Iterator[Finding]:
    address = addresses.resolve(cluster.host)
    if address is None or (route := addresses.route_to(address)) is None:
        what = "has no address" if address is None else "cannot be reached by any route"
        fix = "set DMLC_PS_ROOT_URI to an address that every host can reach"
        yield Finding("scheduler", f"{cluster.host!r} {what}", fix)
        return
    if chosen and not _is_ours(chosen):
        yield Finding(
            "address", f"{chosen} is not this host's", "correct DMLC_NODE_HOST, or unset it"
        )
    elif role == "scheduler" and not chosen and not _is_ours(address):
        fix = "start the scheduler there, or name the address to listen on in DMLC_NODE_HOST"
        yield Finding("address", f"{address} (DMLC_PS_ROOT_URI) is not this host's", fix)
        return
    elif not chosen and addresses.is_loopback_only_here(cluster.host, address):
        yield Finding("address", f"{cluster.host} is this host, which listens on all its addresses")
    else:
        yield Finding("address", f"{chosen or route} is the one that a server here offers")

    try:
        listener = probe(addresses.tcp(address, cluster.port), _PATIENCE_SECONDS)
    except OSError as error:
        if isinstance(error, ConnectionRefusedError) and role == "scheduler":
            yield Finding("scheduler", f"not started, and nothing else listens at {cluster}")
        elif isinstance(error, ConnectionRefusedError) and cluster.workers:
            yield Finding("scheduler", f"its host answers, and worker 0 will start it at {cluster}")
        else:
            fix = "start it, correct DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT, or open that port"
            yield Finding("scheduler", f"no answer from {cluster}: {error.strerror or error}", fix)
        return
    if listener in ("something else", "silent"):
        fix = "end it, or choose another DMLC_PS_ROOT_PORT on every host"
        frozen = ", or a scheduler that is frozen" if listener == "silent" else ""
        yield Finding("scheduler", f"another program listens at {cluster}{frozen}", fix)
    else:
        yield from _scheduler(settings, cluster)


def _is_ours(address: str) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        try:
            probe.bind((address, 0))
        except OSError:
            return False
        return True


def _scheduler(settings: Settings, cluster: Cluster) -> Iterator[Finding]:
    member = SchedulerClient(replace(settings, timeout=_PATIENCE_SECONDS), cluster)
    try:
        status = member.inquire()
    except JobError as error:
        text, _, fix = str(error).partition(". ")
        yield Finding("scheduler", text, fix or "see its log")
        return
    finally:
        member.close()
    doing = f"waits for {status['missing']}" if status["missing"] else "its job is running"
    if status["failure"]:
        doing = f"its job has failed: {status['failure']}"
    yield Finding("scheduler", f"answers at {cluster}, and {doing}")
    for what, ours, theirs in (
        ("bpscompress's release", __version__, status["release"]),
        ("DMLC_NUM_WORKER", cluster.machines, status["machines"]),
        ("DMLC_NUM_SERVER", cluster.servers, status["servers"]),
    ):
        if ours != theirs:
            fix = "make it the same on every host"
            yield Finding("scheduler", f"{what} is {ours} here, but {theirs} there", fix)
