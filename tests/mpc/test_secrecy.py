"""What a party receives must be uniform, and of the same form, whatever the secret."""

import numpy as np
import pytest
import torch
from scipy import stats

from gradsight.mpc import Party
from tests.mpc.parties import run

SHAPE = (32, 32)
SECRETS = [torch.zeros(SHAPE), torch.full(SHAPE, -1234.5), torch.linspace(0.01, 9, 1024).view(SHAPE)]
ARITY = {"mul": 2, "matmul": 2, "relu": 1, "eq": 2, "argmax": 1, "mean": 1, "div": 2, "exp": 1, "gelu": 1}
FALSE_ALARM = 1e-10  # for each of some 100,000 checks; masks cannot be seeded


def is_uniform(words):
    """Every bit position is a fair coin, and every byte value is equally likely at each byte position."""
    octets = np.ascontiguousarray(words).reshape(-1, 1).view(np.uint8)
    ones = np.unpackbits(octets, axis=1).sum(0, dtype=np.int64)
    if stats.binom.cdf(np.minimum(ones, words.size - ones).min(), words.size, 0.5) < FALSE_ALARM / 128:
        return False
    if words.size < 4096:
        return True
    return all(stats.chisquare(np.bincount(column, minlength=256)).pvalue > FALSE_ALARM for column in octets.T)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", ARITY)
def test_what_each_party_receives_is_uniform_whatever_the_secret(name, count):
    forms = []
    for secret in SECRETS:
        _, parties = run(name, *[secret] * ARITY[name], count=count)
        forms.append([([w.shape for w in p.network.received], p.network.orders) for p in parties])
        for party in parties:
            everything = np.concatenate([words.ravel() for words in party.network.received])
            assert is_uniform(everything[:50_000])
            assert all(is_uniform(words.ravel()[:1024]) for words in party.network.received)
    assert forms[0] == forms[1] == forms[2]  # also: the dealer hears the same for every secret


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", ARITY)
def test_every_opened_value_is_uniform_and_no_mask_repeats(name, count, monkeypatch):
    """Shares look uniform even when their sum is the secret, so look at the sums."""
    seen, original = [], Party.open

    def watch(party, *masked, **options):
        values = original(party, *masked, **options)
        if party.leads:
            seen.extend(words.copy().ravel() for words in values)
        return values

    monkeypatch.setattr(Party, "open", watch)
    for secret in SECRETS[:2] * 2:
        run(name, *[secret] * ARITY[name], count=count)
    assert all(is_uniform(words[:1024]) for words in seen)
    everything = np.concatenate(seen)
    assert np.unique(everything).size == everything.size


def test_two_party_products_show_each_party_only_masked_operands(monkeypatch):
    from gradsight.mpc.bilinear import Bilinear

    seen, original = [], Bilinear.on_words
    monkeypatch.setattr(
        Bilinear, "on_words", lambda self, x, y: seen.extend([x.copy(), y.copy()]) or original(self, x, y)
    )
    run("matmul", SECRETS[0], SECRETS[1])
    assert len(seen) == 6  # one product each for two parties and the dealer
    assert all(is_uniform(words) for words in seen)


def test_the_check_notices_a_weak_mask():
    words = np.random.default_rng(0).integers(-(2**63), 2**63, 1024)
    assert is_uniform(words)
    assert not is_uniform(words << 1)
    assert not is_uniform(words >> 1 & (2**63 - 1))
