"""With this folder on PYTHONPATH, each process that imports torch gets the stand-in's operators."""

import importlib.machinery
import sys


class _TorchFinder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = name == "torch" and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_adapt(module):
            load(module)
            importlib.import_module("cuda_operators")

        spec.loader.exec_module = load_and_adapt
        return spec


sys.meta_path.insert(0, _TorchFinder)
