"""What is corrected in a setup.py project's extension."""

from types import SimpleNamespace

import pytest

from backend.standins import write_toolkit
from torch_ext_build.discover.frontend import this_process
from torch_ext_build.model.archs import format_archs
from torch_ext_build.pipeline.request import Request
from torch_ext_build.pipeline.setup_flags import apply_plan


@pytest.fixture
def apply(venv, torches, tmp_path):
    def apply_to(torch_cuda="13.0", force_archs=False, **fields):
        torches.install(venv.site, cuda=torch_cuda, standard=20)
        config = {
            "torch.python": str(venv.python),
            "torch.archs": "8.0 9.0+PTX",
            "torch.cuda-home": str(write_toolkit(tmp_path / "cuda")),
            "torch.allow-cuda-mismatch": "true",
        }
        plan = Request.load(config, tmp_path, this_process()).plan()
        lists = "define_macros include_dirs libraries library_dirs runtime_library_dirs"
        empty = {name: [] for name in [*lists.split(), "extra_link_args", "extra_compile_args"]}
        extension = SimpleNamespace(**{"name": "p._C", "sources": ["a.cu"], **empty, **fields})
        return extension, apply_plan(extension, plan, tmp_path, force_archs=force_archs)

    return apply_to


def gencodes(extension):
    return [
        flag.rpartition("=")[2]
        for flag in extension.extra_compile_args["nvcc"]
        if "gencode" in flag
    ]


def test_a_wrong_abi_and_a_low_standard_are_corrected_in_every_spelling(apply):
    shared = ["-std=gnu++1z", "-D", "_GLIBCXX_USE_CXX11_ABI=0", "-Ic++14"]
    extension, done = apply(
        extra_compile_args={"cxx": shared, "nvcc": ["-std", "c++14", "--std=c++23"]},
        define_macros=[("_GLIBCXX_USE_CXX11_ABI", "0"), ("KEPT", None)],
    )
    cxx, nvcc = extension.extra_compile_args.values()
    assert cxx[:4] == ["-std=gnu++20", "-D", "_GLIBCXX_USE_CXX11_ABI=1", "-Ic++14"]
    assert nvcc[:3] == ["-std", "c++20", "--std=c++23"]
    assert extension.define_macros == [("KEPT", None)]
    assert len(done.notices) == 4
    assert shared[0] == "-std=gnu++1z"


def test_an_include_path_that_spells_arch_does_not_cost_the_architectures(apply):
    extension, _ = apply(extra_compile_args=["-Iresearch/include"])
    assert gencodes(extension) == ["sm_80", "sm_90", "compute_90"]
    assert not any("gencode" in flag for flag in extension.extra_compile_args["cxx"])


def test_a_projects_own_architectures_stay_as_far_as_nvcc_allows_unless_overridden(apply):
    own = ["-gencode", "arch=compute_70,code=sm_70", "-gencode=arch=compute_90a,code=sm_90a", "-O3"]
    extension, done = apply(extra_compile_args={"nvcc": own})
    assert (gencodes(extension), format_archs(done.archs)) == (["sm_90a"], "9.0a")
    assert done.notices == [
        "replaced its architectures 7.0 9.0a with 9.0a: what nvcc 13.0 can compile"
    ]
    extension, done = apply(extra_compile_args={"nvcc": own}, force_archs=True)
    assert format_archs(done.archs) == "8.0 9.0+PTX"
    assert extension.extra_compile_args["nvcc"][0] == "-O3"


def test_torchs_headers_come_first(apply, venv):
    extension, _ = apply(include_dirs=["/conda/include", str(venv.site / "torch/include")])
    assert extension.include_dirs[0] == str(venv.site / "torch/include")


def test_libraries_that_exist_only_under_versioned_names_are_linked(apply, venv):
    wheels = venv.site / "nvidia/cu13"
    for name in ("include/cublas.h", "lib/libcublas.so.13", "lib/libcudart.so.13"):
        (wheels / name).parent.mkdir(parents=True, exist_ok=True)
        (wheels / name).touch()
    extension, _ = apply(libraries=["c10", "cudart", "cublas"])
    assert extension.libraries == ["c10", ":libcudart.so.13", ":libcublas.so.13"]
    assert str(wheels / "lib") in extension.library_dirs
    extension, _ = apply(libraries=["cudart"], torch_cuda="12.8")
    assert extension.libraries[0] == "cudart_static"
