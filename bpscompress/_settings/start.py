"""How a process was started, and so where it stands in its job."""

import re
import sys
from dataclasses import dataclass

from .. import _limits
from .._ancestry import setter_of
from .._errors import ConfigError
from .variables import Variables

# The name of a launcher that runs the scheduler and the servers too.
WHOLE_JOB = "_BPSCOMPRESS_WHOLE_JOB"
_TORCHRUN = "TORCHELASTIC_RUN_ID"
ROLES = ("scheduler", "server", "worker")
_SPECIAL_STEPS = 0xFFFFFFF0  # from here on Slurm numbers batch scripts and interactive shells


@dataclass(frozen=True)
class _Launcher:
    """The variables in which another program's launcher tells a process its place."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    job: tuple[str, ...]  # together they tell this job from the others on its host


_OPEN_MPI = _Launcher(
    "mpirun",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"),
)
_MPICH = _Launcher("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ())
_SLURM = _Launcher(
    "srun",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_LOCALID",
    "SLURM_STEP_TASKS_PER_NODE",
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
)


@dataclass(frozen=True)
class Cluster:
    host: str
    port: int
    machines: int
    servers: int
    # Under mpirun and srun only this is known, and machines and servers are counted as they join.
    workers: int = 0
    label: str = ""  # stands in for the port, where all run on one host with no launcher of ours

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Place:
    """Where a worker stands among the others."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # 0 until joining, where only the hosts' names can tell
    machine: int = 0
    machines: int = 1


@dataclass(frozen=True)
class Start:
    backend: str  # "ps" or "torch"
    cluster: Cluster | None  # None where one machine's workers exchange among themselves
    place: Place
    launcher: str | None  # the name of one that has fixed the job's size
    launcher_pid: int | None  # of one whose death would leave its workers running
    caution: str | None  # about variables that are sound, but may not be what was meant


def read_start(variables: Variables, role: str, backend: str | None) -> Start:
    has_role = role == "worker" and variables.choice("DMLC_ROLE", ROLES)
    if role == "worker" and backend is None:
        backend = "torch" if not has_role and _started_for_torch(variables) else "ps"
    launcher = variables.text(WHOLE_JOB)
    launcher_pid = caution = None
    cluster: Cluster | None
    if role != "worker":
        place, cluster = Place(), _read_cluster(variables)
    elif backend == "torch":
        place, cluster = _read_torch_place(variables), None
        launcher = "torchrun" if variables.text(_TORCHRUN) else "torch.distributed"
        if variables.text("BPSCOMPRESS_SECRET") and place.rank == 0:
            caution = "torch.distributed ignores BPSCOMPRESS_SECRET; use a network that you trust"
    elif has_role:
        place = _read_place(variables)
        distributed = variables.flag("BYTEPS_FORCE_DISTRIBUTED") or place.machines > 1
        cluster = _read_cluster(variables) if distributed else None
        others = (each for each in (_OPEN_MPI, _MPICH, _SLURM) if variables.text(each.size))
        other = next(others, None) if place.size == 1 and not launcher else None
        if other and variables.text(other.size) != "1":
            caution = (
                f"{other.name} has started several workers, but DMLC_ROLE and DMLC_NUM_WORKER make "
                "each a job of one; unset them if the workers are to train together"
            )
    elif found := _find_launcher(variables):
        launcher, (place, cluster) = found.name, _read_launched(variables, found)
        if found is _OPEN_MPI and any(map(variables.text, found.job)):
            launcher_pid = setter_of(found.rank)
    else:
        _refuse_to_train_alone(variables)
        launcher, place, cluster = None, Place(), None
    return Start(backend or "ps", cluster, place, launcher, launcher_pid, caution)


def _read_address(variables: Variables) -> tuple[str, int]:
    host = variables.required("DMLC_PS_ROOT_URI").strip("[]")
    return host, variables.integer("DMLC_PS_ROOT_PORT", None, 1, 65535)


def _read_cluster(variables: Variables) -> Cluster:
    return Cluster(
        *_read_address(variables),
        machines=variables.integer("DMLC_NUM_WORKER", None, 1, _limits.WORKERS),
        servers=variables.integer("DMLC_NUM_SERVER", None, 1, _limits.SERVERS),
    )


