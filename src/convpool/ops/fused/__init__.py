"""Whole networks as single programs: one native call forward, and one backward."""

from convpool.ops.fused.calls import Frozen, Fused

__all__ = ["Frozen", "Fused"]
