"""Comparing an operator with an independent one in float64: values and gradients."""

import mmap
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

import convpool

NUMPY_MODES = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}

# One call of each operator, written once for convpool and torch.nn.functional alike.
CALLS = {
    "conv2d": (
        lambda f, x, w, b: f.conv2d(x, w, b, 2, 1, 1, 2),
        [(2, 4, 5, 4), (4, 2, 3, 2), (4,)],
    ),
    "conv_transpose2d": (
        lambda f, x, w, b: f.conv_transpose2d(x, w, b, 2, 1, 1, 2),
        [(2, 4, 3, 2), (4, 1, 3, 2), (2,)],
    ),
    "max_pool2d": (lambda f, x: f.max_pool2d(x, 3, 2, 1), [(2, 2, 5, 4)]),
    "avg_pool2d": (lambda f, x: f.avg_pool2d(x, 3, 2, 1, True, False), [(2, 2, 5, 4)]),
    "adaptive_avg_pool2d": (lambda f, x: f.adaptive_avg_pool2d(x, (3, 2)), [(2, 2, 5, 4)]),
    "adaptive_max_pool2d": (lambda f, x: f.adaptive_max_pool2d(x, (3, 2)), [(2, 2, 5, 4)]),
}


def example(name, dtype=torch.float64):
    """Our operator, PyTorch's, and random tensors for them."""
    call, shapes = CALLS[name]
    tensors = [torch.randn(shape, dtype=dtype) for shape in shapes]
    return (lambda *t: call(convpool, *t)), (lambda *t: call(F, *t)), tensors


def leaves(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def check(ours, theirs, *tensors):
    """Compare outputs, and gradients under a random upstream gradient. Returns our output."""
    given = leaves(tensors)
    # A new tensor has the plainest strides, which PyTorch's backward passes need to be safe.
    exact = leaves(torch.empty(t.shape, dtype=torch.float64).copy_(t) for t in tensors)
    y, expected = ours(*given), theirs(*exact)
    upstream = torch.randn_like(y)
    grads = torch.autograd.grad(y, given, upstream)
    expected_grads = torch.autograd.grad(expected, exact, upstream.double().cpu().contiguous())
    with torch.no_grad():
        untracked = ours(*tensors)
    tolerance = 1e-12 if y.dtype == torch.float64 else 1e-5
    for got, want in zip(
        [y, untracked, *grads], [expected, expected, *expected_grads], strict=True
    ):
        scale = max(
            1.0, want.detach().nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
        )
        assert got.dtype == tensors[0].dtype
        torch.testing.assert_close(
            got.double().cpu(), want, rtol=0, atol=tolerance * scale, equal_nan=True
        )
    return y


def numpy_pad(x, padding, mode):
    """numpy.pad, applied to the numbers of the cells so that gradients flow."""
    (top, bottom), (left, right) = padding
    if mode == "zeros":
        return F.pad(x, (left, right, top, bottom))
    cells = np.arange(x.shape[-2] * x.shape[-1]).reshape(x.shape[-2:])
    return x.flatten(-2)[..., torch.from_numpy(np.pad(cells, padding, NUMPY_MODES[mode]))]


def row(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, 1, -1)


def channels_last(tensor):
    return tensor.to(memory_format=torch.channels_last)


def resident_megabytes():
    """On Linux. Not `ru_maxrss`, which starts at the peak of the parent process."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * mmap.PAGESIZE / 2**20


def in_new_process(function, *arguments):
    """Call a test module's function in a Python process of its own. Returns what it prints."""
    paths = str(Path(__file__).parents[1]), function.__code__.co_filename
    program = "import runpy, sys; sys.path.insert(0, {!r}); runpy.run_path({!r})".format(*paths)
    return run_python("-c", f"{program}[{function.__name__!r}](*{arguments!r})")


def run_python(*arguments):
    """The output of a Python process of its own, which must succeed."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
