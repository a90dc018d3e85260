"""Builds shm-tensor for this Python's torch, tests and times it on a GPU, and writes one report.

`make test-gpu` runs it. It uses no network, and ends within 8 minutes.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
SITE, KIT = ROOT / "build/gpu/site", ROOT / "build/gpu-kit"
SECONDS = 465
ALLOWED_SKIP = "needs a second GPU"
NEEDED = ("scikit_build_core", "pytest", "pytest_timeout", "hypothesis", "megatron", "einops")
DESCRIBE_GPUS = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES")
print(f"torch {torch.__version__}, Python {sys.version.split()[0]}")
for gpu in range(torch.cuda.device_count()):
    print(f"GPU {gpu}: {torch.cuda.get_device_name(gpu)}")
"""


@dataclass
class Step:
    name: str
    seconds: float  # Its own limit, so that a hang leaves time for the others.
    arguments: list[str]
    is_vital: bool = False


def tests(name, seconds, selection, *paths):
    return Step(name, seconds, ["-m", "pytest", "-q", "--tb=short", "-k", selection, *paths])


def steps(is_quick):
    """Returns the steps, the most telling first."""
    install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation", "--no-deps"]
    install += ["--upgrade", "--target", str(SITE), "-C", "build-dir=build/gpu/cmake", "."]
    bench = ["-m", "shm_tensor", "bench", "--device", "cuda"]
    bench += ["--quick", "--sizes", "4KiB,1MiB"] if is_quick else []
    conformance = ["tests/channel/test_conformance.py", "tests/training/test_megatron_steps.py"]
    conformance += [f"tests/process_group/test_{name}.py" for name in ("basics", "without_python")]
    return [
        Step("GPUs", 60, ["-c", DESCRIBE_GPUS], is_vital=True),
        Step("build", 240, install, is_vital=True),
        Step("selftest", 90, ["-m", "shm_tensor", "selftest", "--device", "cuda"]),
        tests("ordering, and a killed peer", 150, "", "tests/gpu/test_ordering.py"),
        Step("bench", 120, bench),
        tests("Megatron beside an unsplit model", 150, "", "tests/gpu/test_megatron.py"),
        tests("late GPUs, graphs and routes", 150, "waiting or graphs or routes", "tests/gpu"),
        tests("the kernel", 60, "None", "tests/gpu/test_kernel.py"),
        tests("channels and the process group", 150, "cuda", *conformance),
        tests("MegatronApp's modules", 120, "cuda", "tests/training/test_legacy_modules.py"),
        tests("doctor", 60, "cuda and not selftest and not every_way", "tests/test_command.py"),
    ]


def execute(command, seconds, environment):
    """Returns why the command failed, or an empty string, and its output."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            problem = f"exit status {status}" if (status := process.wait(seconds)) else ""
        except subprocess.TimeoutExpired:
            problem = f"stopped after {seconds:.0f} s"
        finally:
            # Ctrl-C first, so that pytest ends its ranks and says which test was running.
            for kind in (signal.SIGINT, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, kind)
                    process.wait(5)
        log.seek(0)
        return problem, log.read()


def forbidden_skips(results):
    skips = ElementTree.parse(results).iter("skipped")
    reasons = {skip.get("message") for skip in skips if skip.get("type") != "pytest.xfail"}
    return sorted(reasons - {ALLOWED_SKIP})


def run_step(step, seconds, environment):
    command = [sys.executable, *step.arguments]
    if "pytest" not in command:
        return execute(command, seconds, environment)
    with tempfile.NamedTemporaryFile() as results:
        problem, output = execute([*command, f"--junitxml={results.name}"], seconds, environment)
        if not problem and (skips := forbidden_skips(results.name)):
            problem = f"skipped tests: {'; '.join(skips)}"
    return problem, output


def missing_packages():
    sys.path.append(str(KIT))
    missing = ", ".join(name for name in NEEDED if importlib.util.find_spec(name) is None)
    return missing and f"this Python lacks {missing}. Run `make gpu-kit` where there is a network"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--quick", action="store_true", help="only a short benchmark")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time for everything")
    options = parser.parse_args()
    options.report.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + options.seconds
    path = os.pathsep.join(map(str, filter(None, [SITE, os.environ.get("PYTHONPATH"), KIT])))
    environment = os.environ | {"PYTHONPATH": path, "TORCH_EXT_BUILD_CUDA": "on"}

    plan = steps(options.quick)
    verdicts = {step.name: "not run" for step in plan}
    outputs = {}

    def write_report():
        rows = [f"| {name} | {verdict} |" for name, verdict in verdicts.items()]
        logs = [f"\n## {name}\n\n```\n{text.strip()}\n```" for name, text in outputs.items()]
        lines = ["# make test-gpu\n", "| Step | Result |", "|---|---|", *rows, *logs, ""]
        options.report.write_text("\n".join(lines))

    write_report()
    for step in plan:
        began = time.monotonic()
        if began >= deadline:
            break
        problem, output = missing_packages() if step.name == "build" else "", ""
        if not problem:
            seconds = min(step.seconds * options.seconds / SECONDS, deadline - began)
            problem, output = run_step(step, seconds, environment)
        took = time.monotonic() - began
        verdicts[step.name] = f"FAILED: {problem}" if problem else f"passed in {took:.0f} s"
        outputs[step.name] = output
        write_report()
        print(f"{step.name}: {verdicts[step.name]}", flush=True)
        if problem or step.name in ("GPUs", "bench"):
            print("\n".join(output.splitlines()[-60:]), flush=True)
        if problem and step.is_vital:
            break
    unpassed = [name for name, verdict in verdicts.items() if not verdict.startswith("passed")]
    outcome = (
        f"{len(unpassed)} of {len(plan)} steps failed or did not run" if unpassed else "passed"
    )
    print(f"{outcome}. The report is {options.report}")
    return int(bool(unpassed))


if __name__ == "__main__":
    sys.exit(main())
