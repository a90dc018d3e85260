"""Prints facts about the interpreter that runs it, which may be old and lacks our packages."""

import importlib.util
import json
import os
import sys
import sysconfig

if __name__ == "__main__":
    torch = importlib.util.find_spec("torch")
    # A folder named torch that an uninstall left behind has no origin.
    origin = torch.origin if torch else None
    here = os.path.dirname(os.path.realpath(__file__))
    variables = ("CC", "CXX", "CFLAGS", "LDSHARED")
    with open("/proc/self/maps", "rb") as maps:
        mapped = [os.fsdecode(line.split(None, 5)[-1].rstrip(b"\n")) for line in maps]
    libraries = [path for path in mapped if path[:1] == "/" and ".so" in os.path.basename(path)]
    report = {
        "loaded": list(dict.fromkeys([os.path.realpath("/proc/self/exe"), *libraries])),
        "executable": sys.executable,
        "version": ".".join(map(str, sys.version_info[:3])),
        "abi": sysconfig.get_config_var("SOABI"),
        "sys_path": [entry for entry in sys.path if os.path.isdir(entry) and entry != here],
        "install_dir": sysconfig.get_path("platlib"),
        "variables": {name: sysconfig.get_config_var(name) for name in variables},
        "torch_dir": os.path.dirname(origin) if origin else None,
    }
    print("\ntorch-ext-build:" + json.dumps(report))
