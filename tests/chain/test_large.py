import math
import operator
import random
from fractions import Fraction

import pytest
import torch

import gradsight.chain as sy
from gradsight import GradsightError

whole = sy.LargePrecisionTensor(precision_fractional=0)


def numbers(draw, count):
    edges = [2**63, -(2**63), 2**64 - 1, -(2**127), 1, -1]
    return [draw.choice([draw.randint(-(2**300), 2**300) or 1, draw.choice(edges)]) for _ in range(count)]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "lt", "eq", "ge"])
@pytest.mark.parametrize("link", [whole, sy.LargePrecisionTensor(10, 40)])
def test_operators_agree_with_python(name, link):
    draw, operate = random.Random(name), getattr(operator, name)
    a, b = numbers(draw, 40), numbers(draw, 40)
    assert operate(link.of(a), link.of(b)).tolist() == list(map(operate, a, b))
    assert operate(link.of(a), b[0]).tolist() == [operate(n, b[0]) for n in a]


def test_reductions_products_and_moves():
    values = numbers(random.Random(0), 6)
    x, rows = whole.of(values).view(2, 3), [values[:3], values[3:]]
    assert (x.sum().item(), x.prod().item(), x.max().item()) == (sum(values), math.prod(values), max(values))
    assert (x @ x.T).tolist() == [[sum(map(operator.mul, a, b)) for b in rows] for a in rows]
    assert (x**3).flatten().tolist() == [n**3 for n in values] and x.sum(1).tolist() == list(map(sum, rows))
    assert torch.cat([x[1], -x[0].abs()]).tolist() == rows[1] + [-abs(n) for n in rows[0]]
    x[0][1] = 10**200
    x += 1
    assert x.exact()[0] == [values[0] + 1, 10**200 + 1, values[2] + 1]


def test_tensors_and_fractions():
    x = torch.tensor([2**63 - 1, -(2**63)]).large_prec()
    assert (x * x + 1).exact() == [(2**63 - 1) ** 2 + 1, 2**126 + 1]
    y = torch.tensor([0.1, -1e30], dtype=torch.float64)
    assert torch.equal(y.large_prec().float_prec(), y)
    assert (torch.ones(1).large_prec(10, 30) / 3).exact() == [Fraction(int("3" * 30), 10**30)]


def test_on_a_worker(bob):
    x = whole.of([10**30]).send(bob)
    assert (x * x).get().exact() == [10**60]


def test_gradient():
    x = sy.AutogradTensor().on(whole.of([10**30, 3]))
    (x * x * x).sum().backward()
    assert x.grad.exact() == [3 * 10**60, 27]


@pytest.mark.parametrize(
    "wrong", [torch.exp, lambda x: x / 0, lambda x: x**0.5, lambda x: x**10**9, lambda x: x + math.nan, sy.float_prec]
)
def test_what_cannot_be_exact_raises(wrong):
    with pytest.raises(GradsightError):
        wrong(sy.LargePrecisionTensor().of([10**400]))
