"""How a process was started, and so where it stands in its job."""

from dataclasses import dataclass

from .. import _limits
from .._errors import ConfigError
from . import launchers
from .address import has_address, read_address
from .ancestry import setter_of
from .launchers import TORCHRUN, Launcher, refuse_to_leave_out_peers, torch_group
from .variables import Variables

# The name of a launcher that runs the scheduler and the servers too.
WHOLE_JOB = "_BPSCOMPRESS_WHOLE_JOB"
# Set for the workers of `bpscompress join`, and for a server that is given its address.
SERVED = "_BPSCOMPRESS_SERVED"
ROLES = ("scheduler", "server", "worker")
_FOR_TORCH = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Cluster:
    host: str
    port: int
    machines: int
    servers: int
    # Under mpirun and srun only this is known, and machines and servers are counted as they join.
    workers: int = 0
    label: str = ""  # stands in for the port, where all run on one host with no launcher of ours
    is_served: bool = False  # by `serve`, which alone knows the counts, and gives out the ranks

    @property
    def by_hand(self) -> bool:
        """No launcher stands behind the label, so another job may have the same."""
        return bool(self.label) and not self.workers

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class RankInfo:
    """Where a worker stands among the others."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # 0 until joining, where only the hosts' names can tell
    machine: int = 0
    machines: int = 1
    is_even: bool = True  # all machines have the same number of workers


@dataclass(frozen=True)
class Launch:
    backend: str  # "ps" or "torch"
    cluster: Cluster | None  # None where one machine's workers exchange among themselves
    rank_info: RankInfo
    launcher: str | None  # the name of one that has fixed the job's size
    launcher_pid: int | None  # of one whose death would leave its workers running


def read_start(variables: Variables, role: str, backend: str | None, resizing: bool) -> Launch:
    has_role = role == "worker" and variables.choice("DMLC_ROLE", ROLES)
    if role == "worker" and backend is None:
        backend = "torch" if not has_role and _started_for_torch(variables) else "ps"
    launcher, launcher_pid = variables.text(WHOLE_JOB), None
    cluster: Cluster | None
    if variables.text(SERVED) and backend != "torch":
        rank_info, cluster = _read_served(variables)
    elif role != "worker":
        rank_info, cluster = RankInfo(), _read_cluster(variables)
    elif backend == "torch":
        if variables.text(launchers.APART):
            raise ConfigError(
                "environ= describes a job with servers, or a job of one. torch.distributed reads "
                "the process's own variables, so use Job(backend='torch') without it"
            )
        rank_info, cluster = _read_torch_rank_info(variables), None
        launcher = "torchrun" if variables.text(TORCHRUN) else "torch.distributed"
    elif has_role:
        rank_info = _read_rank_info(variables)
        distributed = variables.flag("BYTEPS_FORCE_DISTRIBUTED") or rank_info.machines > 1
        cluster = _read_cluster(variables) if distributed else None
        if cluster is None and not resizing:  # a scheduler would notice ranks that are too many
            why = "DMLC_ROLE and DMLC_NUM_WORKER=1 say so, and must be unset or corrected"
            refuse_to_leave_out_peers(variables, rank_info.size, why)
    elif found := launchers.find_launcher(variables):
        launcher, (rank_info, cluster) = found.name, _read_launched(variables, found)
        if found is launchers.OPEN_MPI and any(map(variables.text, found.job)):
            launcher_pid = setter_of(found.rank)
    else:
        _refuse_to_train_alone(variables)
        launcher, rank_info, cluster = None, RankInfo(), None
    return Launch(backend or "ps", cluster, rank_info, launcher, launcher_pid)


def _read_cluster(variables: Variables) -> Cluster:
    return Cluster(
        *read_address(variables),
        machines=variables.integer("DMLC_NUM_WORKER", None, 1, _limits.WORKERS),
        servers=variables.integer("DMLC_NUM_SERVER", None, 1, _limits.SERVERS),
    )


def _read_served(variables: Variables) -> tuple[RankInfo, Cluster]:
    local_size = variables.integer("BYTEPS_LOCAL_SIZE", 1, 1, _limits.WORKERS)
    local_rank = variables.integer("BYTEPS_LOCAL_RANK", 0, 0, local_size - 1)
    rank_info = RankInfo(local_rank, local_size, local_rank, local_size)
    return rank_info, Cluster(*read_address(variables), 0, 0, is_served=True)


def _read_rank_info(variables: Variables) -> RankInfo:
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
        return RankInfo(rank, size, local_rank, local_size, rank // local_size, machines)
    machine = variables.integer("DMLC_WORKER_ID", 0 if machines == 1 else None, 0, machines - 1)
    return RankInfo(
        machine * local_size + local_rank, size, local_rank, local_size, machine, machines
    )


def _refuse_to_train_alone(variables: Variables) -> None:
    """A process that was meant to have peers must not quietly become a job of one."""
    for name in ("DMLC_NUM_WORKER", "BYTEPS_LOCAL_SIZE"):
        if variables.integer(name, 1, 1) > 1:
            raise ConfigError(f"{name} is set but DMLC_ROLE is not; set DMLC_ROLE=worker")
    if variables.text(TORCHRUN) and variables.integer("WORLD_SIZE", 1, 0) > 1:
        raise ConfigError(
            "torchrun starts no servers, so backend='ps' needs DMLC_ROLE and the other DMLC_* "
            "variables; or call init() without it"
        )
    why = (
        "to join them, call init() with no backend, after torch.distributed.init_process_group() "
        "or with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set"
    )
    refuse_to_leave_out_peers(variables, 1, why)


def _started_for_torch(variables: Variables) -> bool:
    """By torchrun, or else with more peers than a launcher explains, as after `mp.spawn`."""
    if variables.text(TORCHRUN):
        return True
    launcher = launchers.find_launcher(variables)
    launched = launchers.read_size(variables, launcher) if launcher else 1
    if not variables.text(launchers.APART) and (group := torch_group()):
        return group[1] > launched
    described = variables.text("MASTER_ADDR") and variables.text("RANK")
    return bool(described) and variables.integer("WORLD_SIZE", 1, 0) > launched


def _read_torch_rank_info(variables: Variables) -> RankInfo:
    if group := torch_group():
        rank, size = group
    elif all(map(variables.text, _FOR_TORCH)):
        size = variables.integer("WORLD_SIZE", None, 1, _limits.WORKERS)
        rank = variables.integer("RANK", None, 0, size - 1)
    else:
        raise ConfigError(
            "the 'torch' backend needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. Start the "
            "script with torchrun, or call torch.distributed.init_process_group() first"
        )
    if not variables.text("GROUP_WORLD_SIZE"):
        return RankInfo(rank, size, local_size=0)
    local_size = variables.integer("LOCAL_WORLD_SIZE", None, 1, size)
    local_rank = variables.integer("LOCAL_RANK", None, 0, local_size - 1)
    machines = variables.integer("GROUP_WORLD_SIZE", None, 1, size)
    machine = variables.integer("GROUP_RANK", None, 0, machines - 1)
    return RankInfo(rank, size, local_rank, local_size, machine, machines)


def _read_launched(variables: Variables, launcher: Launcher) -> tuple[RankInfo, Cluster | None]:
    size = launchers.read_size(variables, launcher)
    if size == 1:
        _refuse_to_train_alone(variables)
        return RankInfo(), None
    rank = variables.integer(launcher.rank, None, 0, size - 1)
    local_size = launchers.read_local_size(variables, launcher, size)
    local_rank = variables.integer(launcher.local_rank, None, 0, local_size - 1)
    rank_info = RankInfo(rank, size, local_rank, local_size)
    if local_size == size:
        marks = [variables.text(name) for name in launcher.job]
        job = marks if any(marks) else setter_of(launcher.rank)  # MPICH names no job
        label = f"{job} {variables.text('DMLC_PS_ROOT_PORT')}"
        return rank_info, Cluster("localhost", 0, 0, 0, size, label)
    if not has_address(variables):
        raise ConfigError(
            f"{launcher.name} has started workers on several hosts. Set DMLC_PS_ROOT_URI to the "
            "address of rank 0's host, and DMLC_PS_ROOT_PORT to a free port there"
        )
    return rank_info, Cluster(*read_address(variables), 0, 0, size)
