"""The pool, through the channel, against a queue for each tag."""

from collections import defaultdict, deque

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from support.ranks import both_ends, run_ranks
from support.tensors import assert_identical, noise

POOL = 16384
tags = st.integers(0, 2)


class Pool(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sender, self.receiver = both_ends(pool_bytes=POOL)
        self.seed = 0
        self.expected = defaultdict(deque)
        self.held = []  # Tensors on either side, each with what it must go on holding.

    def fresh(self, size):
        self.seed += 1
        return noise(size, seed=self.seed)

    @rule(size=st.integers(0, 2 * POOL), tag=tags)
    def send(self, size, tag):
        self.expected[tag].append(self.fresh(size))
        self.sender.send(self.expected[tag][-1], tag)

    @rule(size=st.integers(0, POOL), tag=st.none() | tags)
    def hand_over_or_hold(self, size, tag):
        values = self.fresh(size)
        tensor = self.sender.empty(size, torch.uint8).copy_(values)
        if tag is None:
            self.held.append((tensor, values))
        else:
            self.expected[tag].append(values)
            self.sender.send(tensor, tag)

    @rule(tag=tags, into_out=st.booleans())
    def receive(self, tag, into_out):
        if not self.expected[tag]:
            assert self.receiver.try_recv(tag) is None
            return
        values = self.expected[tag].popleft()
        out = torch.empty_like(values) if into_out else None
        self.held.append((self.receiver.recv(tag, out=out), values))

    @precondition(lambda self: self.held)
    @rule(index=st.integers(0, 100))
    def drop(self, index):
        del self.held[index % len(self.held)]

    @invariant()
    def what_is_held_never_changes(self):
        for tensor, values in self.held:
            assert_identical(tensor, values)

    def teardown(self):
        with self.sender, self.receiver:
            for tag, queue in self.expected.items():
                for values in queue:
                    assert_identical(self.receiver.recv(tag), values)
            self.held.clear()
            misses = self.sender.stats()["pool_misses"]
            self.sender.empty(POOL, torch.uint8)
            assert self.sender.stats()["pool_misses"] == misses, "the pool did not come back whole"


def test_the_pool_never_overlaps_loses_or_reorders():
    quick = settings(
        max_examples=40,
        stateful_step_count=60,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_ranks(lambda _: run_machine(Pool, settings=quick), world=1)
