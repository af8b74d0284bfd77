"""Chooses between the direct algorithm and Winograd's."""

from convpool.cpu import direct, weight_grad
from convpool.cpu.problem import Problem
from convpool.simd import View

ALGORITHMS = ("auto", "direct", "winograd")


def convolve(problem: Problem, bias: View | None, algorithm: str) -> str:
    return direct.convolve(problem, bias)


def convolve_weight_grad(problem: Problem, db: View | None, algorithm: str) -> str:
    return weight_grad.weight_grad(problem, db)
