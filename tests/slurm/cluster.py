"""A real Slurm cluster on the loopback of a network namespace of its own. It needs root."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time

from backend.standins import write_script
from backend.support import run
from torch_ext_build.launcher.memory import process_tree

NODES = ("n1", "n2", "n3", "odd")
_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/controller.pid
SlurmdPidFile={root}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SlurmdTimeout=6
MessageTimeout=3
ReturnToService=2
NodeName=DEFAULT CPUs=2 RealMemory=16384
{nodes}
PartitionName=main Nodes=n[1-3] Default=YES
PartitionName=odd Nodes=odd
"""


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


class Cluster:
    """Each node has its own, empty `local` folder. The node `odd` has its own `headers` too."""

    def __init__(self, root):
        self.root, self.local, self.headers = root, root / "local", root / "headers"
        self._servers = {}
        for folder, value in ((self.headers, 1), (root / "odd-headers", 2)):
            folder.mkdir()
            (folder / "system.h").write_text(f"#define VALUE {value}\n")
        self.local.mkdir()
        nodes = (f"NodeName={n} NodeAddr=127.0.0.1 Port={p}" for p, n in enumerate(NODES, 7001))
        host = socket.gethostname().partition(".")[0]
        (root / "slurm.conf").write_text(
            _CONFIGURATION.format(root=root, host=host, nodes="\n".join(nodes))
        )
        self.env = {"SLURM_CONF": root / "slurm.conf", "PATH": f"{root}/bin:{os.environ['PATH']}"}

    def start(self):
        # With 127.0.0.1 alone, the C library resolves no IPv4 address for Slurm.
        network = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec slurmctld -D"
        controller = self._start("controller", "unshare", "--net", "sh", "-c", network)
        ours = os.readlink("/proc/self/ns/net")
        wait_for(lambda: os.readlink(f"/proc/{controller.pid}/ns/net") != ours)
        self._enter = ["nsenter", "--net", f"--target={controller.pid}"]
        for name in ("srun", "salloc", "squeue", "sinfo", "scancel"):
            command = " ".join([*self._enter, shutil.which(name)])
            write_script(self.root / "bin" / name, f'exec {command} "$@"')
        for node in NODES:
            self.start_node(node)

    def start_node(self, node):
        odd = f"mount --bind {self.root}/odd-headers {self.headers} && " * (node == "odd")
        script = (
            f"{odd}mount -t tmpfs none {self.local} && hostname {node} && exec slurmd -D -N {node}"
        )
        self._start(node, *self._enter, "unshare", "--mount", "--uts", "sh", "-c", script)
        wait_for(lambda: self.call("sinfo", "-hNn", node, "-o%t").strip() == "idle")

    def _start(self, name, *command):
        env = {**os.environ, "SLURM_CONF": str(self.root / "slurm.conf")}
        with (self.root / f"{name}.log").open("ab") as log:
            self._servers[name] = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        return self._servers[name]

    def call(self, name, *arguments):
        return run(self.root / "bin" / name, *arguments, env=self.env, status=(0, 1)).stdout

    def processes_on(self, node):
        """Return the node's processes, which are those in its mount namespace."""
        space, found = os.readlink(f"/proc/{self._servers[node].pid}/ns/mnt"), []
        assert space != os.readlink("/proc/self/ns/mnt")
        for name in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                found += [int(name)] * (os.readlink(f"/proc/{name}/ns/mnt") == space)
        return found

    def kill(self, name):
        """End a node or the controller at once, as a loss of power would."""
        server = self._servers[name]
        if server.poll() is None:
            for pid in self.processes_on(name) if name in NODES else process_tree(server.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._servers.pop(name).wait(60)

    def stop(self):
        for name in reversed(list(self._servers)):
            self.kill(name)
