"""Two network namespaces stand for two hosts without RDMA."""

import json
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2"
)


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, timeout=30)


@pytest.fixture
def hosts():
    names = [f"shm-tensor-{os.getpid()}-{node}" for node in range(2)]
    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for node, name in enumerate(names):
            for command in (
                f"addr add 192.0.2.{node + 1}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                ip(f"-n {name} {command}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False, timeout=30)


def two_node_torchrun(hosts, *arguments):
    nodes = [
        subprocess.Popen(
            [
                *("ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run"),
                *("--nnodes=2", f"--node-rank={node}", "--master-addr=192.0.2.1"),
                *("--nproc-per-node=1", "-m", "shm_tensor", *arguments),
            ],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "wire", "NCCL_IB_DISABLE": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for node, name in enumerate(hosts)
    ]
    try:
        outputs = [node.communicate(timeout=240)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    return outputs[0]


@pytest.mark.slow
def test_auto_falls_back_to_distributed_and_says_why(hosts):
    output = two_node_torchrun(hosts, "selftest")
    assert "selftest passed" in output
    assert "transport: <distributed (not shm: " in output and "another host" in output


@pytest.mark.slow
def test_bench_runs_between_nodes(hosts):
    report = json.loads(two_node_torchrun(hosts, "bench", "--quick", "--json", "--sizes=4KiB"))
    assert report["transport"] == "distributed" and report["rows"][0]["one_way_us"]["recv"] > 0
