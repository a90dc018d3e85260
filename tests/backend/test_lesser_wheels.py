"""A build gives what was asked for, or says what is missing. For CUDA, see cuda_builds."""

import pytest

from backend.projects import module
from backend.standins import write_script
from backend.support import only
from backend.wheelhouse import top_level_paths
from support.megatron_versions import installed

COPYING = """
class Copy(build_ext):
    def build_extension(self, extension):
        self.mkpath(os.path.dirname(self.get_ext_fullpath(extension.name)))
        self.copy_file("@FROM@", self.get_ext_fullpath(extension.name))
options["cmdclass"] = {"build_ext": Copy}
"""


def test_a_prebuilt_module_never_passes_for_the_source_unless_it_is_vendored(tiny, tmp_path):
    tiny.write().install()
    only(tiny.out, "*.whl").unlink()
    prebuilt = tiny.binary.rename(tmp_path / tiny.binary.name)
    message = tiny.write(COPYING.replace("@FROM@", str(prebuilt))).failure()
    assert "does not come from this source" in message and "torch.audit=warn" in message
    vendored = prebuilt.rename(tiny.root / prebuilt.name)
    tiny.write(COPYING.replace("@FROM@", str(vendored))).install()
    assert tiny.value("tiny._C.standard") == "20"


def test_a_projects_download_of_a_wheel_is_turned_off(tiny):
    tiny.write("assert os.getenv('TINY_FORCE_BUILD') == 'TRUE', 'it would download'").install()
    assert tiny.value("tiny._C.standard") == "20"


def test_the_error_of_an_optional_module_is_shown(tiny):
    body = "options['ext_modules'] = [extension(optional=True)]"
    log = tiny.write(body, {"m.cpp": "#include <absent.h>"}).build().stderr
    assert "warning: the build has gone on" in log and "absent.h" in log


def test_a_build_option_reaches_an_editable_and_a_misspelt_one_is_refused(stack):
    setup = """
        if "--fast" in sys.argv:
            sys.argv.remove("--fast")
            ext.define_macros = [("VALUE", "5")]
        """
    project = stack.project("ops", setup=setup)
    assert "-C=--build-option=" in stack.install(project, "-Cbuild-option=--fast", status=2).stdout
    stack.install("-e", project, "-C=--build-option=--fast")
    assert stack.value("ops") == 5


def test_a_build_option_reaches_setup_py_under_an_old_setuptools(tiny):
    body = "sys.argv.remove('--ops') if '--ops' in sys.argv else options.pop('ext_modules')"
    for path in top_level_paths("setuptools"):
        (tiny.target.site / path.name).unlink()
    tiny.target.see(installed("setuptools==59.6.0")).see(installed("wheel==0.37.1"))
    tiny.write(body).install("-C=--build-option=--ops")
    assert tiny.value("tiny._C.standard") == "20"


def test_modules_that_are_built_side_by_side_share_no_object(tiny, tmp_path):
    body = """
    options["ext_modules"] = [
        extension(f"tiny.w{n}", [f"{n}.cpp", "width.cpp"], define_macros=[("WIDTH", str(n))])
        for n in (1, 2)
    ]
    options["options"] = {"build_ext": {"parallel": 2}}
    """
    add = 'PyModule_AddIntConstant(module, "width", width());'
    files = {f"{n}.cpp": module(f"w{n}", "int width();", add) for n in (1, 2)}
    # Each link waits for the other, so both compiles of width.cpp are over by then.
    meeting = f"""case "$*" in *-shared*) touch {tmp_path}/link$$
    timeout 20 sh -c 'until [ $(ls {tmp_path}/link* | wc -l) = 2 ]; do sleep 0.1; done';; esac
    exec g++ "$@" """
    compiler = write_script(tmp_path / "own/c++", meeting)
    tiny.write(body, {**files, "width.cpp": "int width() { return WIDTH; }"})
    tiny.install(env={"CC": compiler, "CXX": compiler})
    code = "from tiny import w1, w2; print(w1.width, w2.width)"
    assert tiny.target.execute(code).stdout == "1 2\n"


@pytest.mark.parametrize(("header", "standard"), [("<string>", 17), ('"own.h"', 20)])
def test_the_standard_is_raised_only_for_a_source_that_reads_torch(tiny, header, standard):
    flags = "extra_compile_args=['-std=c++17']"
    body = f"options['ext_modules'] = [extension(sources=['m.cpp', 'o.cpp'], {flags})]"
    check = f"#include {header}\nstatic_assert(__cplusplus / 100 % 100 == {standard});"
    tiny.write(body, {"o.cpp": check, "own.h": "#include <ATen/ATen.h>"}).install()
    assert tiny.value("tiny._C.standard") == "20"
