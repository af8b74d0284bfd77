"""Plain values that describe where windows fall, and the errors for those that do not fit."""

from convpool.geometry.arguments import PADDING_MODES, Padding, Size, slide
from convpool.geometry.axis import AdaptiveAxis, Axis
from convpool.geometry.errors import GeometryError
from convpool.geometry.fitting import (
    POOLING_MODES,
    fit_adaptive,
    fit_convolution,
    fit_pooling,
    fit_transposed,
)
from convpool.geometry.operators import Convolution, Pooling

__all__ = [
    "PADDING_MODES",
    "POOLING_MODES",
    "AdaptiveAxis",
    "Axis",
    "Convolution",
    "GeometryError",
    "Padding",
    "Pooling",
    "Size",
    "fit_adaptive",
    "fit_convolution",
    "fit_pooling",
    "fit_transposed",
    "slide",
]
