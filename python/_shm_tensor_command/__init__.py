"""The `shm-tensor` script, which is `python -m shm_tensor`.

It lies outside the package, because importing that refuses a torch that the build does not fit.
"""

import runpy


def main() -> None:
    runpy.run_module("shm_tensor", run_name="__main__", alter_sys=True)
