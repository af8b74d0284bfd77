import numpy as np
import pytest
import torch
from ops.oracle import check
from torch.nn import functional as F

import convpool
from convpool import corr2d, pool2d

IMAGE = np.arange(12).reshape(3, 4)


@pytest.mark.parametrize(
    "array",
    [
        IMAGE.astype(np.uint8),
        IMAGE.astype(np.uint16),
        IMAGE.astype(">u2"),
        IMAGE[::-1, ::-1],
        np.asfortranarray(IMAGE),
        np.broadcast_to(IMAGE[0], (3, 4)),
        IMAGE > 4,
    ],
)
def test_integer_arrays_of_any_layout_become_float32(array):
    y = corr2d(array, [[100, -1]])
    wide = array.astype(np.int64)
    assert y.dtype == torch.float32
    assert y.tolist() == (100 * wide[:, :-1] - wide[:, 1:]).tolist()


def test_lists_take_the_precision_of_the_tensors():
    assert corr2d(torch.ones(1, 1, dtype=torch.float64), [[0.1]]).item() == 0.1
    assert corr2d([[1.5]], [[2.0]]).dtype == torch.float32
    assert corr2d(torch.ones(1, 1), np.ones((1, 1))).dtype == torch.float64


def test_a_plane_kernel_filters_every_plane():
    def planes(x, kernel, bias):
        return F.conv2d(x.view(12, 1, 5, 6), kernel[None, None], bias[None]).view(2, 3, 2, 4, 4)

    check(corr2d, planes, torch.randn(2, 3, 2, 5, 6), torch.randn(2, 3), torch.randn(()))


def test_a_deep_kernel_takes_a_batch():
    check(
        corr2d,
        lambda x, k: F.conv2d(x, k[None])[:, 0],
        torch.randn(2, 3, 5, 6),
        torch.randn(3, 2, 2),
    )


def test_a_list_of_tensors_stays_differentiable():
    kernel = torch.zeros(2, 2, requires_grad=True)
    corr2d(torch.ones(1, 2, 2), [kernel]).sum().backward()
    assert kernel.grad.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("shape", [(5, 6), (2, 5, 6), (2, 3, 5, 6), (2, 1, 2, 5, 6)])
def test_min_pooling(shape):
    def negated(x):
        return -F.max_pool2d(-x.view(-1, 5, 6), 3, 2, 1).view(*shape[:-2], 3, 3)

    check(lambda x: pool2d(x, 3, "min", 2, 1), negated, torch.randn(shape))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: corr2d(IMAGE, np.ones((5, 2))),
            r"x \(3, 4\), kernel \(5, 2\).*at most 3×4.*padding=\(1, 0\)",
        ),
        (
            lambda: corr2d(np.ones((2, 3, 3)), np.ones((3, 2, 2))),
            r"\(2, 3, 3\).*have 3 channels, but got 2",
        ),
        (lambda: corr2d(IMAGE, [[1]], stride=0), r"\(3, 4\).*stride should be greater than zero"),
        (lambda: corr2d(IMAGE, [1, 2]), r"kernel \(2,\).*\(kh, kw\)"),
        (lambda: corr2d(IMAGE, [[1]], bias=[1, 2]), "bias to be 1-dimensional with 1 elements"),
        (lambda: pool2d(IMAGE, 2, "median"), r"\(3, 4\).*'median'.*'max', 'min', 'avg'"),
        (lambda: pool2d(IMAGE, 4), r"\(3, 4\).*covers 4×4"),
        (lambda: pool2d([1, 2, 3], 2), "a height and a width"),
    ],
)
def test_errors_show_the_shapes_and_what_would_fit(call, message):
    with pytest.raises(convpool.GeometryError, match=message):
        call()


def test_text_is_not_a_number():
    with pytest.raises(TypeError, match="expected numbers"):
        corr2d([["a"]], [[1]])
