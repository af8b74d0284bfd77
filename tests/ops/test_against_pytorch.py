"""Generated calls, whose values, gradients and memory formats must be PyTorch's."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ops.oracle import CALLS, channels_last, check, example, leaves
from torch.nn import functional as F

import convpool

LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": channels_last,
    "transposed": lambda t: t.mT.contiguous().mT,
    "sliced": lambda t: t.repeat_interleave(2, -1).repeat_interleave(2, 0)[1::2, ..., 1::2],
    "cropped channels_last": lambda t: channels_last(F.pad(t, (1, 1, 1, 1)))[..., 1:-1, 1:-1],
    "expanded": lambda t: t[:1, :, :1].expand_as(t),
}
layouts = st.sampled_from(list(LAYOUTS))
dtypes = st.sampled_from([torch.float32, torch.float64])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def images(draw):
    shape = draw(st.integers(1, 3)), draw(st.integers(1, 10)), *draw(pairs(1, 19))
    return LAYOUTS[draw(layouts)](torch.randn(shape, dtype=draw(dtypes)))


@st.composite
def convolutions(draw, transposed):
    groups, (inputs, outputs) = draw(st.integers(1, 3)), draw(pairs(1, 9))
    dtype = draw(dtypes)
    x = torch.randn(draw(st.integers(1, 3)), groups * inputs, *draw(pairs(1, 19)), dtype=dtype)
    depths = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    w = torch.randn(*depths, *draw(pairs(1, 4)), dtype=dtype)
    tensors = [LAYOUTS[draw(layouts)](x), LAYOUTS[draw(layouts)](w)]
    if draw(st.booleans()):
        tensors.append(torch.randn(groups * outputs * 2, dtype=dtype)[::2])
    options = {"stride": draw(pairs(1, 3)), "padding": draw(pairs(0, 4)), "groups": groups}
    options["dilation"] = draw(pairs(1, 3))
    if transposed:
        limits = map(max, options["stride"], options["dilation"])
        options["output_padding"] = tuple(draw(st.integers(0, limit - 1)) for limit in limits)
    return tensors, options


def compare(name, tensors, **options):
    """The same result as PyTorch's function, or the same type of error."""
    ours, theirs = getattr(convpool, name), getattr(F, name)
    try:
        theirs(*(t.double().contiguous() for t in tensors), **options)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            ours(*tensors, **options)
        assume(False)
    return check(lambda *t: ours(*t, **options), lambda *t: theirs(*t, **options), *tensors)


def assert_same_format(ours, theirs):
    for memory_format in (torch.contiguous_format, torch.channels_last):
        expected = theirs.is_contiguous(memory_format=memory_format)
        assert ours.is_contiguous(memory_format=memory_format) == expected


@settings(max_examples=30)
@given(convolutions(transposed=False))
def test_conv2d(case):
    tensors, options = case
    y = compare("conv2d", tensors, **options)
    if y.dtype == torch.float32:
        assert_same_format(y, F.conv2d(*tensors, **options))


@settings(max_examples=25)
@given(convolutions(transposed=True))
def test_conv_transpose2d(case):
    tensors, options = case
    compare("conv_transpose2d", tensors, **options)


@settings(max_examples=30)
@given(images(), pairs(1, 4), pairs(1, 3), pairs(0, 1), pairs(1, 2), st.booleans())
def test_max_pool2d(x, kernel_size, stride, padding, dilation, ceil_mode):
    options = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    options |= {"dilation": dilation, "ceil_mode": ceil_mode}
    # A window with nothing but padding makes PyTorch's backward pass write out of bounds.
    assume(all(size >= gap for size, gap in zip(x.shape[2:], dilation, strict=True)))
    y = compare("max_pool2d", [x], **options)
    expected, indices = F.max_pool2d(x, **options, return_indices=True)
    assert_same_format(y, expected)
    assert torch.equal(convpool.max_pool2d(x, **options, return_indices=True)[1], indices)


@settings(max_examples=30)
@given(
    images(),
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 1),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 3, -2]),
)
def test_avg_pool2d(x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor):
    options = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    options |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    y = compare("avg_pool2d", [x], **options, divisor_override=divisor)
    assert_same_format(y, F.avg_pool2d(x, **options))


@pytest.mark.parametrize("name", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
@settings(max_examples=15)
@given(
    x=images(),
    size=st.integers(1, 8) | st.tuples(st.none() | st.integers(1, 22), st.integers(1, 8)),
)
def test_adaptive_pools(name, x, size):
    y = compare(name, [x], output_size=size)
    assert_same_format(y, getattr(F, name)(x, size))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_input_and_upstream_gradient(name, layout):
    ours, theirs, (x, *rest) = example(name, torch.float32)
    tensors = leaves([LAYOUTS[layout](x), *rest])
    y, expected = ours(*tensors), theirs(*tensors)
    assert_same_format(y, expected)
    upstream = LAYOUTS[layout](torch.randn(y.shape))
    torch.testing.assert_close(
        torch.autograd.grad(y, tensors, upstream), torch.autograd.grad(expected, tensors, upstream)
    )


@pytest.mark.parametrize("name", CALLS)
def test_unbatched(name):
    ours, theirs, (x, *rest) = example(name)
    for image in (x[0], channels_last(x)[0]):
        assert check(ours, theirs, image, *rest).is_contiguous()


@pytest.mark.parametrize("name", CALLS)
def test_a_batch_of_zero_gives_an_empty_output_and_zero_gradients(name):
    ours, theirs, (x, *rest) = example(name)
    assert check(ours, theirs, x[:0], *rest).numel() == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda f: f.conv2d(torch.ones(1, 0, 4, 4), torch.ones(3, 0, 2, 2)),
        lambda f: f.conv2d(torch.ones(0, 2, 0, 4), torch.ones(3, 2, 2, 2), padding=2),
        lambda f: f.adaptive_avg_pool2d(torch.ones(2, 3, 4, 4), 0),
        lambda f: f.adaptive_max_pool2d(torch.ones(2, 3, 4, 4), (2, 0)),
        lambda f: f.adaptive_avg_pool2d(torch.ones(2, 0, 4, 4), 2),
        lambda f: f.adaptive_avg_pool2d(torch.ones(2, 2, 3, 4, 4), 1),
        lambda f: f.max_pool2d(torch.ones(1, 4, 4), [2], (), [0]),
        lambda f: f.max_pool2d(torch.ones(1, 4, 4), 5, 2, ceil_mode=True),
        lambda f: f.avg_pool2d(torch.ones(1, 4, 6), torch.Size([4, 6])),
        lambda f: f.max_pool2d(torch.arange(16).view(1, 4, 4), 2),
    ],
)
def test_oddities(call):
    torch.testing.assert_close(call(convpool), call(F))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_float32_rounded_once(name, dtype):
    ours, _, tensors = example(name, dtype)
    half, single = leaves(tensors), leaves(t.float() for t in tensors)
    y, expected = ours(*half), ours(*single)
    upstream = torch.randn_like(y)
    got = [y, *torch.autograd.grad(y, half, upstream)]
    wanted = [expected, *torch.autograd.grad(expected, single, upstream.float())]
    torch.testing.assert_close(got, [t.to(dtype) for t in wanted], rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
def test_no_pytorch_kernel_runs(name):
    ours, _, tensors = example(name, torch.float32)
    with torch.profiler.profile() as profile:
        ours(*leaves(tensors)).sum().backward()
    called = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert "aten::sum" in called
    assert not [op for op in called for word in ("conv", "pool", "mm", "col", "fold") if word in op]
