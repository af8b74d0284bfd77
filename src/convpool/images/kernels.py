"""Filter kernels by name."""

import numpy as np

KERNELS = {
    # The centre against its eight neighbours: zero where the image is flat, large at an edge.
    "laplacian": [
        [-1, -1, -1],
        [-1, 8, -1],
        [-1, -1, -1],
    ],
}


def named_kernel(name: str) -> np.ndarray:
    if (rows := KERNELS.get(name.strip().lower())) is None:
        raise ValueError(f"there is no kernel called {name!r}; choose from {', '.join(KERNELS)}")
    return np.array(rows, dtype=np.float64)
