"""Filters values of which some count less than others, or not at all."""

from collections.abc import Callable

import numpy as np

Correlate = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (values, kernels)


def is_blur(kernels: np.ndarray) -> bool:
    return bool(kernels.min() >= 0 < kernels.max())


def weighted_blur(
    values: np.ndarray, weights: np.ndarray, kernels: np.ndarray, correlate: Correlate
) -> tuple[np.ndarray, np.ndarray]:
    """The blur in which a cell counts by its weight, and the blurred weights.

    A window without any weight gives 0.
    """
    sums = correlate(values * weights, kernels)
    share = correlate(weights, kernels) / float(kernels.sum(dtype=np.float64))
    return np.divide(sums, share, out=np.zeros_like(sums), where=share > 0), share


def filter_known(
    values: np.ndarray, missing: np.ndarray, kernels: np.ndarray, correlate: Correlate
) -> tuple[np.ndarray, np.ndarray]:
    """The responses inside padded floats, and where they are missing in turn.

    A blur leaves the missing cells out. No other kernel can, since a difference that lacks a term
    is wrong, so its response is missing wherever it would have read one.
    """
    known = np.where(missing, 0, values)
    taps = (kernels != 0).any(axis=0, keepdims=True).astype(np.float32)
    if not is_blur(kernels):
        response, reached = correlate(known, kernels), correlate(missing.astype(np.float32), taps)
        return response, (reached > 0.5) | anchors(missing, kernels)
    response, _ = weighted_blur(known, (~missing).astype(values.dtype), kernels, correlate)
    alone = correlate((~missing).astype(np.float32), taps) < 0.5
    return response, alone | anchors(missing, kernels)


def anchors(padded: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    """The cell of each window that its response takes the place of."""
    _, rows, columns = kernels.shape
    height, width = padded.shape[0] - rows + 1, padded.shape[1] - columns + 1
    return padded[rows // 2 :, columns // 2 :][:height, :width]
