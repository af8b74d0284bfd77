from functools import partial

import numpy as np
import pytest
import scipy.signal
import torch
from torch.nn import functional as F

import convpool
from convpool import check

K = torch.tensor([[0.0, 1.0], [2.0, 3.0]])
IMAGE = torch.arange(9.0).view(3, 3)
STRIDE = 1


def loops(x, weight, bias, stride, padding, slip=""):
    x = F.pad(x, (padding,) * 4)
    kernels, channels, kh, kw = weight.shape
    rows, columns = (x.shape[2] - kh) // stride + 1, (x.shape[3] - kw) // stride + 1
    if slip == "short":
        rows, columns = rows - 1, columns - 1
    if slip == "swapped":
        rows, columns = columns, rows
    y = torch.zeros(len(x), kernels, rows, columns, dtype=None if slip == "dtype" else x.dtype)
    step = 1 if slip == "unmoved" else stride
    for i, j, c in np.ndindex(rows, columns, channels):
        window = x[:, None, c, i * step : i * step + kh, j * step : j * step + kw]
        y[:, :, i, j] += (window * weight[:, c]).sum((2, 3)) + (bias if slip == "bias" else 0)
    return y if slip == "bias" else y + bias[:, None, None]


def unfolded(x, w, b=None, padding=(0, 0), stride=(1, 1)):
    (ph, _), (sh, _) = padding, stride
    y = w.flatten(1) @ F.unfold(x, w.shape[2:], padding=padding, stride=stride)
    y = y.unflatten(2, ((x.shape[2] + 2 * ph - w.shape[2]) // sh + 1, -1))
    return y if b is None else y + b.view(-1, 1, 1)


def corr2d(X, K):
    h, w = K.shape
    Y = X.new_zeros(X.shape[0] - h + 1, X.shape[1] - w + 1)
    for i, j in np.ndindex(*Y.shape):
        print(i, j)
        Y[i, j] = (X[i : i + h, j : j + w] * K).sum()
    return Y


def pool2d(X, pool_size, mode="max"):
    h, w = pool_size
    Y = X.new_zeros(X.shape[0] - h + 1, X.shape[1] - w + 1)
    for i, j in np.ndindex(*Y.shape):
        window = X[i : i + h, j : j + w]
        Y[i, j] = {"max": window.max, "mean": window.mean}[mode]()
    return Y


def in_numpy(image, kernel, stride=1, pad=0):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, pad), kernel.shape)
    return np.einsum("ijkl,kl->ij", windows[::stride, ::stride], kernel)


def in_lists(x, k):
    def cell(i, j):
        return sum(x[i + a][j + b] * tap for a, row in enumerate(k) for b, tap in enumerate(row))

    return [
        [cell(i, j) for j in range(len(x[0]) - len(k[0]) + 1)] for i in range(len(x) - len(k) + 1)
    ]


def tiles(x, k):
    return x.unfold(2, k, k).unfold(3, k, k).amax((4, 5))


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (loops, "conv2d"),
        (unfolded, "conv2d"),
        (F.conv2d, "conv2d"),
        (convpool.conv2d, "conv2d"),
        (corr2d, "corr2d"),
        (convpool.corr2d, "corr2d"),
        (lambda X, K: sum(corr2d(x, k) for x, k in zip(X, K, strict=True)), "corr2d"),
        (lambda X, K: torch.stack([corr2d(x, K) for x in X]), "corr2d"),
        (in_numpy, "corr2d"),
        (in_lists, "corr2d"),
        (lambda x, k: scipy.signal.fftconvolve(x, k[::-1, ::-1], "valid"), "corr2d"),
        (pool2d, "pool2d"),
        (convpool.pool2d, "pool2d"),
        (tiles, "max_pool2d"),
        (F.max_pool2d, "max_pool2d"),
        (convpool.max_pool2d, "max_pool2d"),
        (F.avg_pool2d, "avg_pool2d"),
        (lambda x, size: pool2d(x, size, "mean"), "avg_pool2d"),
    ],
)
def test_right_functions_pass(function, op, capsys):
    state = torch.get_rng_state()
    with torch.no_grad():
        report = check(function, op)
    assert report.ok and report.cases > 15 and "passes" in str(report), report
    assert not capsys.readouterr().out and torch.equal(torch.get_rng_state(), state)


def reads_a_global(X, kernel):
    return corr2d(X, K)


def mutates(x, weight):
    y = F.conv2d(x, weight)
    x.zero_()
    return y


def zero_padded(x, k, s, p):
    return F.max_pool2d(F.pad(x, (p,) * 4), k, s)


