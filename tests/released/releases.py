"""The releases whose users today's code must keep serving, taken from git."""

import hashlib
import importlib.metadata
import inspect
import json
import os
import re
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from backend.support import only, run, unpack
from support.commands import ROOT
from support.megatron_versions import cache_folder, made_once

# After a release, add its line.
COMMITS = {
    "0.1.0": "245de066480e54444ddb40956cd9c642e71401e3",
}
# The tests' venv only borrows its packages, so CMake and ninja lie beside another Python.
PACKAGES = Path(importlib.metadata.distribution("pytest").locate_file(""))
TOOLS = PACKAGES.parents[2] / "bin"
# `run` sets this for today's backend, and the first release refuses a setting that it lacks.
WITHOUT_CACHE_DIR = ("env", "-u", "TORCH_EXT_BUILD_CACHE_DIR")


@dataclass(frozen=True)
class Release:
    version: str
    commit: str

    def __str__(self):
        return self.version

    def git(self, *arguments):
        """Returns the output of a git command that needs this release's commit."""
        done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, timeout=120)
        if done.returncode:
            raise RuntimeError(
                f"git cannot read release {self}, commit {self.commit[:7]}: "
                f"{done.stderr.decode().strip()}. These tests need a clone with its whole "
                "history. In a shallow one, run: git fetch --unshallow"
            )
        return done.stdout

    def files(self, folder):
        listing = self.git("ls-tree", "-r", "--name-only", self.commit, folder)
        return listing.decode().splitlines()

    def read(self, path):
        return self.git("show", f"{self.commit}:{path}").decode()

    def manual(self):
        """Returns the README and every page of the manual, as one text."""
        pages = [page for page in self.files("docs") if page.endswith(".md")]
        return "\n".join(map(self.read, ["README.md", *pages]))

    def blocks(self, page, language):
        return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", self.read(page))

    def extract(self, destination, folder=""):
        """Writes the release's tree, or one folder of it, into `destination`."""
        destination.mkdir(parents=True, exist_ok=True)
        archive = self.git("archive", f"{self.commit}:{folder}")
        subprocess.run(["tar", "-xm"], input=archive, cwd=destination, check=True, timeout=120)
        return destination

    def built(self):
        """Returns a folder with both of its `wheels`, and with them unpacked in `site`.

        The first call for a commit, a torch and a Python builds them.
        """
        folder = cache_folder() / "released" / f"{self}-{self._build_key()}"
        return made_once(folder, self._build)

    def _build(self, result):
        source = self.extract(result.with_name("source"))
        env = {"PATH": f"{TOOLS}:{os.environ['PATH']}", "TORCH_EXT_BUILD_CUDA": "off"}
        env["CCACHE_BASEDIR"] = source
        pip = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
        for project, name in (
            (source / "build_backend", "torch_ext_build"),
            (source, "shm_tensor"),
        ):
            run(*WITHOUT_CACHE_DIR, *pip, "--wheel-dir", result / "wheels", project, env=env)
            unpack(only(result / "wheels", f"{name}-{self}-*.whl"), result / "site")

    def _build_key(self):
        """Returns a digest of all that decides whether an earlier build can be used."""
        torch = importlib.metadata.distribution("torch")
        compiler = run("c++", "--version").stdout
        # RECORD has the hash of each of torch's files, and `_build` has the options.
        parts = [self.commit, sysconfig.get_config_var("SOABI"), torch.version, compiler]
        parts += [torch.read_text("RECORD"), inspect.getsource(Release._build)]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


RELEASES = [Release(version, commit) for version, commit in COMMITS.items()]
