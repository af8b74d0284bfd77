"""Choosing which levels of images of over 8 bits become black and white.

Such images seldom fill their type's range, and often hold values that are no measurement.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

SAMPLE_SIZE = 1024  # pixels from each image
PERCENTILES = 0.1, 99.9
# Beyond the percentiles, as a share of the span between them. It holds the tails of ordinary data,
# and keeps what is clipped apart from what is not.
MARGIN = 0.25
MOST_FILL_VALUES = 4
FAR = 8  # spans. A level that far off would leave all others under 30 of the 256 greys.


@dataclass(frozen=True)
class Sample:
    """Some of an image's levels, and its two extremes."""

    levels: np.ndarray
    lowest: float
    highest: float

    @classmethod
    def of(cls, pixels: np.ndarray, full: int) -> Self:
        """Levels are shares of `full`, so that images of different types compare."""
        levels = pixels.ravel()
        if len(levels) > SAMPLE_SIZE:  # at random, because a stride could follow one column
            levels = np.random.default_rng(0).choice(levels, SAMPLE_SIZE)
        return cls(
            levels / np.float64(full), float(pixels.min()) / full, float(pixels.max()) / full
        )


def black_and_white(samples: Sequence[Sample]) -> tuple[float, float]:
    """Return the lowest and the highest level, unless they lie far from the usual ones."""
    extremes = np.array([(sample.lowest, sample.highest) for sample in samples]).ravel()
    levels = np.concatenate([sample.levels for sample in samples])
    low, high = np.percentile(levels, PERCENTILES, method="nearest")
    usual = _without_fill_values(np.unique(levels.clip(low, high)))
    if len(usual) == 1:  # a flat background, so the rare pixels are all that there is to see
        usual = _without_fill_values(np.union1d(levels, extremes))
    if len(usual) == 1:
        return min(0.0, float(usual[0])), max(1.0, float(usual[0]))
    margin = MARGIN * (usual[-1] - usual[0])
    black, white = max(extremes.min(), usual[0] - margin), min(extremes.max(), usual[-1] + margin)
    return float(black), float(white)


def _without_fill_values(distinct: np.ndarray) -> np.ndarray:
    """Drop the few levels, such as -9999 for "no data", that lie far from all others.

    Percentiles do not catch them, since they may cover most of an image.
    """
    spared = min(MOST_FILL_VALUES, (len(distinct) - 1) // 2)
    # Of all runs of levels that leave out that many, take the narrowest.
    starts, ends = distinct[: spared + 1], distinct[-1 - spared :]
    run = np.argmin(ends - starts)
    reach = FAR * (ends[run] - starts[run])
    return distinct[(starts[run] - reach <= distinct) & (distinct <= ends[run] + reach)]
