"""Give a quantiser one stand-in derivative, and get the same gradient from every part of gradsight.

python examples/one_surrogate.py
"""

import torch
from torch import Tensor

import gradsight
import gradsight.chain as sy
from gradsight import operators, source


@gradsight.surrogate(torch.round)
def straight_through(d: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return d


def energy(x: Tensor) -> Tensor:
    return ((torch.round(4 * x) / 4) ** 2).sum(-1)


def gradients(x: Tensor) -> dict[str, Tensor]:
    generated = source.vjp(energy)
    leaf, fixed = x.clone().requires_grad_(), sy.fix_prec(x, requires_grad=True)
    with straight_through:
        gradsight.repair(energy, x)(leaf).sum().backward()
        energy(fixed).sum().backward()
        return {
            "repair": leaf.grad,
            "operators": operators.batch_jacobian(energy, x)[:, 0],
            "generated source": generated(x, torch.ones(len(x))),
            "fixed point": fixed.grad.float_prec(),
        }


if __name__ == "__main__":
    points = torch.tensor([[0.3, 0.9]])
    for part, gradient in gradients(points).items():
        print(f"{part:18} {gradient.tolist()}")
    print(f"{'outside the scope':18} {operators.batch_jacobian(energy, points)[:, 0].tolist()}")
