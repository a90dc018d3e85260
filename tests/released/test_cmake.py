"""Each CMake name in a release's manual is still there, with the same value."""

import re
import zipfile

from backend.support import append, only
from support.commands import ROOT

PROBE = """
if(TARGET {0} OR COMMAND {0})
  file(APPEND "$ENV{{ANSWERS}}" "{0} exists\\n")
elseif({0})
  file(APPEND "$ENV{{ANSWERS}}" "{0} is ${{{0}}}\\n")
elseif(DEFINED {0})
  file(APPEND "$ENV{{ANSWERS}}" "{0} is false\\n")
endif()
"""


def test_every_variable_target_and_function_is_still_there(release, old, today, venv, tmp_path):
    names = sorted(set(re.findall(r"`(TorchExt(?:_|::)\w+|torch_add_\w+)", release.manual())))
    assert {"torch_add_extension", "TorchExt::abi", "TorchExt_SYS_PATH"} <= set(names)
    project = release.extract(tmp_path / "project", "tests/packages/plain_module")
    # Each version puts folders of its own on the path, so only the target's is compared.
    append(project / "CMakeLists.txt", 'list(FILTER TorchExt_SYS_PATH INCLUDE REGEX "/venv/")')
    append(project / "CMakeLists.txt", "".join(map(PROBE.format, names)))
    append(project / "CMakeLists.txt", "torch_add_extension(b core.cpp DESTINATION deep/inside)")
    answers, files = [], []
    for code, folder in ((old, tmp_path / "before"), (today, tmp_path / "after")):
        env = {"ANSWERS": folder.with_suffix(".txt")}
        code.backend("wheel", project, "-o", folder, "--no-isolation", venv.setting, env=env)
        answers.append(env["ANSWERS"].read_text().splitlines())
        with zipfile.ZipFile(only(folder, "*.whl")) as wheel:
            files.append({name for name in wheel.namelist() if not name.endswith("/")})
    assert [answer.split()[0] for answer in answers[0]] == names
    assert answers[1] == answers[0]
    assert files[0] <= files[1]


def test_every_option_of_shm_tensors_build_is_still_there(release):
    options = set(re.findall(r"cmake\.define\.(SHM_TENSOR_\w+)", release.manual()))
    sources = "".join((ROOT / top / "CMakeLists.txt").read_text() for top in (".", "csrc"))
    assert options and options <= set(re.findall(r"(?:option|set)\((\w+)", sources))
