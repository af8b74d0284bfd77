"""The CPU's parity checks, against PyTorch in float64, on the Triton kernels."""

from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from ops.oracle import CALLS, channels_last, check, leaves, row
from ops.test_against_pytorch import LAYOUTS, convolutions, images, pairs
from torch.nn import functional as F

import convpool
from convpool.gpu import launching
from convpool.ops.launch import launcher

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
few = settings(max_examples=12, suppress_health_check=list(HealthCheck))


def moved(tensor):
    """On the device, with the same strides, which `to` keeps only for dense tensors."""
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.as_strided([reach + 1], [1]).to(DEVICE)
    return memory.as_strided(tensor.shape, tensor.stride())


class Triton:
    """convpool's functions, on these kernels."""

    def __getattr__(self, name):
        return partial(getattr(convpool, name), algorithm="triton")


ours = Triton()


def compare(name, tensors, **options):
    tensors = list(map(moved, tensors))
    function, theirs = (partial(getattr(library, name), **options) for library in (ours, F))
    try:
        theirs(*(t.double().cpu().contiguous() for t in tensors))
    except RuntimeError:
        assume(False)
    assert convpool.plan(function, *tensors).backend == "convpool"
    return check(function, theirs, *tensors)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@few
@given(data=st.data())
def test_convolutions(name, data):
    tensors, options = data.draw(convolutions(transposed=name != "conv2d"))
    compare(name, tensors, **options)


@few
@given(images(), pairs(1, 4), pairs(1, 3), pairs(0, 1), pairs(1, 2), st.booleans())
def test_max_pool2d(x, kernel_size, stride, padding, dilation, ceil_mode):
    options = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    options |= {"dilation": dilation, "ceil_mode": ceil_mode}
    assume(all(size >= gap for size, gap in zip(x.shape[2:], dilation, strict=True)))
    compare("max_pool2d", [x], **options)
    _, indices = ours.max_pool2d(moved(x), **options, return_indices=True)
    assert torch.equal(indices.cpu(), F.max_pool2d(x, **options, return_indices=True)[1])


@few
@given(
    images(),
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 1),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, -2]),
)
def test_avg_pool2d(x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor):
    options = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    options |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    compare("avg_pool2d", [x], **options, divisor_override=divisor)


@pytest.mark.parametrize("name", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
@pytest.mark.parametrize("size", [1, (4, 5), (13, 23)])
def test_adaptive_pools(name, size):
    compare(name, [torch.randn(2, 3, 19, 10)], output_size=size)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((1, 1, 70, 90), (1, 1, 3, 3), {"padding": 1}),
        ((3, 6, 14, 14), (20, 6, 2, 3), {}),
        ((2, 40, 9, 9), (40, 1, 5, 5), {"padding": 2, "groups": 40}),
        ((2, 12, 11, 9), (8, 3, 3, 1), {"stride": 2, "groups": 4}),
    ],
    ids=["filter", "thin", "depthwise", "grouped"],
)
def test_each_family_over_several_tiles(launches, layout, image, weight, options):
    tensors = [LAYOUTS[layout](torch.randn(shape)) for shape in (image, weight)]
    y = compare("conv2d", [*tensors, torch.randn(weight[0])], **options)
    assert y.stride() == convpool.conv2d(*tensors, **options).stride()
    assert set(launches) == {"convolve", "weight_sums", "add_shares"}


@pytest.fixture
def replanned():
    for cache in (caches := (launcher, convpool.ops.dispatch._shortcut)):
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("name", CALLS)
def test_with_64_bit_offsets_and_few_programs(monkeypatch, replanned, name):
    monkeypatch.setattr(launching, "LONGEST_NARROW", 0)
    monkeypatch.setattr(launching, "ENOUGH_PROGRAMS", 1)
    call, (image, *others) = CALLS[name]
    tensors = [torch.randn(shape, device=DEVICE) for shape in [(25, *image[1:]), *others]]
    assert "int64" in convpool.plan(partial(call, ours), *tensors).kernels["forward"]
    check(partial(call, ours), partial(call, F), *tensors)


