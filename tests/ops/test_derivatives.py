"""Higher derivatives, forward mode and torch.func."""

import pytest
import torch
from ops.oracle import CALLS, channels_last, example, leaves
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convpool

every_operator = pytest.mark.parametrize("name", CALLS)


@every_operator
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_first_and_second_derivatives(name, layout):
    ours, _, (x, *rest) = example(name)
    tensors = leaves([layout(x), *rest])
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(
        ours, tensors, check_forward_ad=True, check_batched_forward_grad=True, **checks
    )
    assert gradgradcheck(ours, tensors, check_fwd_over_rev=True, **checks)


@pytest.mark.parametrize("mode", ["reflect", "circular"])
def test_second_derivatives_through_padding_modes(mode):
    def convolve(x, w):
        return convpool.conv2d(x, w, stride=2, padding=((3, 0), (1, 2)), padding_mode=mode)

    tensors = leaves([torch.randn(1, 2, 3, 4).double(), torch.randn(2, 2, 3, 2).double()])
    assert gradgradcheck(convolve, tensors, check_fwd_over_rev=True, fast_mode=True)


def loss(operator):
    return lambda *tensors: operator(*tensors).sin().sum()


TRANSFORMS = {
    "grad": lambda f, which: func.grad(loss(f), which),
    "jacrev": lambda f, which: func.jacrev(f, which),
    "jacfwd": lambda f, which: func.jacfwd(f, which),
    "hessian": lambda f, which: func.hessian(loss(f), which),
    "forward over forward": lambda f, which: func.jacfwd(func.jacfwd(loss(f), which), which),
    "reverse over forward": lambda f, which: func.jacrev(func.jacfwd(loss(f), which), which),
    "functionalize": lambda f, which: func.functionalize(func.grad(loss(f), which)),
}


@every_operator
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(name, transform):
    ours, theirs, tensors = example(name)
    which, transformed = tuple(range(len(tensors))), TRANSFORMS[transform]
    assert_close(transformed(ours, which)(*tensors), transformed(theirs, which)(*tensors))


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("dims", [(0, None, None), (None, 2, None), (None, None, 1), (4, 0, 0)])
def test_vmap_of_values_and_gradients(name, dims):
    ours, theirs, tensors = example(name)
    stacked = [
        t if dim is None else torch.stack([t, t.flip(0), 2 * t], dim)
        for t, dim in zip(tensors, dims, strict=True)
    ]
    for transform in (lambda f: f, lambda f: func.grad(loss(f), (0, 1, 2))):
        expected = func.vmap(transform(theirs), dims)(*stacked)
        assert_close(func.vmap(transform(ours), dims)(*stacked), expected)


@every_operator
def test_per_sample_gradients(name):
    ours, theirs, tensors = example(name)
    dims, which = (0, None, None)[: len(tensors)], tuple(range(len(tensors)))
    expected = func.vmap(func.grad(loss(theirs), which), dims)(*tensors)
    assert_close(func.vmap(func.grad(loss(ours), which), dims)(*tensors), expected)


@every_operator
def test_vmap_over_the_backward_pass_of_an_ordinary_call(name):
    ours, theirs, tensors = example(name)
    tensors = leaves(tensors)
    upstreams = torch.randn(3, *theirs(*tensors).shape, dtype=torch.float64)

    def rows(y):
        return func.vmap(lambda dy: torch.autograd.grad(y, tensors, dy))(upstreams)

    assert_close(rows(ours(*tensors)), rows(theirs(*tensors)))


@every_operator
def test_changing_a_saved_tensor_raises(name):
    ours, _, tensors = example(name)
    for changed in range(min(2, len(tensors))):
        given = [tensor.clone() for tensor in leaves(tensors)]
        y = ours(*given)
        given[changed].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_a_global_average_saves_nothing():
    x = torch.randn(1, 2, 2, 2, requires_grad=True)
    copy = x.clone()
    y = convpool.adaptive_avg_pool2d(copy, 1)
    copy.add_(1)
    y.sum().backward()
    assert (x.grad == 0.25).all()


@every_operator
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f, *t: f(*t).relu_(),
        lambda f, x, *t: f(x[0], *t).relu_(),
        lambda f, *t: checkpoint(f, *t, use_reentrant=False),
        lambda f, *t: checkpoint(f, *t, use_reentrant=True),
    ],
)
def test_outputs_changed_in_place_and_checkpointing(name, wrap):
    ours, theirs, tensors = example(name)
    mine, others = leaves(tensors), leaves(tensors)
    wrap(ours, *mine).sin().sum().backward()
    wrap(theirs, *others).sin().sum().backward()
    assert_close([t.grad for t in mine], [t.grad for t in others])


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(name, wanted):
    ours, theirs, tensors = example(name)
    tensor = tensors[wanted].requires_grad_()
    assert_close(*(torch.autograd.grad(loss(f)(*tensors), tensor) for f in (ours, theirs)))
