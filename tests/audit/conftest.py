import numpy as np
import pytest

from tests.audit.toys import examples, pixels


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x=pixels().numpy(), y=examples()[1].numpy())
    return path
