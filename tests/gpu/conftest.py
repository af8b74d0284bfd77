"""These tests run on a GPU where there is one, and otherwise in Triton's interpreter.

The interpreter is chosen when Triton is imported, so they have a process of their own:
`make test-gpu`.
"""

import os
from dataclasses import replace

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import interpreter_builder as builder

    # It would work out an overflow check for each integer operation, and then ignore the result.
    builder.options = replace(builder.options, sanitize_overflow=False)


@pytest.fixture
def device():
    torch.backends.cudnn.allow_tf32 = False
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The names of the kernels that ran. Their outputs and scratch start as NaN."""
    from convpool.gpu import launching

    names, start = [], launching.start

    def noted(kernel, *arguments):
        names.append(kernel.__name__)
        start(kernel, *arguments)

    def poisoned(allocate):
        def fill(self, *arguments, **options):
            tensor = allocate(self, *arguments, **options)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return fill

    monkeypatch.setattr(launching, "start", noted)
    if not torch.cuda.is_available():  # the interpreter takes as long for a tile of any size
        monkeypatch.setattr(launching, "ENOUGH_PROGRAMS", 2)
    for name in "new_empty", "new_empty_strided":
        monkeypatch.setattr(torch.Tensor, name, poisoned(getattr(torch.Tensor, name)))
    return names
