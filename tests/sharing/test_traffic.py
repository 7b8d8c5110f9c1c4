import pytest
import torch

import gradsight.chain as sy
from benchmarks import sharing
from gradsight.chain.workers.host import Host
from tests.sharing.conftest import Cast, reveal, served


def test_counts_are_exact_and_nest(two):
    with sy.count_traffic() as everything:
        x = two.share(torch.ones(640))
        with sy.count_traffic() as linear:
            y = 2 * x - 1
        with sy.count_traffic() as product:
            y = x * y
        with sy.count_traffic() as relu:
            y = y.relu()
        reveal(y)
    assert (linear.rounds, linear.bytes) == (0, 0)
    assert (product.rounds, product.party_bytes, product.dealer_bytes) == (2, 640 * 8 * 2 * 3, 640 * 8 * 2)
    assert relu.rounds == 7
    assert relu.bytes / 640 < 76
    assert (everything.rounds, everything.bytes) == (9, product.bytes + relu.bytes + 640 * 8 * 3)


def test_the_count_agrees_with_the_bytes_on_the_wire(certs):
    with served(certs, map(Host, ("alice", "bob", "dealer"))) as workers:
        with sy.count_traffic() as traffic:
            x = Cast(*workers).share(torch.ones(200, 200))
            reveal((x @ x).relu())
        lines = [*workers, *(peer for worker in workers for peer in worker.server.host._peers.values())]
        assert sum(line.bytes_sent + line.bytes_received for line in lines) == pytest.approx(traffic.bytes, rel=0.01)


@pytest.mark.parametrize("case", ["MLP inference", "LeNet-5 inference"])
def test_inference_at_batch_100_is_accurate_and_light(case, two):
    plain, shared = sharing.prepare(case, two.workers, batch=100)
    with sy.count_traffic() as traffic:
        logits = shared()
    assert (logits - plain()).abs().max() < 2e-4
    assert traffic.bytes < 85e6  # which it is only if pooling goes before ReLU
