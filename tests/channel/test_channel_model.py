"""A channel against a queue for each tag, with timeouts, dropped Works and closes."""

import contextlib
from collections import defaultdict, deque
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import shm_tensor
from support.ranks import both_ends, eventually, run_ranks
from support.tensors import assert_identical, noise

POOL = 1 << 16
# A tag has one size, so that `out` can be posted early. The last goes in pieces.
SIZES = [8, 30_000, 3 * POOL]
tags = st.integers(0, len(SIZES) - 1)
places = st.integers(0, 100)


@dataclass
class Receive:
    work: object  # None once it is dropped.
    out: torch.Tensor | None
    values: torch.Tensor | None = None  # Of the message that the model has matched it with.


class Model(RuleBasedStateMachine):
    transport: str

    def __init__(self):
        super().__init__()
        self.sender, self.receiver = both_ends(transport=self.transport, pool_bytes=POOL)
        self.seed, self.is_open = 0, True
        self.messages, self.unmatched = defaultdict(deque), defaultdict(deque)
        self.receives, self.sends, self.held = [], [], []

    def match(self, tag):
        while self.messages[tag] and self.unmatched[tag]:
            self.unmatched[tag].popleft().values = self.messages[tag].popleft()

    def nothing_comes(self):
        return pytest.raises(shm_tensor.Timeout if self.is_open else shm_tensor.PeerLost)

    def patience(self):
        return 0.002 if self.is_open else 30

    @rule(tag=tags, how=st.sampled_from(["send", "isend", "dropped isend", "hurried isend"]))
    def send(self, tag, how):
        self.seed += 1
        values = noise(SIZES[tag], seed=self.seed)
        if not self.is_open:
            with pytest.raises(shm_tensor.ShmTensorError, match="closed"):
                self.sender.send(values, tag)
            return
        if how == "send":
            self.sender.send(values, tag)
        elif how == "dropped isend":
            self.sender.isend(values.clone(), tag)
        else:
            self.sends.append(self.sender.isend(values, tag))
        if how == "hurried isend":
            with contextlib.suppress(shm_tensor.Timeout):
                self.sends[-1].wait(0)
        self.messages[tag].append(values)
        self.match(tag)

    @rule(tag=tags, out=st.sampled_from([None, "plain", "strided"]), hurried=st.booleans())
    def recv(self, tag, out, hurried):
        out = destination(tag, out)
        if not self.messages[tag]:
            with self.nothing_comes():
                self.receiver.recv(tag, out=out, timeout=self.patience())
            return
        try:
            got = self.receiver.recv(tag, out=out, timeout=0 if hurried else None)
        except shm_tensor.Timeout:
            assert hurried
        else:
            self.held.append((got, self.messages[tag].popleft()))

    @rule(tag=tags)
    def recv_into_the_wrong_shape(self, tag):
        if self.messages[tag]:
            with pytest.raises(ValueError, match="still there"):
                self.receiver.recv(tag, out=torch.empty(3))

    @rule(tag=tags, out=st.sampled_from([None, "plain", "strided"]))
    def irecv(self, tag, out):
        if self.is_open or self.messages[tag]:
            out = destination(tag, out)
            self.receives.append(Receive(self.receiver.irecv(tag, out=out), out))
            self.unmatched[tag].append(self.receives[-1])
            self.match(tag)

    # These have no preconditions, which must not depend on whether a hurried call was in time.
    @rule(place=places)
    def wait(self, place):
        if not self.receives:
            return
        receive = self.receives[place % len(self.receives)]
        if receive.values is not None:
            self.receives = [other for other in self.receives if other is not receive]
            self.finish(receive)
        elif receive.work is not None:
            with self.nothing_comes():
                receive.work.wait(self.patience())

    def finish(self, receive):
        if receive.work is not None:
            self.held.append((receive.work.wait(), receive.values))
        elif receive.out is not None:
            assert eventually(lambda: torch.equal(receive.out, receive.values))

    @rule(place=places)
    def drop_a_work(self, place):
        if self.receives:
            self.receives[place % len(self.receives)].work = None

    @rule(place=places)
    def drop_a_tensor(self, place):
        if self.held:
            del self.held[place % len(self.held)]

    @precondition(lambda self: self.seed > 4)
    @rule()
    def close_the_sender(self):
        self.sender.close()
        self.is_open = False

    @invariant()
    def what_is_held_never_changes(self):
        for tensor, values in self.held:
            assert_identical(tensor, values)

    def teardown(self):
        with self.receiver:
            self.sender.close()
            for work in self.sends:
                work.wait()
            for receive in self.receives:
                if receive.values is not None:
                    self.finish(receive)
            for tag in range(len(SIZES)):
                self.held += [(self.receiver.recv(tag), values) for values in self.messages[tag]]
                with pytest.raises(shm_tensor.PeerLost):
                    self.receiver.recv(tag)
        self.what_is_held_never_changes()


def destination(tag, kind):
    return kind and torch.zeros(SIZES[tag], 1 if kind == "plain" else 2, dtype=torch.uint8)[:, 0]


@pytest.mark.parametrize("transport", ["shm", "distributed"])
def test_no_message_is_lost_doubled_changed_or_reordered(transport):
    quick = settings(
        max_examples=40,
        stateful_step_count=50,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    Model.transport = transport
    run_ranks(lambda _: run_machine(Model, settings=quick), world=1, seconds=200)
