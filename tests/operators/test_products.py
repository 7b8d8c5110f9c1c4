"""The fast matrix product takes any memory layout."""

import pytest
import torch

from gradsight.intercept.torch_private import untracked_product

LAYOUTS = {
    "plain": lambda rows, columns: torch.randn(rows, columns),
    "transposed": lambda rows, columns: torch.randn(columns, rows).T,
    "sliced": lambda rows, columns: torch.randn(rows + 3, columns + 5)[3:, 1:-4],
    "strided": lambda rows, columns: torch.randn(2 * rows, 3 * columns)[::2, ::3],
    "repeated rows": lambda rows, columns: torch.randn(columns).expand(rows, columns),
    "repeated columns": lambda rows, columns: torch.randn(rows, 1).expand(rows, columns),
}


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_product_matches_float64(left, right):
    torch.manual_seed(0)
    a, b = LAYOUTS[left](600, 48), LAYOUTS[right](48, 40)
    for rows in (a, a.unflatten(0, (3, 200))):
        torch.testing.assert_close(
            untracked_product(rows, b), (rows.double() @ b.double()).float(), atol=1e-4, rtol=1e-5
        )
