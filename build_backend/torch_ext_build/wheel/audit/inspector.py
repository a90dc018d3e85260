"""The `check` command's audit: predicts whether binaries will load, without running their code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...elf.contents import archs_of
from ...elf.reader import ElfError, SharedObject, own_machine
from ...spec.archs import Arch
from ...spec.facts import Interpreter, Torch
from ..archive import read_metadata
from ..files import folder_binaries, installed_binaries, unpacked_code
from ..merged import with_builds_for
from ..stamp import kernels_of
from . import policy
from .checks import Auditor
from .findings import Finding, Verdict, unreadable
from .link_checks import LinkChecker
from .load import not_installed
from .package import Package, package_folder
from .platform_checks import (
    gpu_findings,
    init_findings,
    machine_findings,
    other_python_findings,
    suffix_findings,
    tag_findings,
)


class Inspector:
    def __init__(self, python: Interpreter, torch: Torch, gpus: Sequence[Arch]) -> None:
        self._python, self._torch, self._gpus = python, torch, gpus
        self._auditor, self._links = Auditor(torch), LinkChecker(python, torch)
        self._packages: dict[Path, Package] = {}

    def wheel(self, wheel: Path) -> list[Verdict]:
        with unpacked_code(wheel) as root:
            metadata = map(read_metadata, root.glob("*.dist-info/METADATA"))
            requirements = [text for each in metadata for text in each.get_all("Requires-Dist", [])]
            absent = not_installed(requirements, self._python)
            package = Package(self._torch, root, is_wheel=True, not_installed=absent)
            tag_problems = list(tag_findings(wheel.name, self._python))
            verdicts = self._audit(folder_binaries(root, with_damaged=True), package, tag_problems)
        if tag_problems and not verdicts:
            return [Verdict("its tags", tuple(tag_problems))]
        return policy.for_check(verdicts, lambda _: "")

    def folder(self, folder: Path) -> list[Verdict]:
        verdicts = self._audit(folder_binaries(folder, with_damaged=True))
        return policy.for_check(verdicts, lambda name: str(package_folder(folder / name)))

    def file(self, path: Path) -> list[Verdict]:
        return self._audit({str(path): path}, neighbours=list(path.parent.glob("*.so*")))

    def installed(self) -> list[Verdict]:
        verdicts = self._audit(
            installed_binaries(self._python, with_damaged=True), is_installed=True
        )
        return policy.for_check(verdicts, self._owner_of)

    def _audit(
        self,
        files: Mapping[str, Path],
        package: Package | None = None,
        tag_problems: Sequence[Finding] = (),
        neighbours: Sequence[Path] = (),
        *,
        is_installed: bool = False,
    ) -> list[Verdict]:
        """Return the verdicts for the files that use torch, directly or through a library.

        `package` is the wheel that holds them, if any, and `tag_problems` are findings about its
        tags. Link findings are dropped for a library that another binary loads successfully, as it
        may rely on what that binary has loaded.
        """
        given, files = files, with_builds_for(self._torch, files)
        verdicts = {v.name: v for v in self._auditor.audit(files, neighbours)}
        packages = {name: package or self._package_of(path) for name, path in files.items()}
        with_torch = {packages[name].root for name in (files if neighbours else verdicts)}
        for name in files.keys() - verdicts.keys():
            if packages[name].root in with_torch and packages[name].links_torch(files[name]):
                verdicts[name] = Verdict(name, ())
        links: dict[str, list[Finding]] = {}
        for name, verdict in verdicts.items():
            try:
                verdicts[name], links[name] = self._check_platform_and_links(
                    verdict, files[name], packages[name]
                )
            except ElfError as error:
                verdicts[name] = (
                    verdict if not verdict.fits else Verdict(name, (unreadable(error),))
                )
        # In a whole environment, other packages' binaries are not ours to judge.
        judged = {
            n: p for n, p in files.items() if not is_installed or packages[n].root in with_torch
        }
        for name, finding in machine_findings(judged).items():
            verdict = verdicts.get(name, Verdict(name, ()))
            verdicts[name] = replace(verdict, findings=(*verdict.findings, finding))
        others = {} if is_installed else {n: p for n, p in files.items() if n not in verdicts}
        for name, finding in other_python_findings(others, files, self._python).items():
            verdicts[name] = Verdict(name, (finding,))

        results = []
        for name in (name for name in files if name in verdicts):
            is_loaded_by_other = files[name].resolve() in self._links.loaded_by_others
            findings = [
                *([] if is_loaded_by_other else links.get(name, [])),
                *verdicts[name].findings,
            ]
            causes = {finding.cause for finding in findings if finding.fatal}
            more = (finding for finding in tag_problems if finding.cause not in causes)
            kernels = kernels_of(given[name])
            results.append(replace(verdicts[name], findings=(*more, *findings), kernels=kernels))
        return results

    def _check_platform_and_links(
        self, verdict: Verdict, path: Path, package: Package
    ) -> tuple[Verdict, list[Finding]]:
        """Return the verdict with the platform checks added, and separately the link findings."""
        binary = SharedObject(path)
        if binary.machine != own_machine():
            return replace(verdict, findings=()), []
        findings = [*suffix_findings(verdict.name, binary, self._python), *verdict.findings]
        if (misnamed := list(init_findings(verdict.name, binary))) and not package.loads_libraries:
            findings += misnamed
        has_failed = any(finding.fatal for finding in findings)
        links = [] if has_failed else self._links.findings(path, package)
        archs = archs_of([binary])
        findings += gpu_findings(archs, self._gpus)
        return replace(verdict, findings=tuple(findings), archs=tuple(map(str, archs))), links

    def _package_of(self, path: Path) -> Package:
        folder = package_folder(path)
        root = folder or path.absolute().parent
        return self._packages.setdefault(root, Package(self._torch, root, is_shared=not folder))

    def _owner_of(self, name: str) -> str:
        """Return the distribution that lists an installed file, or else the file's top folder."""
        for folder in self._python.sys_path:
            for record in folder.glob("*.dist-info/RECORD"):
                if f"{name}," in record.read_text(encoding="utf-8", errors="replace"):
                    return record.parent.name
        return name.partition("/")[0]
