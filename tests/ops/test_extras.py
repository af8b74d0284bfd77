"""What PyTorch lacks, on our kernels and in the form that other devices and exporters get."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ops.oracle import channels_last, check, numpy_pad
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import convpool
from convpool.geometry import PADDING_MODES


def on_pytorch():
    """While operations are being counted, convpool's functions run PyTorch's operators."""
    return FlopCounterMode(display=False)


def check_both(ours, theirs, *tensors):
    def stock(*given):
        with on_pytorch():
            return ours(*given)

    check(stock, theirs, *tensors)
    return check(ours, theirs, *tensors)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def same(sizes, spans, strides):
    totals = [
        max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    ]
    return tuple((total // 2, total - total // 2) for total in totals)


def spans(kernel, dilation):
    return [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]


@pytest.mark.parametrize("mode", PADDING_MODES)
@settings(max_examples=8)
@given(
    size=pairs(1, 7),
    kernel=pairs(1, 3),
    stride=pairs(1, 3),
    dilation=pairs(1, 2),
    padding=st.just("same") | st.tuples(pairs(0, 9), pairs(0, 9)),
    layout=st.sampled_from([torch.clone, channels_last]),
)
def test_padding_modes(mode, size, kernel, stride, dilation, padding, layout):
    sides = same(size, spans(kernel, dilation), stride) if padding == "same" else padding
    assume(all(size[i] + sum(sides[i]) >= spans(kernel, dilation)[i] for i in range(2)))
    check_both(
        lambda x, w, b: convpool.conv2d(x, w, b, stride, padding, dilation, padding_mode=mode),
        lambda x, w, b: F.conv2d(numpy_pad(x, sides, mode).contiguous(), w, b, stride, 0, dilation),
        layout(torch.randn(2, 2, *size, dtype=torch.float64)),
        torch.randn(3, 2, *kernel, dtype=torch.float64),
        torch.randn(3, dtype=torch.float64),
    )


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (4, 2), (1, 3)])
def test_transposed_same_padding_undoes_the_shape_of_same_padding(kernel, stride):
    def input_gradient(y, w, b):
        x = torch.zeros(2, 3, 4 * stride, 5 * stride, dtype=y.dtype, requires_grad=True)
        padded = numpy_pad(x, same(x.shape[2:], [kernel] * 2, [stride] * 2), "zeros")
        (dx,) = torch.autograd.grad(F.conv2d(padded, w, None, stride), x, y, create_graph=True)
        return dx + b[:, None, None]

    check_both(
        lambda y, w, b: convpool.conv_transpose2d(y, w, b, stride, "same"),
        input_gradient,
        torch.randn(2, 2, 4, 5),
        torch.randn(2, 3, kernel, kernel),
        torch.randn(3),
    )


def test_transposed_uneven_padding_crops():
    check_both(
        lambda x, w: convpool.conv_transpose2d(x, w, None, 2, ((0, 2), (3, 0)), 1),
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 0, 1)[..., :-2, 3:],
        torch.randn(2, 2, 4, 5),
        torch.randn(2, 3, 3, 3),
    )


@settings(max_examples=12)
@given(
    pairs(5, 11),
    pairs(1, 3),
    pairs(1, 2),
    st.just("same") | st.tuples(pairs(0, 2), pairs(0, 2)),
    st.booleans(),
)
def test_pooling(size, stride, dilation, padding, count_include_pad):
    sides = same(size, spans((3, 3), dilation), stride) if padding == "same" else padding

    def windows(x, value):
        padded = F.pad(x, (*sides[1], *sides[0]), value=value)
        for dim in (2, 3):
            padded = padded.unfold(dim, 2 * dilation[dim - 2] + 1, stride[dim - 2])
        return padded[..., :: dilation[0], :: dilation[1]].flatten(-2)

    x = torch.randn(2, 3, *size)
    check_both(
        lambda x: convpool.avg_pool2d(
            x, 3, stride, padding, False, count_include_pad, dilation=dilation
        ),
        lambda x: (
            windows(x, 0).sum(-1) / windows(torch.ones_like(x), int(count_include_pad)).sum(-1)
        ),
        x,
    )
    check_both(
        lambda x: convpool.max_pool2d(x, 3, stride, padding, dilation),
        lambda x: windows(x, -math.inf).amax(-1),
        x,
    )


@pytest.mark.parametrize("fill", [torch.randn, lambda *shape: torch.full(shape, -math.inf)])
def test_both_forms_agree_on_indices_and_ceil_mode(fill):
    def pools(x):
        padding = ((1, 0), (2, 1))
        maxima = convpool.max_pool2d(x, 3, 2, padding, (1, 2), True, True)
        return *maxima, convpool.avg_pool2d(x, 3, 2, padding, True), convpool.pool2d(x, 2, "min")

    x = fill(2, 3, 7, 9)
    with on_pytorch():
        stock = pools(x)
    torch.testing.assert_close(pools(x), stock)


def test_padding_modes_make_no_padded_tensor():
    x, w = torch.randn(1, 2, 30, 30), torch.randn(2, 2, 3, 3)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = convpool.conv2d(x, w, stride=4, padding=1, padding_mode="reflect")
    assert max(event.cpu_memory_usage for event in profile.events()) < x.nbytes
    torch.testing.assert_close(y, F.conv2d(F.pad(x, (1,) * 4, "reflect"), w, stride=4))


def test_algorithms_agree():
    x, w = torch.randn(1, 16, 12, 12), torch.randn(16, 16, 3, 3)
    for algorithm in ("direct", "winograd"):
        check(lambda x, w, a=algorithm: convpool.conv2d(x, w, algorithm=a), F.conv2d, x, w)
    with pytest.raises(ValueError, match=r"(?i)winograd"):
        convpool.conv2d(x, w[..., :2], stride=3, algorithm="winograd")
