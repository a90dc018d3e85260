"""Removes each wait and each step of the close in turn, and requires that a test then fails.

`make test-cuda-mutants` runs it. Arguments choose mutants by a part of their names.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
COPY = ROOT / "build/mutants"

# For each: the file under csrc, the text that is removed, and what takes its place. A wait that
# stands in two places has these three twice.
MUTANTS = {
    "wait for the sender's write": (
        "device/peer_pool.cpp", "imports_->written[ticket.slot].make_wait(stream);", ""),
    "wait for a staged tensor's producer": (
        "device/staging.cpp", "produced.make_wait(stream);", "(void)produced;"),
    "wait for a dropped block's users": (
        "device/own_pool.cpp", "if (fence_pending_) fence_.make_wait(stream);", "(void)stream;"),
    "wait for the receiver's read": (
        "device/own_pool.cpp", " && last_use(pending_frees_.front()).reached()", ""),
    "wait for a download": ("device/staging.cpp", " && (*copied)[parts].reached()", ""),
    "wait for an upload": ("device/staging.cpp", " && in_use_.front().first->reached()", ""),
    "wait for the pattern's upload": ("device/device_handshake.cpp", "uploaded->reached()", "true"),
    "wait for the pattern's download": (
        "device/peer_pool.cpp", "if (!read_->front().reached()) return false;", ""),
    "wait for a checksum": (
        "device/device_link.cpp", "!pool->await_copy(ticket, deadline)", "false"),
    "relax the capture mode": ("device/gpu.h", "= kCaptureModeRelaxed;", "= 0;"),
    "close: stop the tickets": (
        "device/device_closing.cpp", "peer_has_stopped = stop_tickets(deadline)",
        "peer_has_stopped = false"),
    "close: resend what is lent": (
        "device/device_closing.cpp", "if (peer_has_stopped) resend_loans(deadline);", ""),
    "close: drain": ("device/device_closing.cpp", "  drain(deadline);", ""),
    "close: drain the peer's reads": ("device/device_closing.cpp", "own_->is_read()", "true"),
    "close: drain our reads": ("device/device_closing.cpp", "|| peers_->is_read()", "|| true"),
    "close: drain the uploads": (
        "device/device_closing.cpp", "staging_->release_finished()", "true"),
    "close: the imported events": (
        "device/device_closing.cpp", "if (own_) own_->close_imports();", ""),
    "close: the imported pool": (
        "device/device_closing.cpp", "if (peers_) peers_->close_imports();", ""),
    "close: confirm only when done": (
        "device/device_closing.cpp", "imports_.all_are_gone()", "true"),
    "close: keep what is unconfirmed": (
        "device/device_closing.cpp", "!lifeline_->peer_hung_up()", "false"),
    "close: let copies end before their import": (
        "device/peer_pool.cpp", "return all_reached(*read);", "return read != nullptr;",
        "device/device_closing.cpp", "if (peers_ && !peers_->is_read()) return false;", ""),
    "close: allocate nothing afterwards": (
        "device/device_link.cpp", "Ipc::kFailed || is_ending() ||", "Ipc::kFailed ||"),
    "close: free a dead peer's waiters": (
        "device/peer_pool.cpp", "if (imports_) release_waiters(*gpu_, imports_->written);", ""),
    "irecv: wait for earlier work": (
        "endpoint/side_copy.h", "copy.origin_.posted->make_wait(side);", ""),
    "irecv: wait for the last copy with its tag": (
        "endpoint/side_copy.h", "previous->make_wait(*copy.target_.gpu, side);", ""),
    "irecv: wait for the copy": (
        "endpoint/side_copy.h", "finished_->make_wait(target_.current_stream());", ""),
    "irecv: wait for a dropped one's copy": (
        "endpoint/side_copy.h", "finished_->make_wait(origin_.stream);", ""),
    "irecv: queue no wait in the background": (
        "endpoint/side_copy.h", "(!slot || link->is_written(*slot))", "true"),
    "endpoint: wait for the starting stream": ("endpoint/devices.cpp", "event.block(current);", ""),
    "endpoint: keep a sent tensor's memory": ("endpoint/sending.cpp", "record_use(tensor);", ""),
}  # fmt: skip


def run(*command, seconds=900, **options):
    return subprocess.run(command, cwd=COPY, timeout=seconds, capture_output=True, **options)


def build(*command):
    if (result := run(*command, text=True)).returncode:
        sys.exit(result.stdout + result.stderr)


def native_tests_pass():
    options = ["-G", "Ninja", "-DCMAKE_CXX_COMPILER=clang++", "-DSHM_TENSOR_WERROR=OFF"]
    build("cmake", "-S", "tests/native", "-B", "native", *options)
    build("cmake", "--build", "native", "--target", "native_tests")
    return run("native/native_tests", "--test-suite=device", "--abort-after=1").returncode == 0


def endpoint_tests_pass():
    install = ["install", "--no-build-isolation", "--no-deps", "--upgrade", "--target", "site"]
    unoptimised = ["-C", "build-dir=cmake", "-C", "cmake.build-type=None"]
    build(sys.executable, "-m", "pip", *install, *unoptimised, ".")
    path = os.pathsep.join([str(COPY / "site"), os.environ["PYTHONPATH"]])
    tests = ["-m", "pytest", "-x", "tests/gpu/test_ordering.py", "tests/gpu/test_waiting.py"]
    return run(sys.executable, *tests, env=os.environ | {"PYTHONPATH": path}).returncode == 0


def check_for(file):
    return endpoint_tests_pass if file.startswith("endpoint") else native_tests_pass


def main():
    chosen = {
        name: mutant
        for name, mutant in MUTANTS.items()
        if any(part in name for part in sys.argv[1:] or [""])
    }
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(ROOT, COPY, ignore=shutil.ignore_patterns("build", ".*", "__pycache__"))
    if not all(passes() for passes in {check_for(file) for file, *_ in chosen.values()}):
        sys.exit("the tests fail with nothing removed")
    survivors = 0
    for name, edits in chosen.items():
        wholes = {file: (COPY / "csrc" / file).read_text() for file in edits[::3]}
        for file, removed, replacement in zip(edits[::3], edits[1::3], edits[2::3], strict=True):
            if wholes[file].count(removed) != 1:
                sys.exit(f"{file} does not hold this once: {removed}")
            (COPY / "csrc" / file).write_text(wholes[file].replace(removed, replacement))
        survived = check_for(edits[0])()
        for file, whole in wholes.items():
            (COPY / "csrc" / file).write_text(whole)
        survivors += survived
        print(f"{'SURVIVED' if survived else 'caught  '} {name}", flush=True)
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
