"""The expert pool, with this test in a GPU's place."""

import time

import numpy as np
import psutil
import pytest

from layershift.ir import ops
from layershift.ir.values import Stack
from layershift.kernels.cpu import library
from layershift.kernels.cpu.pool import ExpertPool, MailboxMemory
from layershift.kernels.cpu.weights import load_bundle
from layershift.kernels.dequantize import read_bytes
from layershift.kernels.selftest import RandomWeights, rows

COUNT, USED, WIDTH, TOKENS = 6, 3, 16, 8000  # enough tokens for several slices


class Client:
    def __init__(self, pool, seed):
        self.weights = w = RandomWeights(seed)
        self.stack = Stack(*(w.floats(COUNT, WIDTH, WIDTH, spread=0.3) for _ in range(3)))
        op = ops.experts(rows(w, WIDTH), ops.route(rows(w, COUNT), USED), self.stack, "silu").op
        flags = (np.zeros(16, np.int64) for _ in range(2))
        floats = (np.zeros((TOKENS, n), np.float32) for n in (WIDTH, 2 * USED, WIDTH))
        self.memory, self.sequence = MailboxMemory(*flags, *floats), 0
        self.mailbox = pool.open_mailbox(self.memory, TOKENS)
        (host,) = load_bundle((self.stack,), w, library.load()).values()
        self.mailbox.add(op, host, {})
        self.memory.x[:] = w.random.normal(size=(TOKENS, WIDTH))
        self.memory.routing[:, :USED] = w.random.integers(COUNT + 1, size=(TOKENS, USED))
        self.memory.routing[:, USED:] = w.random.random((TOKENS, USED))

    def ask(self, tokens, layer=0):
        self.sequence += 1
        self.memory.request[0] = self.sequence << 32 | layer << 20 | tokens

    def succeeds(self):
        deadline = time.monotonic() + 60
        while abs(self.memory.answer[0]) != self.memory.request[0]:
            assert time.monotonic() < deadline
        return self.memory.answer[0] > 0

    def expected(self):
        matrices = self.stack.gate, self.stack.up, self.stack.down
        gate, up, down = (read_bytes(self.weights, m).view("f4").reshape(m.shape) for m in matrices)
        x, (chosen, shares) = self.memory.x, np.split(self.memory.routing, 2, 1)
        gates = x @ gate.mT
        each = (gates / (1 + np.exp(-gates)) * (x @ up.mT)) @ down.mT
        return sum(each[e] * (shares * (chosen == e)).sum(1)[:, None] for e in range(COUNT))


@pytest.fixture
def pool():
    yield (pool := ExpertPool(library.load(), threads=2))
    pool.stop()


@pytest.mark.parametrize("tokens", [1, 33, TOKENS])
def test_it_sums_the_misses_of_several_gpus(pool, tokens):
    clients = [Client(pool, seed) for seed in range(2)]
    pool.begin_step()
    for client in clients:
        client.ask(tokens)
    for client in clients:
        assert client.succeeds()
        out, work = client.memory.out, client.mailbox.take_work()
        np.testing.assert_allclose(out[:tokens], client.expected()[:tokens], atol=1e-4)
        assert not out[tokens:].any()
        misses = np.count_nonzero(client.memory.routing[:tokens, :USED] < COUNT)
        nbytes = work.first_token_bytes + work.further_token_bytes
        assert nbytes == misses * client.stack.expert_bytes and not any(client.mailbox.take_work())


def test_a_torn_request_does_no_harm(pool):
    client = Client(pool, 0)
    client.memory.routing[:5, 0] = np.nan, -1, 1e30, -np.inf, COUNT + 1
    pool.begin_step()
    for tokens, layer in (TOKENS + 1, 0), (1, 1):
        client.ask(tokens, layer)
        assert not client.succeeds()
    client.ask(5)
    assert client.succeeds()
    np.testing.assert_allclose(client.memory.out[:5], client.expected()[:5], atol=1e-4)


def test_a_row_without_misses_is_left_alone(pool):
    client = Client(pool, 0)
    client.memory.routing[:3, :USED], client.memory.out[:] = [[COUNT], [0], [COUNT]], 7
    pool.begin_step()
    client.ask(3)
    assert client.succeeds()
    assert (client.memory.out[:3] == 7).all(1).tolist() == [True, False, True]


def test_its_threads_sleep_without_a_step_and_wake_for_one():
    def wait_until_asleep():
        deadline = time.monotonic() + 60
        while any(psutil.Process(id).status() != psutil.STATUS_SLEEPING for id in own):
            assert time.monotonic() < deadline

    others = {thread.id for thread in psutil.Process().threads()}
    client = Client(pool := ExpertPool(library.load(), threads=2), 0)
    own = {thread.id for thread in psutil.Process().threads()} - others
    try:
        assert len(own) >= 2
        for _ in range(2):
            wait_until_asleep()
            client.ask(100)
            wait_until_asleep()
            assert client.memory.answer[0] != client.memory.request[0]
            pool.begin_step()
            assert client.succeeds()
            pool.end_step()
    finally:
        pool.stop()
