"""Reads what the launchers' variables say about rank, world size and nodes."""

import errno
import multiprocessing
import socket
from collections.abc import Mapping
from dataclasses import dataclass

VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_USE_AGENT_STORE"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    *("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_ID"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    *("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Sourced:
    """A number, and the variable or argument that gave it."""

    source: str
    value: int

    def __str__(self) -> str:
        return f"{self.source}={self.value}"


@dataclass(frozen=True)
class Task:
    """This process's place in a job of Slurm or Open MPI, as far as it is known."""

    rank: Sourced | None = None
    size: Sourced | None = None
    sign_of_several_nodes: str | None = None


def launch_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the launchers' variables that are set. The list is fixed, and holds no secrets."""
    return {name: environ[name] for name in VARIABLES if name in environ}


def read_number(environ: Mapping[str, str], name: str) -> Sourced | None:
    """Returns the variable's number, or None if it is unset or malformed."""
    try:
        return Sourced(name, int(environ.get(name, "")))
    except ValueError:
        return None


def read_task(environ: Mapping[str, str]) -> Task:
    # Under `srun torchrun` or mp.spawn, a task is the parent of several ranks.
    if "TORCHELASTIC_RUN_ID" in environ or multiprocessing.parent_process() is not None:
        return Task()
    # mpirun goes first: in an allocation, Slurm's variables describe its daemons.
    if rank := read_number(environ, "OMPI_COMM_WORLD_RANK"):
        spread = _sign_of_spread(environ, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
        return Task(rank, read_number(environ, "OMPI_COMM_WORLD_SIZE"), spread)
    # The shell of sbatch or salloc has a task count, but is no task.
    step = read_number(environ, "SLURM_STEP_ID")
    is_shell = step.value >= _FIRST_SPECIAL_STEP if step else "SLURM_TASK_PID" in environ
    if not is_shell and (rank := read_number(environ, "SLURM_PROCID")):
        size = _slurm_count(environ, "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS")
        nodes = _slurm_count(environ, "SLURM_JOB_NUM_NODES", "SLURM_NNODES", "SLURM_STEP_NUM_NODES")
        return Task(rank, size, str(nodes) if nodes and nodes.value > 1 else None)
    return Task()


def sign_of_several_nodes(environ: Mapping[str, str]) -> str | None:
    """Returns the variables that show the job to have several nodes, if any do."""
    if (sign := read_task(environ).sign_of_several_nodes) or _torchrun_store_is_here(environ):
        return sign
    return _sign_of_spread(environ, "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def uses_torchrun_store(environ: Mapping[str, str]) -> bool:
    return environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _slurm_count(environ: Mapping[str, str], *names: str) -> Sourced | None:
    """Returns the count in the last variable that is set, which is the step's own.

    It is attributed to the first of `names` that has the same value.
    """
    counts = list(filter(None, (read_number(environ, name) for name in names)))
    return next((count for count in counts if count.value == counts[-1].value), None)


def _sign_of_spread(environ: Mapping[str, str], total_name: str, per_node_name: str) -> str | None:
    """Returns the two variables as text, if they show that the job spans several nodes."""
    total, per_node = read_number(environ, total_name), read_number(environ, per_node_name)
    return f"{total}, {per_node}" if total and per_node and per_node.value < total.value else None


def _torchrun_store_is_here(environ: Mapping[str, str]) -> bool:
    """Whether torchrun's store is on this machine, so that its "nodes" may all be local."""
    if not uses_torchrun_store(environ):
        return False
    try:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", int(environ.get("MASTER_PORT", ""))))
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    except (ValueError, OverflowError):
        pass
    return False
