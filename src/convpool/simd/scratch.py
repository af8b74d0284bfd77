"""The memory that programs work in.

Fresh pages cost more than a kernel, so scratch is kept from call to call. It belongs to the
programs of about its size: they share it, and it goes when the last of them does.
"""

import functools
import threading
from weakref import WeakValueDictionary

import numpy as np

PAGE = 4096
# Most programs fit in this, and so find their scratch still in cache. Untouched pages cost nothing.
SMALLEST_KEPT = 8 << 20
LARGEST_KEPT = 1 << 30

Memory = tuple[int, np.ndarray]  # an address on a page's edge, and the array that owns it


def _allocate(size: int) -> Memory:
    owner = np.empty(size + PAGE, np.uint8)
    return -(-owner.ctypes.data // PAGE) * PAGE, owner


class _Kept(threading.local):
    """Each Python thread has its own memory, from its first call on."""

    def __init__(self, size: int) -> None:
        self.size = size

    @functools.cached_property
    def memory(self) -> Memory:
        return _allocate(self.size)


class _Fresh:
    def __init__(self, size: int) -> None:
        self.size = size

    @property
    def memory(self) -> Memory:
        return _allocate(self.size)


_in_use: WeakValueDictionary[int, _Kept] = WeakValueDictionary()


def scratch_for(size: int) -> _Kept | _Fresh:
    """Something for a program to hold on to, whose `memory` has at least `size` bytes."""
    if size > LARGEST_KEPT:
        return _Fresh(size)
    power_of_two = max(1 << (size - 1).bit_length(), SMALLEST_KEPT)
    return _in_use.setdefault(power_of_two, _Kept(power_of_two))
