"""What `check` returns."""

import traceback
from dataclasses import dataclass, field
from html import escape
from textwrap import fill, indent
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from convpool.printing import printable
from convpool.teach.checking.calling import Caller, as_tensor
from convpool.teach.checking.trials import Trial, output_gradient

_FAULTS = {
    "raises": "It raises an exception.",
    "nothing": "It gives no result.",
    "mutates": "The argument {} is not what it was before the call.",
    "shape": "The output has the wrong shape.",
    "values": "The output has wrong values.",
    "dtype": "The output is right but for its dtype or precision.",
    "gradient": "The output is right, but the gradient of {} is not.",
}


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The verdict. After a failure, `inputs` holds the smallest arguments found to fail, by name.

    `expected` and `actual` are the two outputs, or the two gradients if the outputs agree.
    """

    name: str
    op: str
    scope: str  # what was tested
    cases: int
    failures: int = 0
    problem: str | None = None
    cause: str | None = None
    clue: str | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    expected: Tensor | None = None
    actual: Tensor | None = None
    error: Exception | None = None
    output_gradient: Tensor | None = None

    @classmethod
    def of_failure(
        cls, caller: Caller, cases: int, failures: int, trial: Trial, cause: Any, clue: Any
    ) -> Self:
        case, style = trial.case, caller.style
        names = {role: parameter.name for role, parameter in caller.parameters.items()}
        inputs = {names[k]: v for k, v in caller.arguments(case, case.problem()).items()}
        problem = _FAULTS[trial.fault].format(names.get(trial.role))
        weights = None
        if trial.fault == "gradient":
            weights = output_gradient(caller.from_batch(case.problem().solve()).shape)
        expected = trial.expected.to(
            case.dtype if style.library == "tensors" else torch.float64, copy=True
        )
        verdict = cases, failures, problem, cause, clue
        evidence = inputs, expected, trial.actual, trial.error, weights
        return cls(caller.name, style.op, style.describe(), *verdict, *evidence)

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            verdict = f"{self.name} passes all {self.cases} cases of {self.op}: {self.scope}."
            return printable(fill(verdict, 88))
        verdict = f"{self.name} fails {self.failures} of {self.cases} cases of {self.op}."
        cause = self.cause and f"Likely cause: {self.cause}"
        lines = [fill(text, 88) for text in (f"{verdict} {self.problem}", cause, self.clue) if text]
        lines += ["", "The smallest failing input:"]
        lines += [_show(name, value) for name, value in self.inputs.items()]
        if self.output_gradient is not None:
            lines.append(_show("the output's gradient", self.output_gradient))
        lines += ["Results:", _show("expected", self.expected)]
        lines.append(_show_error(self.error) if self.error else _show("yours", self.actual))
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        colour = "#2e7d32" if self.ok else "#c62828"
        return (
            f'<pre style="border-left:4px solid {colour};padding:0 1em">{escape(str(self))}</pre>'
        )


def _show(name: str, value: Any) -> str:
    numbers = as_tensor(value) if isinstance(value, Tensor | np.ndarray | list) else None
    if numbers is None:
        return f"  {name} = {value!r}"
    digits = 12 if numbers.dtype == torch.float64 else 6
    cells = np.vectorize(lambda number: f"{number:.{digits}g}", otypes=[object])
    texts = np.asarray(cells(numbers.real.double().numpy()), dtype=object)
    width = max(map(len, texts.flat), default=0)
    grid = np.array2string(texts, 200, formatter={"object": lambda text: f"{text:>{width}}"})
    kind = str(numbers.dtype).removeprefix("torch.")
    return f"  {name}, {kind} of shape {tuple(numbers.shape)}:\n{indent(grid, '    ')}"


def _show_error(error: Exception) -> str:
    """The exception, under the line of the learner's function that led to it."""
    frames = traceback.extract_tb(error.__traceback__)[2:]
    own = [frame for frame in frames if frame.filename == frames[0].filename and frame.line]
    place = f"\n    at line {own[-1].lineno}: {own[-1].line}" if own else ""
    return f"  yours raises {type(error).__name__}: {error}{place}"
