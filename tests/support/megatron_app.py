"""A stand-in for MegatronApp's schedule, which calls its two modules as MegatronApp does."""

import random
import time

import numpy
import pytest
import shm_tensor_new_rdma as plain
import shm_tensor_new_rdma_pre_alloc as pre_alloc
import torch
import torch.distributed as dist

both = pytest.mark.parametrize("module", [plain, pre_alloc], ids=["plain", "pre_alloc"])


class Caller:
    """One stage of MegatronApp."""

    def __init__(self, module, rank, numel=8, microbatches=2, chunks=1, node_ips=None):
        if not dist.is_initialized():
            rank.init_process_group()
        self.module, self.stage, self.stages = module, rank.number, rank.world
        self.numel, self.microbatches, self.chunks = numpy.int64(numel), microbatches, chunks
        self.total = microbatches * chunks
        self.first, self.last = self.stage == 0, self.stage == self.stages - 1
        self.next, self.prev = (self.stage + 1) % self.stages, (self.stage - 1) % self.stages
        extra = (self.prev, self.next, self.last, self.first, 4) if module is pre_alloc else ()
        module.init_shared_memory(
            self.numel, self.stage, self.total, chunks, self.stages, node_ips, *extra, 8
        )
        module.init_forward_rdma(self.numel, self.stage, self.next, self.prev, self.stage)
        module.init_backward_rdma(self.numel, self.stage, self.next, self.prev, self.stage)

    def begin(self, forward_only=True, tensor_shape=None):
        at_last, at_first = (
            self.total - self.microbatches * end for end in (self.last, self.first)
        )
        if self.module is plain:
            plain.thread_pool(
                *(self.chunks, self.stages, self.total, self.last, self.first),
                *(self.next, self.prev, self.stage, at_last, at_first, at_first, at_last),
                *(tensor_shape or self.numel, forward_only),
            )

    def end(self, forward_only=True):
        if self.module is plain:
            return plain.join_threads()
        while not pre_alloc.check_send_finish(forward_only):
            time.sleep(0.001)
        return None

    def shut_down(self):
        (plain.clean_rdma if self.module is plain else pre_alloc.join_threads)()

    def wait_for(self, k, direction="forward"):
        while (tensor := getattr(self.module, f"get_{direction}_tensor")(k)) is None:
            time.sleep(0.001)
        return tensor


def run_iteration(caller, iteration, forward_only):
    """Each tensor counts the chunks that it has passed, so a wrong slot shows."""
    module, group = caller.module, caller.stages * caller.chunks
    ways = [(module.get_forward_tensor, module.put_forward_tensor, caller.stage, 0.0)]
    if not forward_only:
        place = caller.stages - 1 - caller.stage
        ways.append((module.get_backward_tensor, module.put_backward_tensor, place, 0.5))
    tasks = [(way, k) for way in ways for k in range(caller.total)]
    todo, order = set(tasks), random.Random(caller.stage)
    caller.begin(forward_only)
    while todo:
        for task in order.sample(tasks, len(tasks)):  # Also those that it has had already.
            (get, put, place, mark), k = task
            chunk, microbatch = (
                k % group // caller.stages,
                k // group * caller.stages + k % caller.stages,
            )
            depth = chunk * caller.stages + place
            expected = torch.tensor([iteration, microbatch, depth, mark])
            tensor = get(k)
            if depth == 0 and task in todo:
                assert tensor is None
                tensor = expected
            if tensor is not None:
                assert torch.equal(tensor, expected)
                todo.remove(task)
                if depth < group - 1:
                    put(k, tensor + torch.tensor([0, 0, 1, 0]))
        time.sleep(0.02 if caller.last else 0.001)  # So that a neighbour gets an iteration ahead.
    caller.end(forward_only)


def train_step(caller, weights, inputs, labels, pauses):
    """Runs the first slot that answers and takes labels in order, as MegatronApp's schedule does.

    `weights` has one matrix for each of this stage's chunks.
    """
    module, stages, group = caller.module, caller.stages, caller.stages * caller.chunks
    inputs, labels, saved = iter(inputs), iter(labels), {}

    def forward(k):
        chunk = k % group // stages
        x = next(inputs) if caller.first and chunk == 0 else module.get_forward_tensor(k)
        if x is None:
            return False
        y = torch.tanh(x @ weights[chunk])
        if caller.last and chunk == caller.chunks - 1:
            y = y @ next(labels)
        else:
            module.put_forward_tensor(k, y)
        saved[k + (caller.chunks - 1 - 2 * chunk) * stages] = x, y  # By backward slot.
        return True

    def backward(k):
        if k not in saved:
            return False
        x, y = saved[k]
        gradient = torch.ones_like(y) if y.ndim == 0 else module.get_backward_tensor(k)
        if gradient is None:
            return False
        y.backward(gradient)
        if x.requires_grad:
            module.put_backward_tensor(k, x.grad)
        return True

    todo = [(run, k) for run in (forward, backward) for k in range(caller.total)]
    caller.begin(forward_only=False)
    while todo:
        for run, k in todo:
            if run(k):
                todo.remove((run, k))
                break
            time.sleep(pauses.choice([0, 0, 0, 0.001]))  # The rank loses its core in mid-sweep.
    caller.end(forward_only=False)
