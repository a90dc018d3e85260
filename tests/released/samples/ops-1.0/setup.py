import os

import torch
from setuptools import Extension, setup

root, value = torch.__path__[0], os.environ.get("TINY_VALUE", "0")
module = Extension("ops._C", ["m.cpp"], [f"{root}/include"], [("VALUE", value)])
module.libraries, module.library_dirs = ["c10"], [f"{root}/lib"]
setup(name="ops", version="1.0", packages=["ops"], ext_modules=[module])
