"""A PyTorch that lacks one of its private names costs speed, and nothing else."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from ops.oracle import run_python

from convpool import internals
from convpool.simd import threads
from convpool.training.optimiser import Optimiser
from convpool.training.recipes import RECIPES


def test_this_pytorch_has_every_name():
    assert [path for path, found in internals.FOUND.items() if not found] == []


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_the_operators_work_without_any_one_name():
    script = Path(__file__).with_name("without_a_name.py")
    assert run_python(script, internals.__file__, *internals.FOUND).split() == list(internals.FOUND)


def test_the_operators_work_without_pytorchs_threads():
    program = """if True:
        import pytest, torch, convpool
        from convpool.simd import threads
        threads._library_name = lambda: "no such library"
        x, w = torch.randn(8, 3, 64, 64).double(), torch.randn(8, 3, 3, 3).double()
        torch.set_num_threads(3)
        with pytest.warns(RuntimeWarning, match="one thread"):
            torch.testing.assert_close(convpool.conv2d(x, w), torch.conv2d(x, w))
    """
    run_python("-c", program)


def test_pytorchs_library_is_found_by_name_where_conda_keeps_it(monkeypatch, tmp_path):
    address = threads.parallel_for_address()
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert threads.parallel_for_address() == address is not None


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_the_optimisers_stand_ins_move_the_weights_alike(monkeypatch, optimiser):
    recipe = replace(RECIPES["fast"], optimiser=optimiser)

    def trained():
        torch.manual_seed(0)
        weights = {name: torch.randn(5, dtype=torch.float64, requires_grad=True) for name in "ab"}
        mover = Optimiser(weights.items(), recipe, steps=10)
        for _ in range(4):
            mover.step([torch.randn_like(weight) for weight in weights.values()])
        return weights, mover.state

    expected = trained()
    for name in "scale", "add", "adamw":
        monkeypatch.setattr(internals, f"{name}_all", getattr(internals, f"_{name}_in_turn"))
    torch.testing.assert_close(trained(), expected)
