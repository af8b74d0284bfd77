import pytest
import torch
from ops.oracle import CALLS, example, leaves

import convpool

X, W = torch.ones(2, 3, 8, 8), torch.ones(4, 3, 3, 3)


def test_a_plan_shows_the_call_and_its_kernel():
    plan = convpool.plan(convpool.conv2d, X, W, padding=1)
    assert plan.backend == "convpool"
    assert list(plan.kernels) == ["forward"]
    for part in (
        "input (2, 3, 8, 8)",
        "weight (4, 3, 3, 3)",
        "(2, 4, 8, 8)",
        plan.kernels["forward"],
    ):
        assert part in str(plan)


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_includes_the_gradients_that_would_be_computed(name):
    ours, _, tensors = example(name)
    expected = ["forward", "input gradient", "weight gradient"][: 1 + len(tensors)]
    assert list(convpool.plan(ours, *leaves(tensors)).kernels) == expected


def test_layers_and_textbook_forms_have_plans():
    assert list(convpool.plan(convpool.nn.Conv2d(3, 4, 3), X[0]).kernels) == [
        "forward",
        "weight gradient",
    ]
    assert convpool.plan(convpool.corr2d, [[1, 2, 3]], [[1, -1]]).kernels["forward"]
    assert "min" in str(convpool.plan(convpool.pool2d, [[1, 2, 3]], (1, 2), mode="min"))


@pytest.mark.parametrize(("target", "reason"), [("meta", "meta device"), (torch.int64, "int64")])
def test_a_plan_says_what_goes_to_pytorch(target, reason):
    plan = convpool.plan(convpool.conv2d, X.to(target), W.to(target))
    assert plan.backend == "torch"
    assert "PyTorch" in str(plan) and reason in str(plan)


def test_a_plan_mentions_rounding_and_emptiness():
    assert "float32 and rounded" in str(convpool.plan(convpool.conv2d, X.half(), W.half()))
    assert "nothing to compute" in str(convpool.plan(convpool.conv2d, X[:0], W))


def test_other_functions_have_no_plan():
    with pytest.raises(TypeError, match="convpool's functions or layers"):
        convpool.plan(torch.nn.functional.conv2d, X, W)
