"""`python without_a_name.py INTERNALS NAME...` imports and uses convpool once without each name."""

import importlib.util
import multiprocessing
import sys

import llvmlite.binding  # noqa: F401  (once here, and not in every child)
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F


def results(f, x, w):
    def network(x):
        return f.max_pool2d(f.conv2d(x, w), 2).square().sum()

    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(network(forward_ad.make_dual(x, x.sin()))).tangent
    return tangent, torch.autograd.grad(network(x), (x, w)), torch.vmap(network)(x[None])


def check_without(path, x, w, expected):
    """PyTorch itself needs the name, so it comes back once convpool has looked for it."""
    module, _, name = path.rpartition(".")
    spec = importlib.util.spec_from_file_location("convpool.internals", sys.argv[1])
    sys.modules[spec.name] = internals = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(importlib.import_module(module), name)
        spec.loader.exec_module(internals)
    assert not internals.FOUND[path]
    torch.testing.assert_close(results(importlib.import_module("convpool"), x, w), expected)
    print(path, flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.dont_write_bytecode = False  # or every child would compile all of convpool's source
    x, w = (torch.randn(1, 1, n, n, dtype=torch.float64, requires_grad=True) for n in (4, 3))
    expected = results(F, x, w)
    for path in sys.argv[2:]:
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=check_without, args=(path, x, w, expected))
        child.start()
        child.join()
        assert child.exitcode == 0, path
