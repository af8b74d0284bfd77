"""From a user's model to fused programs: `accelerate`, `freeze` and the `torch.compile` backend.

The user holds a twin (`twins`) or a `snapshot`. At each call a `runner` chooses how to run the
module: by a capture whose guards hold, by a new one from `dynamo`, or else in Python, with a
runner for each submodule. `lowering` makes a captured graph into fused programs.
"""

from convpool.capture.acceleration import accelerate
from convpool.capture.captures import CaptureError
from convpool.capture.report import describe
from convpool.capture.snapshot import Snapshot, freeze

__all__ = ["CaptureError", "Snapshot", "accelerate", "describe", "freeze"]
