"""One rank of several two-rank jobs: mixed_rank.py FOLDER JOBS_AS_JSON.

Another version runs the other rank of each. Prints a line of JSON for each job.
"""

import json
import multiprocessing
import os
import socket
import sys
import time
from datetime import timedelta

import shm_tensor_new_rdma
import torch
import torch.distributed as dist

import shm_tensor

TIMEOUT = timedelta(seconds=30)


def sent_by(rank):
    return torch.arange(1000.0) + rank


def channel(store, rank, transport):
    options = {"transport": transport, "timeout": TIMEOUT, "pool_bytes": 1 << 20}
    with shm_tensor.connect(1 - rank, store=store, rank=rank, **options) as opened:
        opened.isend(sent_by(rank))
        return opened.recv()


def pipeline(store, rank, transport):
    options = {"transport": transport, "timeout": TIMEOUT, "pool_bytes": 1 << 20}
    with shm_tensor.pipeline.connect(1 - rank, 1 - rank, store=store, rank=rank, **options) as ring:
        ring.isend("forward", 0, sent_by(rank))
        return ring.recv("forward", 0)


def swap(rank):
    received = torch.empty(1000)
    for work in (dist.isend(sent_by(rank), 1 - rank), dist.irecv(received, 1 - rank)):
        work.wait()
    return received


def process_group(store, rank, _):
    dist.init_process_group("shm_tensor", store=store, rank=rank, world_size=2, timeout=TIMEOUT)
    return swap(rank)


def init_distributed(store, rank, _):
    if rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        store.set("test/url", f"tcp://127.0.0.1:{port}")
    url = store.get("test/url").decode()
    shm_tensor.init_distributed("gloo", init_method=url, rank=rank, world_size=2, timeout=TIMEOUT)
    return swap(rank)


def megatron_app(store, rank, _):
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=TIMEOUT)
    module = shm_tensor_new_rdma
    module.init_shared_memory(1000, rank, 1, 1, 2, None, 1)
    module.init_forward_rdma(1000, rank, 1 - rank, 1 - rank, rank)
    module.init_backward_rdma(1000, rank, 1 - rank, 1 - rank, rank)
    (module.put_backward_tensor if rank else module.put_forward_tensor)(0, sent_by(rank))
    get = module.get_forward_tensor if rank else module.get_backward_tensor
    while (received := get(0)) is None:
        time.sleep(0.01)
    return received


def run_job(path, way, transport, rank, late):
    store = dist.FileStore(path, -1)
    store.set(f"test/ready/{rank}", "")
    store.wait([f"test/ready/{1 - rank}"])
    time.sleep(0.3 * late)
    start = time.monotonic()
    try:
        received = globals()[way](store, rank, transport)
        outcome = "works" if torch.equal(received, sent_by(1 - rank)) else "wrong data"
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    print(json.dumps({"outcome": outcome, "seconds": time.monotonic() - start}), flush=True)
    store.set(f"test/done/{rank}", "")
    store.wait([f"test/done/{1 - rank}"], 2 * TIMEOUT)


def main(folder, jobs):
    for number, job in enumerate(json.loads(jobs)):
        # A fork, so that torch is imported once and a job that hangs can be ended.
        arguments = {"args": [os.path.join(folder, str(number))], "kwargs": job}
        child = multiprocessing.get_context("fork").Process(target=run_job, **arguments)
        child.start()
        child.join(4 * TIMEOUT.seconds)
        if child.exitcode != 0:
            child.kill()
            sys.exit(f"{job} has hung or crashed")


if __name__ == "__main__":
    main(*sys.argv[1:])
