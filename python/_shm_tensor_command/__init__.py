"""The `shm-tensor` script, which runs `python -m shm_tensor`.

It is outside the package, because importing the package fails on a torch that the build does not
fit, and `doctor` must work then.
"""

import runpy


def main() -> None:
    runpy.run_module("shm_tensor", run_name="__main__", alter_sys=True)
