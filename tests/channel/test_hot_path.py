import re
import subprocess
import sys

from support.programs import needs

# One thread serves both ends, so that neither ever has to wait, however busy the machine is.
BUSY = """
import os, torch, torch.distributed as dist, shm_tensor
from concurrent.futures import ThreadPoolExecutor
store = dist.HashStore()
def connect(rank):
    return shm_tensor.connect(1 - rank, store=store, rank=rank, pool_bytes=1 << 20)
with ThreadPoolExecutor() as threads:
    a, b = threads.map(connect, (0, 1))
tensor, out = torch.ones(1000), torch.ones(1000)
for mark in ("warm", "begin", "end"):
    os.access(mark, os.F_OK)
    for _ in range(5000):
        a.isend(tensor).wait()
        b.send(b.recv())
        a.recv(out=out)
        a.try_recv()
"""


@needs("strace")
def test_busy_ends_make_no_system_call(tmp_path):
    log = tmp_path / "calls"
    command = ["strace", "--follow-forks", "-o", log, sys.executable, "-c", BUSY]
    subprocess.run(command, check=True, timeout=300)
    lines = log.read_text().partition('"begin"')[2].partition('"end"')[0].splitlines()
    calls = [line for line in lines if re.match(r"\d+ +\w+\(", line)]
    # The last mark, and a little room for the progress threads' look every ten seconds.
    assert 1 <= len(calls) < 30, calls[:30]
