"""The launcher's rules, as a pure function of a plan and a command."""

import posixpath
import shlex

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from torch_ext_build.launcher.rewrite import rewrite
from torch_ext_build.launcher.rewrite.libraries import SITE_PLACEHOLDER
from torch_ext_build.spec.archs import parse_arch_list

TORCH = "-I/site/torch/include"
RIGHT = '-D_GLIBCXX_USE_CXX11_ABI=1 -DPYBIND11_STDLIB=\\"_libstdcpp\\"'
DISK = {
    "/site/torch/include/pybind11/pybind11.h": None,
    "/conda/include/pybind11/pybind11.h": None,
    "/conda/targets/include/cuda_runtime.h": None,
    "/conda/targets/lib/libcudart.so": None,
    "/view/lib64/libcudart.so": "/site/nvidia/cuda_runtime/lib/libcudart.so.12",
    "/view/lib64/libcudart_static.a": "/toolkit/lib/libcudart_static.a",
    "/view/lib64/libnppc.so": "/toolkit/lib/libnppc.so",
    "/view/lib64/stubs/libcuda.so": None,
}
OBJECTS = {
    "80.o": {("sm", 80, ""), ("compute", 80, "")},
    "90a.o": {("sm", 90, "a")},
    "lto.o": {("lto", 86, "")},
}


class Files:
    source_root = None

    def exists(self, path):
        return path in DISK

    def resolve(self, path):
        return posixpath.normpath(posixpath.join("/project", path)).replace("/link/", "/site/")

    def link_target(self, path):
        return DISK.get(path) or path

    def text(self, path):
        return "#if __CUDA_ARCH__ == 700" if path == "volta.cu" else ""

    def device_code(self, path):
        return OBJECTS.get(path, set())


def rules(archs="8.0", *, cuda=True, editable=False, **cuda_rules):
    return {
        "torch_version": "2.13.0",
        "torch_root": "/site/torch",
        "definitions": {"_GLIBCXX_USE_CXX11_ABI": "1", "PYBIND11_STDLIB": '"_libstdcpp"'},
        "standard": 20,
        "include_dirs": [],
        "site_dirs": ["/site"],
        "editable": editable,
        "maps_every_source": False,
        "repeatable": False,
        "home": "/cache",
        "precompiles_headers": False,
        "compile_prefix": [],
        "python_flags": ["-DNDEBUG", "-g", "-O3", "-isystem", "/conda/include", "-g"],
        "debug_info": False,
        "compiler_cache": None,
        "cuda": cuda
        and {
            "view": "/view",
            "nvcc": "/view/libexec/nvcc",
            "major": 13,
            "host_compiler": "/bin/g++",
            "archs": [(arch.number, arch.suffix, arch.ptx) for arch in parse_arch_list(archs)],
            "overrides_project": False,
            "supported": [75, 80, 86, 89, 90, 100, 103, 120],
            "has_gpu": False,
            "has_minimum": False,
            "was_guessed": False,
            "static_runtime": False,
            **cuda_rules,
        },
    }


