"""Testing a learner's own convolution or pooling against ours.

`calling` finds out how the function likes to be called, and `trials` runs it on small `cases`. If
one fails it is shrunk, `causes` looks for a mistake that accounts for every result, often one of
the known `slips`, and `report` tells it all.
"""

import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch

from convpool.geometry.arguments import one_of
from convpool.teach.checking.calling import PARAMETERS, find_caller
from convpool.teach.checking.cases import make_cases
from convpool.teach.checking.causes import find_cause, find_clue
from convpool.teach.checking.report import Report
from convpool.teach.checking.trials import attempt, shrink

__all__ = ["Report", "check"]


def check(function: Callable[..., Any], op: str = "conv2d") -> Report:
    """Test your own `function` on values and gradients, and say what is likely wrong with it.

    `op` is "conv2d", "corr2d", "pool2d", "max_pool2d" or "avg_pool2d". The function takes that
    operator's leading arguments, such as (x, weight, bias, stride, padding), or some of them.

    >>> from torch.nn.functional import conv2d
    >>> report = check(lambda x, weight: conv2d(x, weight.flip(2, 3)))
    >>> report.ok, report.cause[:21]
    (False, 'The kernel is flipped')
    """
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"check takes a function, not {type(function).__name__}")
    one_of("op", op, tuple(PARAMETERS))
    with (
        redirect_stdout(io.StringIO()),  # a `print` left in a loop would bury the report
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
    ):
        return _examine(function, op)


def _examine(function: Callable[..., Any], op: str) -> Report:
    caller = find_caller(function, op)
    count = 0
    for cases in make_cases(caller.style):
        trials = [attempt(caller, case) for case in cases]
        count += len(trials)
        if failures := [trial for trial in trials if trial.fault]:
            # Wrong numbers teach more than an exception does.
            first = min(failures, key=lambda trial: (trial.fault == "raises", trial.case.cost))
            smallest = shrink(caller, first)
            cause = find_cause(caller, smallest, [smallest, *trials])
            clue = None if cause else find_clue(caller, failures)
            return Report.of_failure(caller, count, len(failures), smallest, cause, clue)
    return Report(caller.name, op, caller.style.describe(), count)
