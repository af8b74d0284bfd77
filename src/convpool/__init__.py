"""2-D convolution and pooling for PyTorch, written in Python and compiled to vector code."""

from convpool import models, nn, reference
from convpool.capture import CaptureError, accelerate, describe, freeze
from convpool.geometry import GeometryError
from convpool.images import filter2d
from convpool.ops import (
    adaptive_avg_pool2d,
    adaptive_max_pool2d,
    avg_pool2d,
    conv2d,
    conv_transpose2d,
    corr2d,
    max_pool2d,
    plan,
    pool2d,
)
from convpool.teach.checking import check
from convpool.teach.explanation import explain
from convpool.teach.summarizing import summary

__all__ = [
    "CaptureError",
    "GeometryError",
    "accelerate",
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "avg_pool2d",
    "check",
    "conv2d",
    "conv_transpose2d",
    "corr2d",
    "describe",
    "explain",
    "filter2d",
    "freeze",
    "max_pool2d",
    "models",
    "nn",
    "plan",
    "pool2d",
    "reference",
    "summary",
]
