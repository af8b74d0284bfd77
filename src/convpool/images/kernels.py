"""Filter kernels, by name or as numbers. Each is an array of (1 or 2, rows, columns).

Two kernels are the x and y parts of a gradient, whose magnitude is wanted.
"""

import math
import numbers
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

LONGEST_SIDE = 2047

FIXED = {
    # The centre against its neighbours: zero where the image is flat, large at an edge.
    "laplacian": [[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]],
    "laplacian4": [[0, -1, 0], [-1, 4, -1], [0, -1, 0]],
    "sharpen": [[0, -1, 0], [-1, 5, -1], [0, -1, 0]],
    "emboss": [[-2, -1, 0], [-1, 1, 1], [0, 1, 2]],
}


def _gradient(*smoothing: int) -> np.ndarray:
    """A difference along one axis, smoothed along the other."""
    x = np.outer(smoothing, [-1, 0, 1])
    return np.stack([x, x.T])


GRADIENTS = {
    "sobel": _gradient(1, 2, 1),
    "prewitt": _gradient(1, 1, 1),
    "scharr": _gradient(3, 10, 3),
    "roberts": np.array([[[1, 0], [0, -1]], [[0, 1], [-1, 0]]]),  # along the two diagonals
}
BELLS = ("gaussian", "log")
SIZED = (*BELLS, "box")
NAMES = (*FIXED, *GRADIENTS, *SIZED)


def make_kernels(
    kernel: str | ArrayLike, size: int | None = None, sigma: float | None = None
) -> np.ndarray:
    if isinstance(kernel, str):
        return _named(_spelled(kernel), size, sigma)
    if size is not None or sigma is not None:
        raise ValueError(f"size and sigma are for {', '.join(SIZED)}, not for a kernel of numbers")
    array = np.ma.filled(kernel, 0)  # a masked weight is left out
    if array.dtype.kind not in "biuf":
        raise TypeError(f"a kernel is a name or real numbers, not {array.dtype}")
    if array.ndim != 2 or array.size == 0:
        advice = ": kernel[None] is a row, and kernel[:, None] a column" * (array.ndim == 1)
        raise ValueError(f"a kernel has rows and columns, not the shape {array.shape}{advice}")
    if max(array.shape) > LONGEST_SIDE:
        raise ValueError(f"a kernel's sides are at most {LONGEST_SIDE}, not {array.shape}")
    return array[None]


def make_chain(
    kernels: list[str | np.ndarray], size: int | None, sigma: float | None
) -> list[np.ndarray]:
    """`size` and `sigma` go to the kernels that take them. If none does, the first says so."""
    names = [_spelled(kernel) if isinstance(kernel, str) else "" for kernel in kernels]

    def share(value: Any, takers: tuple[str, ...]) -> list[Any]:
        unwanted = set(takers).isdisjoint(names)
        return [value if unwanted or name in takers else None for name in names]

    return list(map(make_kernels, kernels, share(size, SIZED), share(sigma, BELLS)))


def _spelled(name: str) -> str:
    return name.strip().lower().replace("_", "-")


@lru_cache(32, typed=True)
def _named(name: str, size: int | None, sigma: float | None) -> np.ndarray:
    family, _, axis = name.partition("-")
    if family not in NAMES or axis not in (("", "x", "y") if family in GRADIENTS else ("",)):
        raise ValueError(
            f"there is no kernel called {name!r}; choose from {', '.join(NAMES)}, "
            "or one axis of a gradient, such as sobel-x"
        )
    if size is not None and not (isinstance(size, numbers.Integral) and 0 < size <= LONGEST_SIDE):
        raise ValueError(f"size is a whole number from 1 to {LONGEST_SIDE}, not {size!r}")
    if family in BELLS:
        return _gaussian(size, sigma, laplacian=family == "log")[None]
    if sigma is not None or (size is not None and family != "box"):
        raise ValueError(f"{family} takes no {'size' if sigma is None else 'sigma'}")
    if family == "box":
        side = size or 3
        return np.full((1, side, side), 1 / side**2)
    if family in FIXED:
        return np.array([FIXED[family]])
    return GRADIENTS[family]["xy".index(axis), None] if axis else GRADIENTS[family]


def _gaussian(size: int | None, sigma: float | None, laplacian: bool) -> np.ndarray:
    if sigma is None:
        sigma = 1.0 if size is None else 0.15 * size + 0.35  # OpenCV's rule
    if not 0.01 <= sigma <= LONGEST_SIDE // 8:
        raise ValueError(f"sigma is from 0.01 to {LONGEST_SIDE // 8} pixels, not {sigma}")
    size = size or 2 * math.floor(4 * sigma + 0.5) + 1  # out to four sigmas, as in SciPy
    if size % 2 == 0:
        raise ValueError(f"a Gaussian needs a middle pixel, so its size must be odd, not {size}")
    squares = ((np.arange(size) - size // 2) / sigma) ** 2
    bell = np.exp(-squares / 2)
    bell /= bell.sum()
    if not laplacian:
        return np.outer(bell, bell)
    # A whole bell's variance is 1 in these units. Cut off and sampled it is not, and only its own
    # makes the weights add up to 0, so that a flat image has no curvature.
    curvature = bell * (squares - bell @ squares) / sigma**2
    return np.outer(curvature, bell) + np.outer(bell, curvature)
