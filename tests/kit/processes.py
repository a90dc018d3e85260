"""Runs real ranks, free of any launcher that started the tests themselves."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
LAUNCHER_VARIABLE = re.compile(
    r"SLURM_|OMPI_|TORCHELASTIC_|MASTER_|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)$"
)


@dataclass(frozen=True)
class Outcome:
    status: int
    text: str


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def loopback() -> dict[str, object]:
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def ranks(size: int, present: Iterable[int] | None = None, **more: object) -> list[dict]:
    shared = {**loopback(), "WORLD_SIZE": size, **more}
    return [{**shared, "RANK": rank} for rank in (range(size) if present is None else present)]


def run_together(
    command: Sequence[object], environments: Sequence[Mapping[str, object]], seconds: int = 300
) -> list[Outcome]:
    """Runs the command once for each environment, all at the same time."""
    base = {name: text for name, text in os.environ.items() if not LAUNCHER_VARIABLE.match(name)}
    base.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    with contextlib.ExitStack() as stack:
        started = []
        for variables in environments:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen(
                list(map(str, command)),
                env=base | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            stack.callback(_end, process)
            started.append((process, log))
        outcomes = []
        for process, log in started:
            status = process.wait(seconds)
            log.seek(0)
            outcomes.append(Outcome(status, log.read()))
        return outcomes


def _end(process: subprocess.Popen) -> None:
    """Its whole group, since a failed save leaves Megatron's helper processes behind."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
    process.wait(60)


def torchrun(*arguments: object, python: object = sys.executable, **variables: object) -> Outcome:
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [python, "-m", "torch.distributed.run", *options, *arguments]
    return run_together(command, [variables])[0]


def assert_all_say(outcomes: Iterable[Outcome], text: str, *, succeed: bool = True) -> None:
    for outcome in outcomes:
        assert (outcome.status == 0) == succeed and text in outcome.text, outcome.text
