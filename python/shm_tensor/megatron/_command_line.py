"""The launcher's command line."""

import argparse
import os
from collections.abc import Callable, Sequence

from .._settings import TRANSPORTS, parse_seconds, parse_size, parse_transport

# For each setting that takes a value: its placeholder, its parser and its help.
_OPTIONS: dict[str, tuple[str, Callable[[str], object], str]] = {
    "transport": ("NAME", parse_transport, f"auto, {', '.join(TRANSPORTS)}"),
    "timeout": ("TIME", parse_seconds, "for each wait, such as 90s or 10min"),
    "pool_bytes": ("SIZE", parse_size, "memory for what a rank sends over a hop, such as 512MiB"),
    "backlog_bytes": ("SIZE", parse_size, "limit on messages buffered beyond the pool"),
}


def parse(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the script's argv, and the variables that the options set. Exits if they are bad."""
    parser = _parser()
    parsed = parser.parse_args(arguments)
    command = parsed.command[1:] if parsed.command[:1] == ["--"] else parsed.command
    if not command or not os.path.isfile(command[0]):
        parser.error(f"there is no script {command[0]!r}" if command else "name the script to run")
    script, *rest = command
    variables = {
        f"SHM_TENSOR_{name.upper()}": str(value)
        for name in (*_OPTIONS, "verify")
        if (value := getattr(parsed, name)) is not None
    }
    return [script, *parsed.passed_on, *rest], variables


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shm_tensor.megatron",
        usage="torchrun [TORCHRUN OPTIONS] -m shm_tensor.megatron [OPTIONS] SCRIPT [ARGS...]",
        description="Runs an unedited Megatron script with its pipeline on shm-tensor.",
        epilog="Each option sets the variable of its name, such as SHM_TENSOR_POOL_BYTES. Example: "
        "torchrun --nproc-per-node 8 -m shm_tensor.megatron --timeout 10min pretrain_gpt.py ...",
        allow_abbrev=False,
    )
    for name, (metavar, _, text) in _OPTIONS.items():
        spellings = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
        parser.add_argument(*spellings, metavar=metavar, type=_checker(name), help=text)
    parser.add_argument(
        "--verify", action=argparse.BooleanOptionalAction, help="check each message's checksum"
    )
    # torch.distributed.launch and deepspeed put this before the script's name.
    for spelling in ("--local-rank", "--local_rank"):
        parser.add_argument(
            spelling,
            dest="passed_on",
            action="append",
            default=[],
            type=f"{spelling}={{}}".format,
            help=argparse.SUPPRESS,
        )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _checker(name: str) -> Callable[[str], str]:
    """Returns an argparse type that checks a setting's text, and leaves it as text."""

    def check(text: str) -> str:
        try:
            _OPTIONS[name][1](text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return check
