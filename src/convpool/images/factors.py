"""Cheaper forms of a kernel: columns times rows, or small integers over a power of two."""

import numpy as np


def factorise(kernel: np.ndarray, most_terms: int, precision: np.dtype) -> tuple[np.ndarray, ...]:
    """`columns` and `rows` such that kernel = columns.T @ rows, or nothing if that takes too many.

    This is Gaussian elimination about the largest entry, which unlike an SVD can stop early. What
    it leaves out is as small as rounding.
    """
    rest, columns, rows = kernel.copy(), list[np.ndarray](), list[np.ndarray]()
    negligible = 2 * np.finfo(precision).eps * np.abs(kernel).sum()
    while len(rows) < most_terms and rest.any():
        i, j = np.unravel_index(np.abs(rest).argmax(), rest.shape)
        column = rest[:, j] / rest[i, j]
        # With columns that add up to 1 or less, the first pass cannot overflow.
        scale = 2 ** np.ceil(np.log2(np.abs(column).sum()))
        columns.append(column / scale)
        rows.append(rest[i] * scale)
        rest -= np.outer(columns[-1], rows[-1])
        if np.abs(rest).sum() <= negligible:
            return np.array(columns, precision), np.array(rows, precision)
    return ()


def fixed_point(kernel: np.ndarray) -> tuple[np.ndarray, int] | None:
    """Integers and a shift with kernel = integers / 2 ** shift, if sums of bytes then fit int16."""
    for shift in range(8):
        scaled = kernel * 2**shift
        if 255 * np.abs(scaled).sum() + 2**shift < 2**15 and (scaled == np.rint(scaled)).all():
            return scaled.astype(np.int16), shift
    return None
