"""The same mistakes raise the same types of exception as in PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import convpool

X, W = torch.ones(1, 2, 4, 4), torch.ones(2, 2, 2, 2)

MISTAKES = [
    lambda f: f.conv2d(X, torch.ones(2, 2, 5, 2)),
    lambda f: f.conv2d(X, torch.ones(2, 3, 2, 2)),
    lambda f: f.conv2d(X, W[:0]),
    lambda f: f.conv2d(X, W[:, :, :0]),
    lambda f: f.conv2d(X, W[0]),
    lambda f: f.conv2d(X[0, 0], W),
    lambda f: f.conv2d(X[:, :, :0], W, padding=2),
    lambda f: f.conv2d(X, W, torch.ones(3)),
    lambda f: f.conv2d(X, W, torch.ones(2, 1)),
    lambda f: f.conv2d(X, W, torch.ones(2).double()),
    lambda f: f.conv2d(X, W.double()),
    lambda f: f.conv2d(X.bfloat16(), W),
    lambda f: f.conv2d(X.to(torch.uint8), W),
    lambda f: f.conv2d(X.numpy(), W),
    lambda f: f.conv2d(X, None),
    lambda f: f.conv2d(None, W),
    lambda f: f.conv2d(X, W, 1.0),
    lambda f: f.conv2d(X.to_sparse(), W),
    lambda f: f.conv2d(X, W, stride=0),
    lambda f: f.conv2d(X, W, stride=1.0),
    lambda f: f.conv2d(X, W, stride=True),
    lambda f: f.conv2d(X, W, stride=None),
    lambda f: f.conv2d(X, W, stride=[1, 1, 1]),
    lambda f: f.conv2d(X, W, padding=-1),
    lambda f: f.conv2d(X, W, padding="full"),
    lambda f: f.conv2d(X, W, dilation=0),
    lambda f: f.conv2d(X, W, groups=0),
    lambda f: f.conv2d(X, W, groups=2),
    lambda f: f.conv_transpose2d(X, W, output_padding=1),
    lambda f: f.conv_transpose2d(X, W, padding=3),
    lambda f: f.conv_transpose2d(X, W[:1]),
    lambda f: f.conv_transpose2d(X, W, torch.ones(3)),
    lambda f: f.max_pool2d(X, 5),
    lambda f: f.max_pool2d(X, 0),
    lambda f: f.max_pool2d(X, 2, 0),
    lambda f: f.max_pool2d(X, 2, 2, 2),
    lambda f: f.max_pool2d(X, 3, 1, 2, 2),
    lambda f: f.max_pool2d(X, 2.0),
    lambda f: f.max_pool2d(X, 2**40),
    lambda f: f.max_pool2d(X, 2, ceil_mode=1),
    lambda f: f.max_pool2d(X[:, :0], 2),
    lambda f: f.max_pool2d(X[None], 2),
    lambda f: f.avg_pool2d(X[0, 0], 2),
    lambda f: f.avg_pool2d(X, 2, divisor_override=0),
    lambda f: f.avg_pool2d(X, 2, divisor_override=2.0),
    lambda f: f.adaptive_avg_pool2d(X, -1),
    lambda f: f.adaptive_avg_pool2d(X, None),
    lambda f: f.adaptive_avg_pool2d(X, (2,)),
    lambda f: f.adaptive_avg_pool2d(X[0, 0], (2, 2)),
    lambda f: f.adaptive_max_pool2d(X[:, :, :0], 2),
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_exception_types(mistake):
    convpool.conv2d(X, W)  # the plan for stride=1 must not answer for 1.0 or True
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)) as theirs:
        mistake(F)
    with pytest.raises(theirs.type):
        mistake(convpool)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: convpool.conv2d(X, torch.ones(2, 2, 7, 2)),
            r"input \(1, 2, 4, 4\), weight \(2, 2, 7, 2\).*padding=\(2, 0\)",
        ),
        (lambda: convpool.conv2d(X, W, padding_mode="wrap"), "'wrap'.*'circular'"),
        (lambda: convpool.conv2d(X, W, algorithm="fft"), "'fft'.*'direct'"),
        (lambda: convpool.conv2d(X, W, padding=((1, 2, 3), (0, 0))), "one value or two"),
        (lambda: convpool.max_pool2d(X, 2, padding=((0, 2), (0, 0))), "up to 1 fits"),
    ],
)
def test_messages(call, message):
    with pytest.raises(convpool.GeometryError, match=message):
        call()


def test_sizes_may_be_numpy_integers_or_tensors_that_change():
    assert convpool.max_pool2d(X, np.int64(2)).shape == (1, 2, 2, 2)
    size = torch.tensor(2)
    assert convpool.max_pool2d(X, (size, 2)).shape == (1, 2, 2, 2)
    size += 2
    assert convpool.max_pool2d(X, (size, 2)).shape == (1, 2, 1, 2)


@pytest.mark.parametrize("remaining", [0, 8])
def test_a_shrunken_storage_is_refused(remaining):
    w = W.clone()
    convpool.conv2d(X, w)
    w.untyped_storage().resize_(remaining)
    with pytest.raises(RuntimeError, match="does not fit in its storage"):
        convpool.conv2d(X, w)


@pytest.mark.parametrize("padding", [10**7, 2**31 - 1])
def test_an_impossible_allocation_is_an_exception(padding):
    with pytest.raises((RuntimeError, MemoryError)):
        convpool.conv2d(X, W, padding=padding)
