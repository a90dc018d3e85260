"""After each step of a seeded history of changes, our module equals that of a cold pip build.

HISTORY_SEEDS and HISTORY_STEPS give a longer run, as `make test-differential` does.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from collections import Counter

import pytest

from backend.projects import module
from backend.stacks import write
from backend.standins import write_script
from backend.support import BACKEND, environment, only, run, unpack

SEEDS, STEPS = int(os.getenv("HISTORY_SEEDS", "1")), int(os.getenv("HISTORY_STEPS", "12"))
# Each of these inputs is 0, 1 or 2, and the module has a constant of its name that tells which.
INPUTS = (
    *("SOURCE", "INNER", "OUTER", "SHADOW", "PROBED", "ARCHIVE", "BY_NAME", "BY_COPY", "BY_SHELL"),
    *("PACKAGE", "FLAG", "COMPILER", "TORCH"),
)
# The wheel cache serves only the first two.
WAYS = ("wheel ops==1.0", "install ops==1.0", "wheel ./ops", "install ./ops", "install -e ./ops")
SETUP = """
import os, subprocess, torch
from setuptools import Extension, setup
try:
    from helper import number
except ImportError:
    number = 0
macros = {
    "_GLIBCXX_USE_CXX11_ABI": int(torch._C._GLIBCXX_USE_CXX11_ABI),
    "BY_NAME": os.getenv("OPS_TILE", 0),
    "BY_COPY": {name[::-1]: value for name, value in os.environ.copy().items()}.get("htdiw", 0),
    "BY_SHELL": subprocess.getoutput("env | sed -n s/^depth=//p") or 0,
    "PACKAGE": number,
}
TORCH = torch.__path__[0]
extension = Extension(
    "ops._C", ["m.cpp"], libraries=["c10", "number"], library_dirs=[TORCH + "/lib", "@OUT@"],
    include_dirs=["@OUT@/first", "@OUT@/second", TORCH + "/include"],
    define_macros=[(name, str(value)) for name, value in macros.items()])
setup(name="ops", version="1.0", packages=["ops"], ext_modules=[extension])
"""
DECLARATIONS = """
#include "inner.h"
#include <outer.h>
#include <shadow.h>
#if __has_include(<probed.h>)
#include <probed.h>
#else
#define PROBED 0
#endif
#define TORCH STAND_IN_VERSION[2] - '7'
extern "C" int ARCHIVE;
#define SOURCE @SOURCE@
"""
# While `armed` exists, it leaves a broken output and waits to be killed.
COMPILER = """case " $* " in *" -c "*" -o "*.o" "* | *" -shared "*) case "$*" in *-###*) ;; *)
  if rm "@ROOT@/armed" 2>/dev/null; then
    while [ "$1" != -o ]; do shift; done; echo broken > "$2"; exec sleep 60
  fi;; esac;; esac
