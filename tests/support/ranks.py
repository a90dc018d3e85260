"""Runs a function on several ranks. They are forks, so torch is imported only once."""

import contextlib
import faulthandler
import gc
import multiprocessing.connection
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import shm_tensor

# A thread pool does not survive a fork, so the parent must never start one.
torch.set_num_threads(1)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

KILLED = "killed"


@dataclass
class Rank:
    number: int
    world: int
    store: dist.Store
    defaults: dict

    @property
    def peer(self):
        return 1 - self.number

    def connect(self, peer=None, **options):
        options = {"timeout": 30, "pool_bytes": 4 << 20, **self.defaults, **options}
        peer = self.peer if peer is None else peer
        return shm_tensor.connect(peer, store=self.store, rank=self.number, **options)

    def init_process_group(self, backend="gloo", seconds=120):
        dist.init_process_group(
            backend,
            store=self.store,
            rank=self.number,
            world_size=self.world,
            timeout=timedelta(seconds=seconds),
        )

    def tell(self, key, value=""):
        self.store.set(f"test/{key}", str(value))

    def hear(self, key):
        return self.store.get(f"test/{key}").decode()

    def meet(self, key="meet"):
        self.tell(f"{key}/{self.number}")
        for number in range(self.world):
            self.hear(f"{key}/{number}")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _run_child(body, number, world, path, defaults, seconds, pipe):
    try:
        os.setpgid(0, 0)
        gc.freeze()  # Or each collection would walk, and copy, all of pytest and torch.
        faulthandler.dump_traceback_later(seconds - 1, file=sys.__stderr__)
        store = dist.FileStore(str(path), -1)
        store.set_timeout(timedelta(seconds=seconds))
        pipe.send((True, body(Rank(number, world, store, defaults))))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    finally:
        os._exit(0)


def run_ranks(body, world=2, *, seconds=90, may_die=(), **defaults):
    """Returns each rank's result. `defaults` go to Rank.connect."""
    pids, pipes, results = [], [], {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "store")
        path.touch()
        for shared in (path.parent, path):  # Some tests change user.
            shared.chmod(0o777)
        try:
            for number in range(world):
                reader, writer = multiprocessing.Pipe(duplex=False)
                if (pid := os.fork()) == 0:
                    _run_child(body, number, world, path, defaults, seconds, writer)
                writer.close()
                pids.append(pid)
                pipes.append(reader)
            deadline = time.monotonic() + seconds
            while waiting := [number for number in range(world) if number not in results]:
                assert time.monotonic() < deadline, f"ranks {waiting} hung"
                multiprocessing.connection.wait([pipes[number] for number in waiting], 0.02)
                for number in waiting:
                    # Not the pipe's end, which a rank's own child may keep open.
                    flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
                    ending = os.waitid(os.P_PID, pids[number], flags)
                    with contextlib.suppress(EOFError):
                        if pipes[number].poll():
                            passed, results[number] = pipes[number].recv()
                            assert passed, f"rank {number} failed:\n{results[number]}"
                    if ending and number not in results:
                        was_killed = ending.si_status == signal.SIGKILL and number in may_die
                        assert was_killed, f"rank {number} ended with {ending.si_status}"
                        results[number] = KILLED
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    return [results[number] for number in range(world)]


def both_ends(**options):
    """Returns the two ends of a new channel, both in this process."""
    store, options = dist.HashStore(), {"timeout": 30, "pool_bytes": 1 << 20, **options}
    with ThreadPoolExecutor() as threads:
        return list(
            threads.map(lambda n: shm_tensor.connect(1 - n, store=store, rank=n, **options), (0, 1))
        )


def eventually(condition, seconds=10):
    """Whether the condition comes true. For what another thread is about to do."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def memory_mib(kind):
    """This process's `RssAnon` or `RssShmem`."""
    return int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
