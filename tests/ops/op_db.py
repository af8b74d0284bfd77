"""Run PyTorch's own samples and error inputs on convpool's functions.

Importing them changes PyTorch's global settings, so this is a script with a process of its own.
With an argument N, it takes only every Nth sample of max pooling.
"""

import re
import sys
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db

import convpool

NAMES = ["conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d"]
NAMES += ["adaptive_avg_pool2d", "adaptive_max_pool2d"]
# These two messages of PyTorch's describe its own workings.
UNMATCHED = ("internal error", "Trying to create tensor")


def first(result):
    return result[0] if isinstance(result, tuple) else result


def check_sample(ours, theirs, sample):
    arguments = sample.input, *sample.args
    result, expected = ours(*arguments, **sample.kwargs), theirs(*arguments, **sample.kwargs)
    torch.testing.assert_close(result, expected)
    tensors = [t for t in arguments if isinstance(t, torch.Tensor)]
    upstream = torch.randn_like(first(expected))
    grads = [torch.autograd.grad(first(y), tensors, upstream) for y in (result, expected)]
    torch.testing.assert_close(*grads)


def check_error(ours, error):
    sample = error.sample_input
    try:
        ours(sample.input, *sample.args, **sample.kwargs)
    except error.error_type as raised:
        assert error.error_regex.startswith(UNMATCHED) or re.search(
            error.error_regex, str(raised)
        ), raised
    else:
        raise AssertionError(f"no error for {sample}")


def main(every):
    for info in op_db:
        name = info.name.removeprefix("nn.functional.")
        if name not in NAMES:
            continue
        ours, theirs = getattr(convpool, name), getattr(torch.nn.functional, name)
        samples = info.sample_inputs("cpu", torch.float64, requires_grad=True)
        # Max pooling has a full product of its options: well over a thousand samples.
        samples = list(islice(samples, 0, None, every if name == "max_pool2d" else 1))
        for sample in samples:
            check_sample(ours, theirs, sample)
        errors = list(info.error_inputs("cpu")) if info.error_inputs_func else []
        for error in errors:
            check_error(ours, error)
        print(name, len(samples), len(errors))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1)
