"""What other programs' launchers, and PyTorch, say of a process and its peers."""

import re
import sys
from dataclasses import dataclass

from .. import _limits
from .._errors import ConfigError
from .ancestry import is_bare_shell
from .variables import Variables

# Set among variables that are not this process's, where its process group has no say either.
APART = "_BPSCOMPRESS_APART"
TORCHRUN = "TORCHELASTIC_RUN_ID"
_SPECIAL_STEPS = 0xFFFFFFF0  # from here on Slurm numbers batch scripts and interactive shells
# These tell of peers, though not enough to join them.
_SIZES = ("PMI_SIZE", "PALS_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE")


@dataclass(frozen=True)
class Launcher:
    """The variables in which another program's launcher tells a process its rank."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    job: tuple[str, ...]  # together they tell this job from the others on its host


OPEN_MPI = Launcher(
    "mpirun",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"),
)
_MPICH = Launcher("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ())
_SLURM = Launcher(
    "srun",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_LOCALID",
    "SLURM_STEP_TASKS_PER_NODE",
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
)
_CRAY = Launcher(
    "mpiexec", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE", ("PALS_APID",)
)
HOROVOD = Launcher(
    "horovodrun",
    "HOROVOD_RANK",
    "HOROVOD_SIZE",
    "HOROVOD_LOCAL_RANK",
    "HOROVOD_LOCAL_SIZE",
    ("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
)


def find_launcher(variables: Variables) -> Launcher | None:
    """The innermost: the others may run inside srun, which may set the PMI variables too."""
    if variables.text(TORCHRUN):
        return None
    for launcher in (HOROVOD, OPEN_MPI):
        if variables.text(launcher.rank):
            return launcher
    if variables.text(_MPICH.rank) and variables.text(_MPICH.local_rank):
        return _MPICH
    step = variables.integer("SLURM_STEP_ID", _SPECIAL_STEPS, 0) < _SPECIAL_STEPS
    tasks = read_size(variables, _SLURM) if step else 0
    if variables.text(_CRAY.local_rank) and variables.integer(_CRAY.size, tasks, 1) != tasks:
        return _CRAY
    if step:
        return None if _in_sruns_shell(variables) else _SLURM
    return _MPICH if variables.text(_MPICH.rank) else None


def read_size(variables: Variables, launcher: Launcher) -> int:
    name = "SLURM_NTASKS" if launcher is _SLURM and not variables.text(_SLURM.size) else None
    return variables.integer(name or launcher.size, None, 1, _limits.WORKERS)


def read_local_size(variables: Variables, launcher: Launcher, size: int) -> int:
    if launcher is _SLURM:
        return _tasks_on_this_node(variables, size)
    return variables.integer(launcher.local_size, None, 1, size)


def torch_group() -> tuple[int, int] | None:
    """The rank and the size in the script's own process group, if it has made one."""
    dist = sys.modules.get("torch.distributed")
    # Another thread may be importing it, and a build without it has no such function.
    if not getattr(dist, "is_initialized", bool)():
        return None
    assert dist is not None
    return dist.get_rank(), dist.get_world_size()


def refuse_to_leave_out_peers(variables: Variables, size: int, why: str) -> None:
    """Raises if more ranks were started than `size`, which `why` explains."""
    group, launcher = None if variables.text(APART) else torch_group(), find_launcher(variables)
    counts = {
        "the script's process group": group[1] if group else 1,
        "WORLD_SIZE": variables.integer("WORLD_SIZE", 1, -1),
    }
    if launcher:
        counts[launcher.name] = read_size(variables, launcher)
    elif not variables.text(TORCHRUN) and not _in_sruns_shell(variables):
        for name in (HOROVOD.size, OPEN_MPI.size, *_SIZES):
            counts[name] = variables.integer(name, 1, 0)
    for source, count in counts.items():
        if count > size:
            raise ConfigError(
                f"{source} counts {count} ranks, but this job would have {size}, so they would not "
                f"train together: {why}. For separate jobs, start each with `bpscompress run`"
            )


def _in_sruns_shell(variables: Variables) -> bool:
    """Under `srun --pty bash` the other tasks have no input, and never run what is typed."""
    pty = variables.text("SLURM_PTY_PORT")
    return pty is not None and is_bare_shell(variables.integer("SLURM_TASK_PID", 0, 0))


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
