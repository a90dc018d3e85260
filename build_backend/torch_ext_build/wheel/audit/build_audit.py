"""Audits and trial-loads a build's binaries, and fails the build if they would not work."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..._util.errors import BuildError, MissingCudaError
from ..._util.log import log
from ...elf.contents import Binaries, module_name
from ...elf.reader import own_machine
from ...spec.flags import site_dirs
from ...spec.plan import Plan
from ...spec.settings import Settings
from .checks import Auditor, runpath_findings, unstable_findings
from .findings import Finding, Verdict
from .load import Loader, load_findings
from .platform_checks import machine_findings
from .policy import for_build


@dataclass(frozen=True)
class BuildAudit:
    settings: Settings
    plan: Plan
    requirements: Sequence[str]  # of the project
    has_kernels: bool = False  # whether the project has .cu files
    loader: Loader | None = None  # one that was started early

    def audit(
        self,
        root: Path,
        files: dict[str, Path],
        binaries: Binaries,
        is_loaded_by_path: Callable[[str], bool],
        *,
        borrow_site: bool = False,
    ) -> None:
        """Log the verdicts for the files under `root`, and raise BuildError if any is fatal.

        `borrow_site` links the target's packages into `root`, for RUNPATHs that lead to them.
        """
        verdicts = self.verdicts(root, files, binaries, is_loaded_by_path, borrow_site=borrow_site)
        text = "\n".join(verdict.describe() for verdict in verdicts)
        if not all(verdict.fits for verdict in verdicts):
            raise self._error(verdicts, text)
        outcome = "has warnings" if verdicts else "passed"
        summary = f"the audit against torch {self.plan.torch.version} {outcome}\n{text}"
        log(summary.strip(), important=bool(verdicts))

    def verdicts(
        self,
        root: Path,
        files: dict[str, Path],
        binaries: Binaries,
        is_loaded_by_path: Callable[[str], bool],
        *,
        borrow_site: bool,
    ) -> list[Verdict]:
        """Return the verdicts that have findings, after the audit and the trial load."""
        found = {v.name: list(v.findings) for v in Auditor(self.plan.torch).audit(files)}
        for name in binaries.objects.keys() - found.keys():
            found[name] = runpath_findings(binaries.objects[name])
        for name, binary in binaries.objects.items() if self.plan.stable_abi else ():
            found[name] += unstable_findings(binary)
        for name, finding in machine_findings(files).items():
            is_native = name in binaries.objects and binaries.objects[name].machine == own_machine()
            found[name] = [*(found[name] if is_native else ()), finding]
        if all(verdict.fits for verdict in self._verdicts(found)):
            if borrow_site:
                self._link_site_packages(root, binaries)
            for name, finding in self._load(root, binaries, is_loaded_by_path).items():
                found[name].append(finding)
        return self._verdicts(found)

    def _verdicts(self, found: Mapping[str, list[Finding]]) -> list[Verdict]:
        kept = {name: filter(None, map(self._less_ours, found[name])) for name in sorted(found)}
        verdicts = (Verdict(name, tuple(findings)) for name, findings in kept.items())
        return [for_build(verdict, self.settings) for verdict in verdicts if verdict.findings]

    def _less_ours(self, finding: Finding) -> Finding | None:
        """Return a finding without the RUNPATH entries for torch and CUDA, which we have added."""
        if finding.cause != "runpath":
            return finding
        toolkit = self.plan.cuda.toolkit if self.plan.cuda else None
        ours = [self.plan.torch.root, *(site / "nvidia" for site in site_dirs(self.plan))]
        ours += toolkit.library_dirs if toolkit else ()
        left = tuple(e for e in finding.details if not any(map(Path(e).is_relative_to, ours)))
        return replace(finding, details=left) if left else None

    def _link_site_packages(self, root: Path, binaries: Binaries) -> None:
        """Symlink into `root` the installed packages that a RUNPATH reaches through $ORIGIN."""
        for name, binary in binaries.objects.items():
            for entry in (entry for entry in binary.runpath if entry.startswith("$ORIGIN/")):
                path = posixpath.normpath(f"{posixpath.dirname(name) or '.'}{entry[7:]}")
                sites = [site for site in site_dirs(self.plan) if (site / path).is_dir()]
                if sites and not path.startswith(".") and not (root / path).exists():
                    if not (root / path).parent.resolve().is_relative_to(root):
                        continue  # already inside a linked package
                    (root / path).parent.mkdir(parents=True, exist_ok=True)
                    (root / path).symlink_to(sites[0] / path)

    def _load(
        self, root: Path, binaries: Binaries, is_loaded_by_path: Callable[[str], bool]
    ) -> dict[str, Finding]:
        """Trial-load each module, and each library that uses torch and that nothing links."""
        entries: dict[str, str | None] = {}
        for name, binary in binaries.objects.items():
            if binary.machine != own_machine() or binaries.is_dependency(name):
                continue
            # A module's suffix with the wrong PyInit_ function: import it, to show the error.
            misnamed = binaries.init_functions(name) and re.search(r"\.(cpython-|abi3)", name)
            if binaries.is_module(name) or (misnamed and not is_loaded_by_path(name)):
                entries[name] = module_name(name)
            elif binaries.uses_torch(name):
                entries[name] = None
        if not entries:
            return {}
        packages = {path.parent.name for path in root.glob("*/__init__.py")}
        # A binary may lie in another distribution's package, as TransformerEngine's does.
        packages |= {name.partition("/")[0] for name in entries if "/" in name}
        return load_findings(
            root, entries, sorted(packages), self.requirements, self.plan, self.loader
        )

    def _error(self, verdicts: Sequence[Verdict], text: str) -> BuildError:
        """Return the exception for a failed audit: a MissingCudaError if a toolkit would help."""
        fatal = [finding for verdict in verdicts for finding in verdict.findings if finding.fatal]
        lines = [
            f"the wheel does not fit torch {self.plan.torch.version}, so none was written.",
            text,
        ]
        needs_cuda = self.plan.cuda is None and any(
            finding.cause == "cuda"
            or re.match(r"_*cu|libcu", finding.lacks)
            or (self.has_kernels and finding.lacks and ".so" not in finding.lacks)
            for finding in fatal
        )
        if needs_cuda:
            lines.append(f"CUDA is off: {self.plan.why_no_cuda}.")
        lines.append("To get the wheel all the same, pass -C torch.audit=warn.")
        return (MissingCudaError if needs_cuda else BuildError)("\n".join(lines))