def test_offsets_past_two_to_the_31():
    shape, strides = (2, 2, 3, 4), (2**30 + 7, 2**30, 4, 1)
    x = torch.empty_strided(shape, strides, device=DEVICE)  # 8 GiB, of which four pages are touched
    x.copy_(torch.randn(shape))
    w = torch.randn(2, 2, 2, 2, device=DEVICE)
    torch.testing.assert_close(ours.conv2d(x, w).double(), F.conv2d(x.double(), w.double()))


def test_float32_is_not_tf32():
    x = torch.full((1, 16, 16, 16), 1 + 2**-20, device=DEVICE)
    w = torch.eye(16, device=DEVICE)[..., None, None]
    assert torch.equal(ours.conv2d(x, w), x)


def test_the_extras_match_the_cpu():
    x, w = torch.randn(2, 2, 7, 8), torch.randn(3, 2, 3, 2)
    for call in [
        lambda f, x, w: f.conv2d(x, w, stride=2, padding="same"),
        lambda f, x, w: f.conv2d(x[0], w, padding=((3, 0), (0, 1))),
        lambda f, x, w: f.avg_pool2d(x, 3, 2, ((2, 0), (1, 1)), True, False, dilation=2) * w.sum(),
        lambda f, x, w: f.max_pool2d(x, (2, 17), 1, "same") * w.sum(),
    ]:
        check(partial(call, ours), partial(call, convpool), x.to(DEVICE), w.to(DEVICE))


def test_nans_and_ties():
    nan, inf = torch.nan, torch.inf
    [x] = leaves([row(1, nan, -inf, -inf, 4, 4).to(DEVICE)])
    y, indices = ours.max_pool2d(x, (1, 2), return_indices=True)
    assert indices.flatten().tolist() == [1, 2, 4]
    torch.testing.assert_close(y.cpu(), row(nan, -inf, 4), equal_nan=True)
    ours.max_pool2d(x, (1, 2)).sum().backward()
    assert x.grad.flatten().tolist() == [0, 1, 1, 0, 1, 0]
    spread = ours.conv2d(row(1, nan, 2, 3, 4).to(DEVICE), row(1, 1).to(DEVICE))
    assert spread.isnan().flatten().tolist() == [True, True, False, False]


@pytest.mark.parametrize("name", ["conv2d", "max_pool2d", "avg_pool2d"])
def test_second_derivatives_and_vmap(name):
    call, shapes = CALLS[name]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]

    def curvature(library, *tensors):
        [slope] = torch.autograd.grad(
            call(library, *tensors).square().sum(), tensors[0], create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), tensors)

    moved_tensors = [t.to(DEVICE) for t in tensors]
    expected = curvature(F, *leaves(tensors))
    torch.testing.assert_close(
        curvature(ours, *leaves(moved_tensors)), expected, check_device=False
    )
    x, *rest = moved_tensors
    mapped = torch.vmap(lambda x: call(ours, x, *rest))(torch.stack([x, x]))
    torch.testing.assert_close(mapped[1].cpu(), call(F, *tensors))


def test_half_precision_and_empty_batches():
    x, w = (
        channels_last(torch.randn(2, 3, 6, 6, device=DEVICE)),
        torch.randn(4, 3, 3, 3, device=DEVICE),
    )
    x, w = x.bfloat16(), w.bfloat16()
    assert torch.equal(ours.conv2d(x, w), ours.conv2d(x.float(), w.float()).bfloat16())
    assert ours.conv2d(x[:0], w).shape == (0, 4, 4, 4)


def test_a_shrunken_storage_is_refused():
    x = torch.randn(1, 1, 8, 8, device=DEVICE)
    x.untyped_storage().resize_(16)
    with pytest.raises(RuntimeError, match="resized"):
        ours.max_pool2d(x, 2)


@pytest.mark.skipif(DEVICE == "cpu", reason="streams need a GPU")
def test_kernels_follow_the_current_stream():
    x, stream = torch.zeros(1, 1, 64, 64, device=DEVICE), torch.cuda.Stream()
    ours.avg_pool2d(x, 2)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        assert ours.avg_pool2d(x.add_(1), 2).min().item() == 1
