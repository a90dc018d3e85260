"""What the launcher and the caller say about rank and world size, and where they disagree."""

import errno
import ipaddress
import multiprocessing
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...errors import ShmTensorError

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
class Claim:
    """A number, and the variable or argument that gave it."""

    source: str
    value: int

    def __str__(self) -> str:
        return f"{self.source}={self.value}"


@dataclass(frozen=True)
class Launch:
    """Each list goes from the launcher outermost to the caller's own argument."""

    ranks: list[Claim]
    sizes: list[Claim]
    sign_of_several_nodes: str | None

    def problems(self) -> Iterator[str]:
        for first, other in _disagreements(self.sizes):
            yield (
                f"{other} contradicts {first}, the number of processes that were started. "
                + _remedy(first, other, "or start as many processes as it says")
            )
        for first, other in _disagreements(self.ranks):
            yield (
                f"{other} contradicts {first}, this process's place in the job. "
                + _remedy(first, other, "or give each process its own global rank")
            )
        if self.sizes and (size := self.sizes[-1]).value < 1:
            yield f"{size} leaves no room for a rank. Set it to the number of processes"
        elif self.sizes and self.ranks and not 0 <= self.ranks[-1].value < size.value:
            yield (
                f"{self.ranks[-1]} is outside the world: {size} allows ranks 0 to "
                f"{size.value - 1}. The world size must count the processes of all nodes"
            )


def _disagreements(claims: list[Claim]) -> list[tuple[Claim, Claim]]:
    return [(claims[0], other) for other in claims[1:] if other.value != claims[0].value]


def _remedy(first: Claim, other: Claim, alternative: str) -> str:
    if other.source in VARIABLES:
        remedy = f"Unset {other.source} or set it from {first.source} in each task, {alternative}"
    else:
        remedy = f"Leave the argument out, {alternative}"
    if first.source.startswith("SLURM_"):
        return f"{remedy}. If each task starts several ranks itself, unset SLURM_PROCID in it"
    return remedy


def read_launch(
    environ: Mapping[str, str], rank: Claim | None = None, size: Claim | None = None
) -> Launch:
    own_size, per_node = _number(environ, "WORLD_SIZE"), _number(environ, "LOCAL_WORLD_SIZE")
    task = tasks = nodes = None
    # Under `srun torchrun` or mp.spawn, a task is the parent of several ranks.
    if "TORCHELASTIC_RUN_ID" not in environ and multiprocessing.parent_process() is None:
        # mpirun goes first: in an allocation, Slurm's variables describe its daemons.
        if task := _number(environ, "OMPI_COMM_WORLD_RANK"):
            tasks = _number(environ, "OMPI_COMM_WORLD_SIZE")
            nodes = _spread(tasks, _number(environ, "OMPI_COMM_WORLD_LOCAL_SIZE"))
        elif not _is_slurm_shell(environ) and (task := _number(environ, "SLURM_PROCID")):
            tasks = _slurm_count(environ, "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS")
            count = _slurm_count(
                environ, "SLURM_JOB_NUM_NODES", "SLURM_NNODES", "SLURM_STEP_NUM_NODES"
            )
            nodes = str(count) if count and count.value > 1 else None
    if not _torchrun_store_is_here(environ):
        nodes = nodes or _spread(own_size, per_node)
    ranks = (task, _number(environ, "RANK"), rank)
    return Launch(list(filter(None, ranks)), list(filter(None, (tasks, own_size, size))), nodes)


def _is_slurm_shell(environ: Mapping[str, str]) -> bool:
    """The shell of sbatch or salloc has the job's task count, though srun has started no task."""
    step = _number(environ, "SLURM_STEP_ID")
    return step.value >= _FIRST_SPECIAL_STEP if step else "SLURM_TASK_PID" in environ


def _slurm_count(environ: Mapping[str, str], *names: str) -> Claim | None:
    """The last name's count is the step's own. The first is the better known, if they agree."""
    counts = list(filter(None, (_number(environ, name) for name in names)))
    return next((count for count in counts if count.value == counts[-1].value), None)


def _number(environ: Mapping[str, str], name: str) -> Claim | None:
    text = environ.get(name, "").strip()
    try:
        return Claim(name, int(text)) if text else None
    except ValueError:
        raise ShmTensorError(
            f"{name}={text!r} is not a whole number. Correct it where it is exported"
        ) from None


def _spread(size: Claim | None, per_node: Claim | None) -> str | None:
    return f"{size}, {per_node}" if size and per_node and per_node.value < size.value else None


def uses_torchrun_store(environ: Mapping[str, str]) -> bool:
    return environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _torchrun_store_is_here(environ: Mapping[str, str]) -> bool:
    """Several torchruns on one machine look like several nodes, and may well use localhost."""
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


def master_address(environ: Mapping[str, str]) -> tuple[str, int]:
    host, port = environ.get("MASTER_ADDR", ""), _number(environ, "MASTER_PORT")
    if not host or port is None:
        unset = [
            name for name, value in (("MASTER_ADDR", host), ("MASTER_PORT", port)) if not value
        ]
        raise ShmTensorError(
            f"{' and '.join(unset)} must be set for the ranks to find each other. "
            + _how_to_address(environ)
        )
    if not re.fullmatch(r"[\w.-]+|[\da-fA-F.]*(:[\da-fA-F.]*){2,}(%[\w.-]+)?", host):
        raise ShmTensorError(
            f"MASTER_ADDR={host!r} is not one host name or address. {_how_to_address(environ)}"
        )
    if not 0 <= port.value < 65536:
        raise ShmTensorError(f"{port} is not a port. Choose a free one up to 65535")
    return host, port.value


def localhost_problems(
    launch: Launch, host: str, setting: str, environ: Mapping[str, str]
) -> Iterator[str]:
    if launch.sign_of_several_nodes and _is_localhost(host):
        yield (
            f"{setting} points each node at itself, but the job has several nodes "
            f"({launch.sign_of_several_nodes}). {_how_to_address(environ)}"
        )


def _is_localhost(host: str) -> bool:
    # Names are not resolved: many a node maps its own name to 127.0.1.1, and others reach it.
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().partition(".")[0] in ("localhost", "ip6-localhost")
    return address.is_loopback or address.is_unspecified


def _how_to_address(environ: Mapping[str, str]) -> str:
    advice = "Give every rank the name of rank 0's node and one free port"
    if "SLURM_PROCID" in environ:
        first_node = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
        return f"{advice}: export MASTER_ADDR={first_node} MASTER_PORT=29500"
    return f"{advice}, as in MASTER_ADDR=node0 MASTER_PORT=29500"
