"""Plain values that describe where windows fall, and the errors for those that do not fit."""

from convpool.geometry.axis import AdaptiveAxis, Axis
from convpool.geometry.operators import Convolution, Pooling

__all__ = ["AdaptiveAxis", "Axis", "Convolution", "Pooling"]