def _read_place(variables: Variables) -> Place:
    role = variables.choice("DMLC_ROLE", ROLES)
    if role != "worker":
        raise ConfigError(
            f"DMLC_ROLE is {role!r}, but only workers call init(); start a {role} with bpslaunch"
        )
    machines = variables.integer("DMLC_NUM_WORKER", None, 1, _limits.WORKERS)
    local_size = variables.integer("BYTEPS_LOCAL_SIZE", 1, 1, _limits.WORKERS // machines)
    size = machines * local_size
    local_rank = variables.integer(
        "BYTEPS_LOCAL_RANK", 0 if local_size == 1 else None, 0, local_size - 1
    )
    if variables.text("BYTEPS_GLOBAL_RANK"):
        rank = variables.integer("BYTEPS_GLOBAL_RANK", None, 0, size - 1)
        return Place(rank, size, local_rank, local_size, rank // local_size, machines)
    machine = variables.integer("DMLC_WORKER_ID", 0 if machines == 1 else None, 0, machines - 1)
    return Place(machine * local_size + local_rank, size, local_rank, local_size, machine, machines)


def _refuse_to_train_alone(variables: Variables) -> None:
    """A process that was meant to have peers must not quietly become a job of one."""
    for name in ("DMLC_NUM_WORKER", "BYTEPS_LOCAL_SIZE"):
        if variables.integer(name, 1, 1) > 1:
            raise ConfigError(f"{name} is set but DMLC_ROLE is not; set DMLC_ROLE=worker")


def _torch_group() -> tuple[int, int] | None:
    """The rank and the size in the script's own process group, if it has made one."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    return dist.get_rank(), dist.get_world_size()


def _started_for_torch(variables: Variables) -> bool:
    """By torchrun, or else in a way that has peers and that no launcher of ours explains."""
    if variables.text(_TORCHRUN):
        return True
    if _find_launcher(variables):
        return False
    if group := _torch_group():
        return group[1] > 1
    described = variables.text("MASTER_ADDR") and variables.text("RANK")
    return bool(described) and variables.integer("WORLD_SIZE", 1, 0) > 1


def _read_torch_place(variables: Variables) -> Place:
    if group := _torch_group():
        rank, size = group
    elif all(map(variables.text, ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))):
        size = variables.integer("WORLD_SIZE", None, 1, _limits.WORKERS)
        rank = variables.integer("RANK", None, 0, size - 1)
    else:
        raise ConfigError(
            "the 'torch' backend needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. Start the "
            "script with torchrun, or call torch.distributed.init_process_group() first"
        )
    if not variables.text("GROUP_WORLD_SIZE"):
        return Place(rank, size, local_size=0)
    local_size = variables.integer("LOCAL_WORLD_SIZE", None, 1, size)
    local_rank = variables.integer("LOCAL_RANK", None, 0, local_size - 1)
    machines = variables.integer("GROUP_WORLD_SIZE", None, 1, size)
    machine = variables.integer("GROUP_RANK", None, 0, machines - 1)
    return Place(rank, size, local_rank, local_size, machine, machines)


def _find_launcher(variables: Variables) -> _Launcher | None:
    """The innermost: torchrun and mpirun may run inside srun, which may set PMI_RANK too."""
    if variables.text(_TORCHRUN):
        if variables.integer("WORLD_SIZE", 1, 0) > 1:
            raise ConfigError(
                "torchrun starts no servers, so backend='ps' needs DMLC_ROLE and the other DMLC_* "
                "variables; or call init() without it"
            )
        return None
    if variables.text(_OPEN_MPI.rank):
        return _OPEN_MPI
    in_step = variables.integer("SLURM_STEP_ID", _SPECIAL_STEPS, 0) < _SPECIAL_STEPS
    if variables.text(_MPICH.local_rank if in_step else _MPICH.rank):
        return _MPICH
    return _SLURM if in_step else None


def _read_launched(variables: Variables, launcher: _Launcher) -> tuple[Place, Cluster | None]:
    total = launcher.size
    if launcher is _SLURM and not variables.text(total):
        total = "SLURM_NTASKS"
    size = variables.integer(total, None, 1, _limits.WORKERS)
    if size == 1:
        _refuse_to_train_alone(variables)
        return Place(), None
    rank = variables.integer(launcher.rank, None, 0, size - 1)
    if launcher is _SLURM:
        local_size = _tasks_on_this_node(variables, size)
    else:
        local_size = variables.integer(launcher.local_size, None, 1, size)
    local_rank = variables.integer(launcher.local_rank, None, 0, local_size - 1)
    place = Place(rank, size, local_rank, local_size)
    if local_size == size:
        marks = [variables.text(name) for name in (*launcher.job, "DMLC_PS_ROOT_PORT")]
        label = f"{marks if any(marks) else setter_of(launcher.rank)}"  # MPICH names no job
        return place, Cluster("localhost", 0, 0, 0, size, label)
    if not variables.text("DMLC_PS_ROOT_URI") or not variables.text("DMLC_PS_ROOT_PORT"):
        raise ConfigError(
            f"{launcher.name} has started workers on several hosts. Set DMLC_PS_ROOT_URI to the "
            "address of rank 0's host, and DMLC_PS_ROOT_PORT to a free port there"
        )
    return place, Cluster(*_read_address(variables), 0, 0, size)


def _tasks_on_this_node(variables: Variables, size: int) -> int:
    name = _SLURM.local_size if variables.text(_SLURM.local_size) else "SLURM_TASKS_PER_NODE"
    if (text := variables.text(name)) is None:
        nodes = "SLURM_STEP_NUM_NODES" if variables.text("SLURM_STEP_NUM_NODES") else "SLURM_NNODES"
        text = str(size) if variables.integer(nodes, 1, 1) == 1 else variables.required(name)
    runs = [re.fullmatch(r"(\d{1,5})(?:\(x(\d{1,5})\))?", run) for run in text.split(",")]
    counts = [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]
    if not all(runs) or sum(counts) != size:
        raise ConfigError(f"{name} must list {size} tasks in a form like '4(x2),1', not {text!r}")
    node = variables.integer("SLURM_NODEID", 0 if len(counts) == 1 else None, 0, len(counts) - 1)
    return counts[node]
