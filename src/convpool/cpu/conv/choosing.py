"""Chooses an algorithm and a lane axis for each pass of a convolution, and says why."""

from typing import NamedTuple

from convpool.cpu.conv import cost, direct, weight_grad, winograd
from convpool.cpu.conv.problem import Problem
from convpool.cpu.tiles.elementwise import fill
from convpool.simd import View, recorder, repeat

ALGORITHMS = ("auto", "direct", "winograd")


def convolve(problem: Problem, bias: View | None, algorithm: str) -> str:
    """Record the steps that fill `problem.y`."""
    _check_algorithm(problem, algorithm)
    choice = _choose(problem := problem.simplified(), algorithm, weight_grad=False)
    if choice.winograd:
        winograd.convolve(problem, bias)
    else:
        direct.convolve(problem, bias, choice.lanes)
    return choice.description


def convolve_weight_grad(problem: Problem, db: View | None, algorithm: str) -> str:
    """Record the steps that fill `problem.w` and `db`, where `problem.y` is the gradient."""
    _check_algorithm(problem, algorithm)
    dw, problem = problem.w, problem.simplified()
    if problem.w.size < dw.size:  # the taps that were dropped meet only zeros
        with recorder().beforehand(), repeat([1], parallel=True):
            fill(dw)
    choice = _choose(problem, algorithm, weight_grad=True)
    if choice.winograd:
        winograd.weight_grad(problem, db)
    else:
        weight_grad.weight_grad(problem, db, choice.lanes)
    return choice.description


class Choice(NamedTuple):
    winograd: bool
    lanes: str  # for the direct kernels
    description: str


def _check_algorithm(problem: Problem, algorithm: str) -> None:
    if algorithm == "winograd" and not winograd.applies(problem):
        kernel = "×".join(str(problem.w.shape[axis]) for axis in "ij")
        strides = tuple(max(sweep.stride, sweep.period) for sweep in problem.sweeps.values())
        dilations = tuple(sweep.dilation for sweep in problem.sweeps.values())
        raise ValueError(
            "algorithm='winograd' needs a 3×3 kernel with stride 1 and dilation 1, not a "
            f"{kernel} kernel with stride {strides} and dilation {dilations}; use algorithm='auto'"
        )


def _choose(problem: Problem, algorithm: str, weight_grad: bool) -> Choice:
    cycles = cost.estimates(problem.x, problem.w, problem.y, problem.sweeps, weight_grad)
    lanes = min(cycles, key=cycles.__getitem__)
    if algorithm != "direct" and winograd.applies(problem):
        gain = cycles[lanes] / winograd.cycles(problem, weight_grad)
        # Winograd rounds a little more, so it has to be clearly faster.
        if algorithm == "winograd" or gain > 1.2:
            return Choice(
                True, lanes, f"Winograd F(4×4, 3×3), an estimated {gain:.1f}× the direct speed"
            )
    name = "stencil" if cost.uses_stencil(problem.w, lanes) else "direct product"
    return Choice(False, lanes, f"{name}, {cost.describe(cycles)}")