WRONG = [
    ("kernel is flipped.", "conv2d", lambda x, w, b, s, p: F.conv2d(x, w.flip(2, 3), b, s, p)),
    ("kernel is flipped.", "corr2d", lambda x, k: scipy.signal.convolve2d(x, k, "valid")),
    ("swapped in the kernel", "corr2d", lambda x, k: corr2d(x, k.T)),
    (
        "swapped in the padding",
        "conv2d",
        lambda x, w, p: F.conv2d(F.pad(x, [p[0]] * 2 + [p[1]] * 2), w),
    ),
    ("Height and width are swapped", "conv2d", partial(loops, slip="swapped")),
    ("stride is ignored:", "conv2d", lambda x, w, b, s, p: F.conv2d(x, w, b, 1, p)),
    ("stride is ignored in placing", "conv2d", partial(loops, slip="unmoved")),
    ("padding is ignored", "conv2d", lambda x, w, b, s, p: F.conv2d(x, w, b, s)),
    ("bias is ignored. The stride is ignored", "conv2d", lambda x, w, b, s: F.conv2d(x, w)),
    ("once for each input channel", "conv2d", partial(loops, slip="bias")),
    ("off by one", "conv2d", partial(loops, slip="short")),
    ("off by one", "max_pool2d", lambda x, k, s: F.max_pool2d(x, k, s, ceil_mode=True)),
    ("dtype is lost", "conv2d", partial(loops, slip="dtype")),
    ("float64 goes in, and float32", "corr2d", lambda x, k: corr2d(x, k).float()),
    ("and int64 comes out", "corr2d", lambda x, k: corr2d(x, k).long()),
    ("float32's precision", "corr2d", lambda x, k: corr2d(x, k).float().to(x.dtype)),
    ("global variable K in place of its argument kernel", "corr2d", reads_a_global),
    ("argument x, and the global variable K", "corr2d", lambda x, k: corr2d(IMAGE, K)),
    ("global variable STRIDE", "conv2d", lambda x, w, stride: F.conv2d(x, w, None, STRIDE)),
    ("cut: none reaches w,", "conv2d", lambda x, w: F.conv2d(x, w.detach())),
    ("through NumPy", "corr2d", lambda x, k: torch.from_numpy(in_numpy(x.numpy(), k.numpy()))),
    ("changes its argument x", "conv2d", mutates),
    ("`return` missing", "corr2d", lambda x, k: None),
    ("Pad with -inf", "max_pool2d", zero_padded),
    ("starts from 0", "max_pool2d", lambda x, k, s, p: F.max_pool2d(x, k, s, p).relu()),
    ("maximum where the average", "pool2d", lambda x, size, mode: pool2d(x, size)),
    ("leaves the padding out", "avg_pool2d", partial(F.avg_pool2d, count_include_pad=False)),
]


@pytest.mark.parametrize(("cause", "op", "function"), WRONG, ids=[row[0] for row in WRONG])
def test_the_cause_is_named(cause, op, function):
    report = check(function, op)
    assert not report.ok and cause in (report.cause or ""), report
    assert "smallest failing input" in report._repr_html_()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y + 1,
        lambda y: y * 1.001,
        lambda y: y.abs(),
        lambda y: y.flip(3),
        lambda y: y * torch.nan,
        lambda y: y.sum(),
        lambda y: y * 0,
        lambda y: 2 * y - y.detach(),
        lambda y: y[5],
    ],
)
def test_no_cause_is_made_up(spoil):
    report = check(lambda x, w, b, s, p: spoil(F.conv2d(x, w, b, s, p)))
    assert not report.ok and report.cause is None and str(report), report


def test_the_failing_input_is_small_and_real():
    def flipped(x, weight, bias, stride, padding):
        return F.conv2d(x, weight.flip(2, 3), bias, stride, padding)

    report = check(flipped)
    assert report.inputs["x"].numel() <= 2
    assert torch.equal(flipped(**report.inputs), report.actual)
    assert torch.equal(F.conv2d(*report.inputs.values()), report.expected)


def test_an_exception_is_shown_with_its_line():
    def one_at_a_time(x, weight):
        if len(x) > 1:
            raise NotImplementedError("<later>")
        return F.conv2d(x, weight)

    report = check(one_at_a_time)
    assert isinstance(report.error, NotImplementedError) and len(report.inputs["x"]) == 2
    assert 'raise NotImplementedError("<later>")' in str(report)
    assert "one example in the batch" in report.clue and "<later>" not in report._repr_html_()


def test_bad_arguments():
    with pytest.raises(ValueError, match="unknown op 'conv'"):
        check(loops, "conv")
    with pytest.raises(TypeError, match="takes a function"):
        check(K)
    with pytest.raises(TypeError, match="at least the first two"):
        check(lambda x: x)