exec g++ -DCOMPILER=@NUMBER@ "$@"
"""
REPORT = f"import json, ops._C as m; print(json.dumps([getattr(m, n) for n in {INPUTS}]))"


def put(path, text):
    """Write or remove a file. Its date is always the same, as after unpacking an archive."""
    if text is None:
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_text() != text:
        write(path.parent, {path.name: text})
        os.utime(path, (1_600_000_000, 1_600_000_000))


class World:
    """A project as a folder and as an sdist, with all that lies around it."""

    def __init__(self, stack, torches):
        self.stack, self.torches, self.state = stack, torches, {}
        self.project, self.outside = stack.root / "ops", stack.root / "outside"
        self._cold = {}
        put(self.outside / "first/empty.h", "")
        put(self.outside / "second/shadow.h", "#define SHADOW 0\n")
        self.change(dict.fromkeys(INPUTS, 0))

    def change(self, new):
        changed = {name for name in INPUTS if new[name] != self.state.get(name)}
        self.state, site = new, self.stack.target.site
        statements = "".join(f'PyModule_AddIntConstant(module, "{n}", {n});' for n in INPUTS)
        declarations = DECLARATIONS.replace("@SOURCE@", str(new["SOURCE"]))
        files = {
            "setup.py": SETUP.replace("@OUT@", str(self.outside)),
            "PKG-INFO": "Metadata-Version: 2.2\nName: ops\nVersion: 1.0\n",
            "ops/__init__.py": "",
            "m.cpp": module(declarations=declarations, statements=statements),
            "inner.h": f"#define INNER {new['INNER']}\n",
        }
        self._sources = list(files)
        for name, text in files.items():
            put(self.project / name, text)
        if changed & {"SOURCE", "INNER"}:
            with tarfile.open(self.stack.index / "ops-1.0.tar.gz", "w:gz") as archive:
                for name in files:
                    archive.add(self.project / name, f"ops-1.0/{name}")
        put(self.outside / "second/outer.h", f"#define OUTER {new['OUTER']}\n")
        for name, path in (("SHADOW", "first/shadow.h"), ("PROBED", "cpath/probed.h")):
            put(self.outside / path, f"#define {name} {new[name]}\n" if new[name] else None)
        if "ARCHIVE" in changed:
            put(self.outside / "n.c", f"int ARCHIVE = {new['ARCHIVE']};")
            run("sh", "-c", "cc -fPIC -c n.c && ar rcD libnumber.a n.o", cwd=self.outside)
            os.utime(self.outside / "libnumber.a", (1_600_000_000, 1_600_000_000))
        if "COMPILER" in changed:
            script = COMPILER.replace("@ROOT@", str(self.stack.root))
            write_script(self.outside / "bin/c++", script.replace("@NUMBER@", str(new["COMPILER"])))
        if "PACKAGE" in changed:
            for folder in site.glob("helper*"):
                shutil.rmtree(folder)
            info = f"helper-{(number := new['PACKAGE'])}.dist-info"
            helper = {
                "helper/__init__.py": f"number = {number}",
                f"{info}/METADATA": f"Metadata-Version: 2.1\nName: helper\nVersion: {number}",
                f"{info}/RECORD": "helper/__init__.py,,\n",
            }
            write(site, helper if number else {})
        if "TORCH" in changed:
            self.torches.install(site, f"2.{7 + new['TORCH']}.0", abi=new["TORCH"] % 2)

    @property
    def env(self):
        names = {"OPS_TILE": "BY_NAME", "width": "BY_COPY", "depth": "BY_SHELL"}
        return {
            **self.stack.env,
            **{variable: self.state[name] for variable, name in names.items() if self.state[name]},
            **dict.fromkeys(("CC", "CXX"), self.outside / "bin/c++"),
            **dict.fromkeys(("CFLAGS", "CXXFLAGS"), f"-O0 -g0 -DFLAG={self.state['FLAG']}"),
            "CPATH": self.outside / "cpath",
            "CCACHE_DIR": self.stack.root / "ccache",
        }

    def by_pip(self):
        """Return the constants of a build in a new folder with no cache. A state is built once."""
        if (key := tuple(self.state.values())) not in self._cold:
            shutil.rmtree(copy := self.stack.root / "cold", ignore_errors=True)
            write(copy, {name: (self.project / name).read_text() for name in self._sources})
            options = ["--no-build-isolation", "--no-deps", "--no-cache-dir", "-w", copy]
            self.stack.target.pip("wheel", *options, copy, env=self.env)
            self._cold[key] = self._constants(only(copy, "*.whl"))
        return self._cold[key]

    def by_us(self, way):
        """Return the constants of our build, and its output."""
        shutil.rmtree(self.stack.root / "dist", ignore_errors=True)
        result = self.stack.command(*self._prepare(way), env=self.env)
        wheel = only(self.stack.root, "dist/*.whl") if way.startswith("wheel") else None
        return self._constants(wheel), result.text

    def kill_in_mid_build(self, way):
        """Return whether the command got as far as a compile or a link, and was killed there."""
        (armed := self.stack.root / "armed").touch()
        words = [*self._prepare(way), "--no-isolation", self.stack.target.setting]
        with subprocess.Popen(
            [sys.executable, "-m", "torch_ext_build", *words],
            env=environment({**self.env, "PYTHONPATH": BACKEND}),
            cwd=self.stack.root,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as process:
            deadline = time.monotonic() + 300
            while armed.exists() and time.monotonic() < deadline and process.poll() is None:
                time.sleep(0.05)
            process.send_signal(signal.SIGKILL)
        with contextlib.suppress(FileNotFoundError):
            armed.unlink()
            return False
        return True

    def _prepare(self, way):
        if way == "install ops==1.0":  # pip too would keep an installed package of that version
            for info in self.stack.target.site.glob("ops-*.dist-info"):
                for line in (info / "RECORD").read_text().splitlines():
                    (info.parent / line.partition(",")[0]).unlink(missing_ok=True)
                shutil.rmtree(info)
                shutil.rmtree(info.parent / "ops", ignore_errors=True)
        return way.split()

    def _constants(self, wheel):
        shutil.rmtree(folder := self.stack.root / "unpacked", ignore_errors=True)
        path = unpack(wheel, folder) if wheel else ""
        report = self.stack.target.execute(f"import torch; {REPORT}", env={"PYTHONPATH": path})
        return dict(zip(INPUTS, json.loads(report.stdout), strict=True))


@pytest.mark.timeout(300 + 120 * STEPS)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_step_gives_what_a_cold_pip_build_gives(stack, torches, seed):
    world, chance, counts = World(stack, torches), random.Random(seed), Counter()
    history, order = [world.state], []
    for step in range(STEPS):
        # A cache is tempted by a state that it has seen, and by one that differs in one input.
        state = chance.choice(history[-4:])
        if chance.random() < 0.65:
            order = order or chance.sample(INPUTS, len(INPUTS))
            state = {**state, (name := order.pop()): (state[name] + chance.choice((1, 2))) % 3}
        world.change(state)
        history.append(state)
        way = chance.choices(WAYS, (8, 2, 5, 1, 1))[0]
        if chance.random() < 0.12:
            counts["kills"] += world.kill_in_mid_build(way)
        ours, output = world.by_us(way)
        assert ours == world.by_pip() == state, f"step {step}, {way}:\n{output}"
        counts["cached wheels"] += "from the cache" in output
        counts["cached objects"] += "1 of 1 file from ccache" in output
    print(f"{STEPS} steps: {dict(counts)}")
    assert counts["cached wheels"] + counts["cached objects"], "no cache was put to the test"