def rewritten(command, plan=None):
    program, *words = shlex.split(command)
    return [program, *rewrite(plan or rules(), words, Files(), is_nvcc=program == "nvcc").words]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-D_GLIBCXX_USE_CXX11_ABI=0", "-D_GLIBCXX_USE_CXX11_ABI=1"),
        ("-D _GLIBCXX_USE_CXX11_ABI=0", "-D _GLIBCXX_USE_CXX11_ABI=1"),
        ("-D_GLIBCXX_USE_CXX11_ABI", "-D_GLIBCXX_USE_CXX11_ABI"),
        ("--define-macro=_GLIBCXX_USE_CXX11_ABI=0", "--define-macro=_GLIBCXX_USE_CXX11_ABI=1"),
        ("-Wp,-D_GLIBCXX_USE_CXX11_ABI=0", "-Wp,-D_GLIBCXX_USE_CXX11_ABI=1"),
        ("-Xcompiler '-fPIC -std=c++14'", "-Xcompiler '-fPIC -std=c++20'"),
        ("-Xcompiler=-O2,-D_GLIBCXX_USE_CXX11_ABI=0", "-Xcompiler=-O2,-D_GLIBCXX_USE_CXX11_ABI=1"),
        ('-DPYBIND11_STDLIB=\\"_other\\"', '-DPYBIND11_STDLIB=\\"_libstdcpp\\"'),
        ("-std=gnu++1z", "-std=gnu++20"),
        ("-std c++14", "-std c++20"),
        ("--std=c++98", "--std=c++20"),
        ("-std=c++23", "-std=c++23"),
        ("-std=c++2a -std=c11", "-std=c++2a -std=c11"),
        ("-Ic++14 -MF -std=c++11", "-Ic++14 -MF -std=c++11"),
    ],
)
def test_macros_and_the_standard_are_corrected_in_their_own_spelling(given, expected):
    command = f"c++ {TORCH} {RIGHT} -std=c++20 {{}} -c m.cpp"
    assert rewritten(command.format(given)) == shlex.split(command.format(expected))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (f"c++ {TORCH} -c m.cpp", f"{{}} {RIGHT} -std=gnu++20"),
        ("c++ -isystem /link/torch/include/. -c m.cc", f"{{}} {RIGHT} -std=gnu++20"),
        (f"cc {TORCH} -c m.c", f"{{}} {RIGHT}"),
        (
            f"c++ {TORCH} {RIGHT} -U_GLIBCXX_USE_CXX11_ABI -std=c++20 -c m.cpp",
            "{} -D_GLIBCXX_USE_CXX11_ABI=1",
        ),
        (
            f"c++ -I/conda/include -isystem /site/torch/include {RIGHT} -std=c++20 -c m.cpp",
            f"c++ -I /site/torch/include -I/conda/include {RIGHT} -std=c++20 -c m.cpp",
        ),
        # Code that does not use torch keeps its flags.
        ("c++ -I/site/torchvision/include -D_GLIBCXX_USE_CXX11_ABI=0 -std=c++11 -c m.cpp", "{}"),
        # Another toolkit, whether it exists or not.
        (
            "c++ -Isrc -I/usr/local/cuda/include -c m.cpp",
            "c++ -Isrc -I /view/include -I/usr/local/cuda/include -c m.cpp",
        ),
        (
            "c++ m.o -L /conda/targets/lib -lcudart",
            "c++ m.o -L /view/lib64 -L /conda/targets/lib -lcudart",
        ),
        (
            "c++ m.o /usr/local/cuda-11.8/lib64/libcudart.so.11.0",
            "c++ m.o /view/lib64/libcudart.so",
        ),
        ("c++ -I/view/include -I/usr/local/cuda/include -c m.cpp", "{}"),
        ("c++ m.o -lcuda -lm", "{} -L/view/lib64/stubs"),
        ("c++ -shared m.o -lnppc -Wl,-rpath,/opt/mpi/lib", "{} -L/view/lib64"),
        (
            "c++ -shared m.o -L/view/lib64 -lc10 -lcudart",
            f"{{}} -Xlinker -rpath={SITE_PLACEHOLDER}/torch/lib "
            f"-Xlinker -rpath={SITE_PLACEHOLDER}/nvidia/cuda_runtime/lib",
        ),
        # nvcc's host compiler.
        ("nvcc -ccbin /cache/launchers/1/CC/gcc -E k.cu", "nvcc -ccbin /bin/g++ -E k.cu"),
        ("nvcc -ccbin /cache/launchers/1/bin/g++-11 -E k.cu", "nvcc -ccbin g++-11 -E k.cu"),
        ("nvcc --compiler-bindir=g++-11 -lineinfo -ptx k.cu", "{}"),
        ("nvcc -cubin k.cu", "{} -ccbin /bin/g++"),
        ("nvcc --version", "{}"),
    ],
)
def test_a_command_follows_the_plan(given, expected):
    assert rewritten(given) == shlex.split(expected.format(given))


def test_an_editable_module_gets_real_folders_and_another_cuda_major_a_static_runtime():
    plan = rules(editable=True, static_runtime=True)
    assert rewritten("c++ -shared m.o -lc10 -lcudart", plan)[4:] == shlex.split(
        "-lcudart_static -ldl -lrt -lpthread -L/view/lib64 -Xlinker -rpath=/site/torch/lib"
    )


def gencodes(*names):
    return " ".join(f"-gencode=arch=compute_{name.split('_')[1]},code={name}" for name in names)


