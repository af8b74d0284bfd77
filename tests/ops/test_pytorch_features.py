"""Autocast, inference mode, meta tensors, subclasses, modes and other unusual tensors."""

import pytest
import torch
from ops.oracle import CALLS, check, example, leaves
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import convpool

every_operator = pytest.mark.parametrize("name", CALLS)


@every_operator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(name, dtype):
    ours, theirs, tensors = example(name, torch.float32)
    tensors = leaves(tensors)
    with torch.autocast("cpu", dtype):
        y, expected = ours(*tensors), theirs(*tensors)
        assert ours(*(t.double() for t in tensors)).dtype == torch.float64
    assert y.dtype == expected.dtype
    assert torch.equal(y, ours(*(t.to(y.dtype) for t in tensors)))
    assert all(grad.dtype == torch.float32 for grad in torch.autograd.grad(y.sum(), tensors))


@every_operator
def test_inference_mode(name):
    ours, theirs, tensors = example(name)
    with torch.inference_mode():
        y = ours(*leaves(tensors))
    assert y.is_inference() and not y.requires_grad
    assert not ours(*tensors).is_inference()
    assert_close(y, theirs(*tensors))


def test_a_large_plan_made_in_inference_mode_serves_ordinary_calls():
    x = torch.ones(1, 1, 1024, 1024)
    with torch.inference_mode():
        convpool.avg_pool2d(x, 1)
    assert not convpool.avg_pool2d(x, 1).is_inference()


@every_operator
def test_meta_and_fake_tensors(name):
    ours, theirs, tensors = example(name)
    shape = theirs(*tensors).shape
    y = ours(*(t.to("meta") for t in tensors))
    assert y.is_meta and y.shape == shape
    with FakeTensorMode() as mode:
        assert ours(*map(mode.from_tensor, tensors)).shape == shape


@every_operator
def test_a_default_device_does_not_move_the_output(name):
    ours, theirs, tensors = example(name)
    with torch.device("meta"):
        y = ours(*tensors)
    assert_close(y, theirs(*tensors))


@every_operator
def test_lazily_negated_and_zero_tensors(name):
    ours, theirs, (x, *rest) = example(name)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert_close(ours(negated, *rest), theirs(-x, *rest))
    zeros = torch._efficientzerotensor(x.shape, dtype=x.dtype)
    assert_close(ours(zeros, *rest), theirs(torch.zeros_like(x), *rest))


class Labelled(torch.Tensor):
    pass


@every_operator
def test_a_plain_subclass_runs_on_our_kernels_and_keeps_its_type(name):
    ours, theirs, tensors = example(name)
    x, *rest = tensors = leaves(tensors)
    y = ours(x.as_subclass(Labelled), *rest)
    assert type(y) is Labelled
    assert convpool.plan(ours, x.as_subclass(Labelled), *rest).backend == "convpool"
    expected = torch.autograd.grad(theirs(*tensors).sin().sum(), tensors)
    assert_close(torch.autograd.grad(y.sin().sum(), tensors), expected)


def test_a_subclass_that_redefines_conv2d_is_obeyed():
    class Scaled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result * 2 if func is F.conv2d else result

    x, w = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 3, 3)
    y = convpool.conv2d(x, w.as_subclass(Scaled))
    assert_close(y.as_subclass(torch.Tensor), 2 * F.conv2d(x, w))
    assert convpool.plan(convpool.conv2d, x, w.as_subclass(Scaled)).backend == "torch"


@every_operator
def test_a_dispatch_mode_sees_our_operators(name):
    ours, theirs, tensors = example(name)

    def gradients(operator, *given):
        return torch.autograd.grad(operator(*given).sin().sum(), given)

    graph = make_fx(lambda *given: gradients(ours, *given))(*leaves(tensors))
    assert "torch.ops.convpool" in graph.code
    assert "convolution" not in graph.code and "pool2d" not in graph.code
    assert_close(graph(*tensors), gradients(theirs, *leaves(tensors)))


def test_a_graph_traced_without_gradients_can_be_differentiated():
    ours, theirs, tensors = example("max_pool2d")
    check(make_fx(ours)(*tensors), theirs, *tensors)


def test_flops_are_counted():
    with FlopCounterMode(display=False) as counter:
        convpool.conv2d(torch.ones(1, 2, 4, 4), torch.ones(5, 2, 3, 3))
    assert counter.get_total_flops() == 2 * (5 * 2 * 2) * (2 * 3 * 3)


def test_complex_numbers_go_to_pytorch():
    x, w = torch.randn(1, 2, 4, 4, dtype=torch.cfloat), torch.randn(2, 2, 3, 3, dtype=torch.cfloat)
    assert_close(convpool.conv2d(x, w, padding=((1, 1), (1, 1))), F.conv2d(x, w, padding=1))
