"""The shm-tensor command. Each subcommand imports torch only once it runs."""

import argparse
import importlib
import re
import sys
from collections.abc import Sequence

from .._settings import TRANSPORTS, parse_size
from ..errors import ShmTensorError

_NEED_THE_EXTENSION = ("info", "selftest", "bench")


def _sizes(text: str) -> list[int]:
    sizes = []
    for word in filter(None, re.split(r"[,;\s]+", re.sub(r"(?<=\d)\s+(?=[a-zA-Z])", "", text))):
        try:
            sizes.append(parse_size(word))
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
    if not sizes or 0 in sizes:
        raise argparse.ArgumentTypeError("give one or more sizes above 0, such as 16MiB")
    return sizes


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shm-tensor", description="Check and time shm-tensor.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    info = add("info", "show what this build was made for")
    selftest = add("selftest", "start two ranks, send all kinds of tensors and check every byte")
    bench = add("bench", "time transfers between two ranks, beside gloo and a plain copy")
    doctor = add("doctor", "check the build, GPUs, transports, launch and Megatron, with remedies")
    export = add("check-export", "compare an exported safetensors checkpoint with its source")
    for name in ("source", "export"):
        export.add_argument(name, metavar=name.upper(), help="a folder, an index or a single file")
    for command in (selftest, bench):
        command.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
        command.add_argument("--transport", choices=("auto", *TRANSPORTS))
    bench.add_argument("--sizes", type=_sizes, default="4KiB,1MiB,16MiB,64MiB", metavar="LIST")
    bench.add_argument("--quick", action="store_true", help="fewer rounds")
    for command in (info, bench, doctor, export):
        command.add_argument("--json", action="store_true", help="print JSON instead")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command in _NEED_THE_EXTENSION:
            importlib.import_module("shm_tensor._torch_guard")
        module = importlib.import_module(f"{__name__}.{arguments.command.replace('-', '_')}")
        status: int = module.run(arguments)
    except (ImportError, ShmTensorError) as error:
        print(f"shm-tensor: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
