"""A whole network as one program forward and one backward.

`fusion` groups the layers into `steps`, which read and write the values of a `frame`. `blocks`
takes a few images through several small layers at once. `plans` records it all.
"""

from convpool.cpu.network.plans import NetworkPlan

__all__ = ["NetworkPlan"]
