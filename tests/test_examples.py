"""Each lesson runs, draws its picture, and arrives at the numbers that its text speaks of."""

import importlib
import re
from pathlib import Path

import pytest
import torch
from idx_files import needs_fashion_mnist

EXAMPLES = Path(__file__).parents[1] / "examples"

CLAIMS = {
    "1_cross_correlation": lambda y, **_: y.tolist() == [[19, 25], [37, 43]],
    "2_padding_and_stride": lambda y, uneven, **_: y[0, 1] == 33 and uneven.shape == (2, 2),
    "3_edge_detection": lambda edges, **_: edges.tolist() == [[0, 1, 0, 0, 0, -1, 0]] * 6,
    "4_learning_a_kernel": lambda kernel, by_hand, **_: (
        kernel[0].tolist() == pytest.approx([0.9885, -0.9885], abs=1e-4)
        and torch.allclose(kernel.grad, by_hand)
    ),
    "5_many_channels": lambda outputs, **_: outputs[:, 0, 0].tolist() == [56, 76, 96],
    "6_pooling": lambda largest, to_all, **_: (
        largest.tolist() == [[5, 8], [9, 7]] and (to_all == 0.25).all()
    ),
    "7_beside_torch": lambda difference, **_: difference < 1e-5,
    "8_lenet": lambda accuracy, **_: accuracy > 0.75,
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=[needs_fashion_mnist] if "lenet" in path.stem else [])
        for path in sorted(EXAMPLES.glob("[0-9]*.py"))
    ],
)
def test_lesson(name, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    variables = importlib.import_module("drawing").run(EXAMPLES / f"{name}.py", tmp_path)
    assert CLAIMS[name](**variables)
    assert not re.search(r"(agrees|output|parts|product|weights): False", capsys.readouterr().out)
    index = (EXAMPLES / "README.md").read_text(encoding="utf-8")
    assert f"({name}.py)" in index and f"(pictures/{name}.png)" in index