OWN_80 = "-gencode arch=compute_80,code=[sm_80,compute_80]"
OWN_90A = "--generate-code arch=compute_90a,code=sm_90a"
FAMILY = "-gencode arch=compute_100f,code=sm_100"


@pytest.mark.parametrize(
    ("own", "asked", "expected"),
    [
        # With no list, the project's own stay as they are, as far as this nvcc allows.
        ("-Iresearch/include", None, f"-Iresearch/include {gencodes('sm_89', 'compute_89')}"),
        ("-arch=sm_80", None, "-arch=sm_80"),
        ("-arch=all-major", None, "-arch=all-major"),
        ("-gencode arch=compute_80,code=sm_86", None, "-gencode arch=compute_80,code=sm_86"),
        (f"{gencodes('sm_70')} {FAMILY}", None, FAMILY),
        (gencodes("sm_70"), None, gencodes("sm_89", "compute_89")),
        ("-arch=native", None, gencodes("sm_89", "compute_89")),
        # With a list, they are filtered, and what is lacking is added.
        (f"{OWN_80} {OWN_90A}", "8.0", OWN_80),
        (f"{OWN_80} {OWN_90A}", "9.0", OWN_90A),
        ("-arch=sm_80", "9.0", "-gencode=arch=compute_80,code=sm_90"),
        ("-arch=sm_90", "8.0", "-arch=sm_90"),
        (f"{OWN_80} {OWN_90A}", "8.6 9.0", f"{OWN_90A} {gencodes('sm_86')}"),
        (f"{OWN_80} {FAMILY}", "10.3", FAMILY),
        (gencodes("sm_90"), "9.0a", gencodes("sm_90a")),
        (gencodes("sm_80"), "8.0+PTX", gencodes("sm_80", "compute_80")),
        (gencodes("compute_90"), "9.0", gencodes("compute_90", "sm_90")),
        ("-arch compute_80 -code sm_80,sm_86", "8.6", "-arch compute_80 -code sm_80,sm_86"),
        ("-arch=all", "8.0", gencodes("sm_80")),
        ("-arch=sm_80 -dlto", "8.0", "-arch=sm_80 -dlto"),
        ("-arch=sm_80 -dlto", "8.0 9.0", gencodes("lto_80", "lto_90")),
        (gencodes("lto_80"), "8.0 9.0", gencodes("lto_80", "lto_90")),
        # Nothing is added to a project that has only code for particular GPUs.
        (f"{OWN_90A} {FAMILY}", "8.0 9.0", OWN_90A),
        (OWN_90A, "8.0", OWN_90A),
    ],
)
def test_a_projects_architectures_are_filtered_and_never_respelled(own, asked, expected):
    plan = rules(asked or "8.9+PTX", overrides_project=asked is not None)
    command = "nvcc -ccbin g++ -c k.cu {}"
    assert rewritten(command.format(own), plan) == shlex.split(command.format(expected))


@pytest.mark.parametrize(
    "words", ["k.cu -gencode=arch=compute_130a,code=sm_130a", "volta.cu -arch=sm_70"]
)
def test_a_file_for_one_gpu_that_nvcc_lacks_is_not_compiled_for_another(words):
    command = rewrite(rules(), ["-c", *words.split()], Files(), is_nvcc=True)
    assert "it is written for GPU" in command.error


@pytest.mark.parametrize(("own", "is_short"), [("sm_90", True), ("sm_90a", True), ("sm_75", False)])
def test_a_file_that_gets_no_code_for_a_listed_gpu_has_a_warning(own, is_short):
    plan = rules("8.0 9.0", overrides_project=True)
    warnings = rewrite(plan, ["-c", "k.cu", f"-arch={own}"], Files(), is_nvcc=True).warnings
    assert [text.partition(",")[0] for text in warnings] == ["gets no code for 8.0"] * is_short


