"""Programs that PyTorch exported, with its answers. They need no PyTorch; make_cases.py makes them."""

from pathlib import Path

import numpy as np
import pytest

import netkiln
from netkiln import reference


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("cases/*")), ids=lambda folder: folder.name)
def test_answers_match(folder):
    outputs = reference.evaluate(netkiln.load(folder / "model.pt2"), dict(np.load(folder / "inputs.npz")))
    for got, expected in zip(outputs.values(), np.load(folder / "outputs.npz").values(), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)
