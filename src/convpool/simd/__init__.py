"""Vector code from Python. This layer knows nothing of convolution.

Two things are written with it. A *kernel* works on arrays in registers and cache, and is compiled
to machine code (values, control, arrays, kernels). A *program* calls kernels on tiles of larger
arrays; it is recorded once and replayed natively on all threads (views, loops, recorder, runtime).
"""

from convpool.simd.arrays import Array, Lanes
from convpool.simd.control import Variable, cover, loop, when
from convpool.simd.kernels import common_shape, kernel
from convpool.simd.loops import Run, each_alone, only_if, repeat, run, runs, tiles
from convpool.simd.machine import Machine, host
from convpool.simd.recorder import Recorder, recorder
from convpool.simd.runtime import Program
from convpool.simd.values import (
    INT,
    Number,
    Value,
    constant,
    fma,
    intrinsic,
    join,
    like,
    maximum,
    minimum,
    reduce_lanes,
    resize,
    select,
    shuffle,
)
from convpool.simd.views import (
    CACHE_LINE,
    Buffer,
    Moving,
    Position,
    Span,
    Tile,
    View,
    dense,
    extremes,
    round_up,
)

__all__ = [
    "CACHE_LINE",
    "INT",
    "Array",
    "Buffer",
    "Lanes",
    "Machine",
    "Moving",
    "Number",
    "Position",
    "Program",
    "Recorder",
    "Run",
    "Span",
    "Tile",
    "Value",
    "Variable",
    "View",
    "common_shape",
    "constant",
    "cover",
    "dense",
    "each_alone",
    "extremes",
    "fma",
    "host",
    "intrinsic",
    "join",
    "kernel",
    "like",
    "loop",
    "maximum",
    "minimum",
    "only_if",
    "recorder",
    "reduce_lanes",
    "repeat",
    "resize",
    "round_up",
    "run",
    "runs",
    "select",
    "shuffle",
    "tiles",
    "when",
]
