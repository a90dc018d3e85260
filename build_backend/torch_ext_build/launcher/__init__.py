"""The launcher, through which every compile, device link and link of a build passes.

It starts once for each command, so it avoids slow imports such as re, contextlib and typing.

A compiler reaches it through a shim: one that CC or CXX names, one at the front of PATH, one that
builder/startup puts in the place of setup.py's own choice, or the view's bin/nvcc. CMake's
launcher variables catch the rest. Notices go to the journal, because CMake and meson parse a
compiler's output.
"""

# The variables through which a build reaches its launcher.
LAUNCHER_VARIABLE = "_TORCH_EXT_BUILD_LAUNCHER"  # the folder of this build's launcher
SOURCE_VARIABLE = "_TORCH_EXT_BUILD_SOURCE"  # the project's root
JOURNAL_VARIABLE = "_TORCH_EXT_BUILD_JOURNAL"
COSTS_VARIABLE = "_TORCH_EXT_BUILD_COSTS"  # the project's file of compile costs
REPORT_VARIABLE = "_TORCH_EXT_BUILD_REPORT"  # set if the wheel cache wants to know what is read
NESTED_VARIABLE = "_TORCH_EXT_BUILD_NESTED"  # set for a compiler, whose children bypass the shims
MACROS_VARIABLE = "_TORCH_EXT_BUILD_MACROS"  # the switches of `kernels`, which every compile gets
WORKERS_VARIABLE = "_TORCH_EXT_BUILD_WORKERS"  # JSON: the prefix, and the folders that are shared
SCHEDULER_VARIABLE = "_TORCH_EXT_BUILD_SCHEDULER"  # JSON: variables that only the prefix gets

# These turn off a compiler cache that the project runs itself, whose hits may be stale.
OTHER_CACHES_OFF = {"CCACHE_DISABLE": "by torch-ext-build", "SCCACHE_RECACHE": "1"}