def test_min_arch_lets_a_file_be_compiled_for_older_gpus_than_its_flags_name():
    plan = rules("8.0", overrides_project=True, has_minimum=True)
    assert rewritten("nvcc -ccbin g++ -c k.cu -arch=sm_90", plan)[5:] == [gencodes("sm_80")]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("host.o 80.o -arch=sm_80", "host.o 80.o -arch=sm_80"),
        (f"80.o {gencodes('sm_90')}", f"80.o {gencodes('sm_80')}"),
        (f"80.o 90a.o {OWN_90A}", f"80.o 90a.o {OWN_90A} {gencodes('sm_80')}"),
        ("lto.o -dlto -arch=sm_80", f"lto.o -dlto {gencodes('sm_86')}"),
        ("kernels.a", f"kernels.a {gencodes('sm_120')}"),
    ],
)
def test_a_device_link_gets_the_architectures_of_its_objects(given, expected):
    command = "nvcc -ccbin g++ -dlink {}"
    assert rewritten(command.format(given), rules("12.0")) == shlex.split(command.format(expected))


SEEDED = settings(database=None, deadline=None, max_examples=300)
HARMLESS = st.lists(
    st.text()
    | st.text("-IDLlo=,@ xc+.std")
    | st.sampled_from(["-c", "-o", "-I", "-D", "-x", "-shared", "-std=c++11", "m.cpp", "m.o"])
    | st.sampled_from(["-D_GLIBCXX_USE_CXX11_ABI=0", "-Wl,-rpath,/opt/lib", "-arch", "-lm"])
)
PIECES = [
    *(TORCH, "-I/conda/include", "-I/usr/local/cuda/include", "-L/conda/targets/lib", "-O3"),
    *("-std=c++14", "-D_GLIBCXX_USE_CXX11_ABI=0", "-U_GLIBCXX_USE_CXX11_ABI", "-lc10", "-lcuda"),
    *("-lcudart", "-shared", "-c", "-dlink", "-dlto", "k.cu", "m.cpp", "80.o", "90a.o"),
    *(OWN_80, OWN_90A, FAMILY, gencodes("sm_70"), "-arch=sm_86", "-ccbin /cache/launchers/gcc"),
]
COMMANDS = st.lists(st.sampled_from(PIECES), unique=True).map(lambda p: shlex.split(" ".join(p)))
PLANS = st.builds(
    rules,
    st.sampled_from(["8.0", "8.6 9.0+PTX", "9.0a 10.3"]),
    overrides_project=st.booleans(),
    static_runtime=st.booleans(),
)


@seed(20261225)
@SEEDED
@given(HARMLESS, PLANS)
def test_a_command_that_needs_no_change_comes_out_as_it_went_in(words, plan):
    command = rewrite(plan, words, Files(), is_nvcc=False)
    assert (command.words, command.notices) == (words, [])


PYTHONS = "-DNDEBUG -g -O3 -isystem /conda/include -g"


@pytest.mark.parametrize(
    ("given", "wanted", "expected"),
    [
        (PYTHONS, False, "-DNDEBUG -O3 -isystem /conda/include"),
        (f"-pthread {PYTHONS} -g", False, "-pthread -DNDEBUG -O3 -isystem /conda/include -g"),
        (f"-g2 {PYTHONS}", False, "-g2 -DNDEBUG -O3 -isystem /conda/include"),
        ("-DNDEBUG -g -O3", False, "-DNDEBUG -g -O3"),
        (PYTHONS, True, PYTHONS),
        ("-O3", True, "-O3 -c m.cpp -g"),
        (f"{PYTHONS} -g0", True, f"{PYTHONS} -g0 -c m.cpp -g"),
        ("-g3", True, "-g3"),
    ],
)
def test_debug_information_goes_only_if_nobody_but_python_asks_for_it(given, wanted, expected):
    command = rewritten(f"c++ {given} -c m.cpp", rules(cuda=False) | {"debug_info": wanted})
    assert command[1:] == shlex.split(expected if "-c" in expected else f"{expected} -c m.cpp")


@seed(20261225)
@SEEDED
@given(COMMANDS, PLANS, st.booleans())
def test_a_rewritten_command_needs_no_further_change(words, plan, is_nvcc):
    once = rewrite(plan, words, Files(), is_nvcc=is_nvcc).words
    assert rewrite(plan, once, Files(), is_nvcc=is_nvcc).words == once


@seed(20261225)
@SEEDED
@given(COMMANDS, PLANS, st.booleans())
def test_inputs_and_unknown_options_keep_their_order(words, plan, is_nvcc):
    def others(command):
        return [word for word in command if word in ("-O3", "-c", "k.cu", "m.cpp", "80.o", "-lc10")]

    assert others(rewrite(plan, words, Files(), is_nvcc=is_nvcc).words) == others(words)
