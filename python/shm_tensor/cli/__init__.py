"""The shm-tensor command. Each subcommand imports torch only once it runs."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from .._native.stamp import read_stamp
from .._settings import TRANSPORTS, parse_size
from ..errors import ShmTensorError
from .output import print_error
from .variables import bad_variables

_NEED_THE_EXTENSION = ("info", "selftest", "bench")
_EXAMPLES = {
    "info": ("", "--json"),
    "selftest": ("--device cuda", "--transport rdma"),
    "bench": ("--quick", "--device cuda --sizes 1MiB,64MiB"),
    "doctor": ("", "--json"),
    "check-export": ("original/ exported/",),
    "explain": ("traces", "traces --ask"),
}
_SETTINGS = """settings, as variables of a job:
  SHM_TENSOR_TRANSPORT=auto|shm|rdma|distributed   SHM_TENSOR_TIMEOUT=10min
  SHM_TENSOR_POOL_BYTES=256MiB   SHM_TENSOR_BACKLOG_BYTES=4GiB   SHM_TENSOR_VERIFY=1
  SHM_TENSOR_TRACE_DIR=FOLDER    SHM_TENSOR_LOG=info"""


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        import importlib.metadata  # which is slow

        found = importlib.metadata.distributions(name="shm-tensor")
        print("shm-tensor", next((each.version for each in found), "(not installed)"))
        parser.exit()


def _epilog(*examples: str) -> str:
    lines = "".join(f"  shm-tensor {example}".rstrip() + "\n" for example in examples)
    return f"examples:\n{lines}\n{_SETTINGS}"


def _sizes(text: str) -> list[int]:
    text = re.sub(r"(?<=\d)\s+(?=[a-zA-Z])", "", text)  # "16 MiB" is one size.
    try:
        sizes = [parse_size(word) for word in re.findall(r"[^,;\s]+", text)]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not sizes or 0 in sizes:
        raise argparse.ArgumentTypeError("give one or more sizes above 0, such as 16MiB")
    return sizes


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shm-tensor",
        description="Check and time shm-tensor, and find the cause of a hang.",
        epilog=_epilog("selftest", "doctor", "explain --help"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_epilog(*(f"{name} {words}" for words in _EXAMPLES[name])),
            formatter_class=parser.formatter_class,
        )

    info = add("info", "show what this build was made for")
    selftest = add("selftest", "start two ranks, send all kinds of tensors and check every byte")
    bench = add("bench", "time transfers between two ranks, beside gloo and a plain copy")
    doctor = add("doctor", "check the build, GPUs, transports, launch and Megatron, with remedies")
    export = add("check-export", "compare an exported safetensors checkpoint with its source")
    for name in ("source", "export"):
        export.add_argument(name, metavar=name.upper(), help="a folder, an index or a single file")
    explain = add("explain", "read the ranks' records, and say who waits for whom and why")
    explain.add_argument("folder", metavar="DIR", help="the job's SHM_TENSOR_TRACE_DIR")
    explain.add_argument("--ask", action="store_true", help="first have the running ranks write")
    explain.add_argument(
        "--timeline", metavar="FILE", help="where to write it (default: DIR/timeline.json)"
    )
    for command in (selftest, bench):
        command.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
        command.add_argument("--transport", choices=("auto", *TRANSPORTS))
    bench.add_argument("--sizes", type=_sizes, default="4KiB,1MiB,16MiB,64MiB", metavar="LIST")
    bench.add_argument("--quick", action="store_true", help="fewer rounds")
    for command in (info, bench, doctor, export, explain):
        command.add_argument("--json", action="store_true", help="print JSON instead")
    return parser


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command in _NEED_THE_EXTENSION:
        read_stamp()  # Raises if nothing was built.
        importlib.import_module("shm_tensor._torch_guard")
        # Checked here, so that an error shows once and not in each rank.
        if errors := bad_variables(with_extension=True):
            raise ShmTensorError("; ".join(errors), "Correct or unset it")
    module = importlib.import_module(f"{__name__}.{arguments.command.replace('-', '_')}")
    status: int = module.run(arguments)
    sys.stdout.flush()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return _run(arguments)
    # Printed as it is: the guard's message has a command on each line.
    except ImportError as error:
        print(f"shm-tensor: {error}", file=sys.stderr)
    except (ShmTensorError, ValueError) as error:
        print_error(error)
    except BrokenPipeError:  # As under `| head`. Python flushes once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except MemoryError:
        print_error(ShmTensorError("there is not enough memory", "Raise the limit"))
    except KeyboardInterrupt:
        return 130
    return 1
