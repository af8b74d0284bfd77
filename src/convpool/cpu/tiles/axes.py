"""Small facts about axes that every kernel's launcher needs.

The letters, throughout this package:

    n  image in the batch      c  input channel of a group     h, w  row and column of an image
    g  group                   k  output channel of a group    i, j  row and column of a window
    l  lane of a vector
"""

from collections.abc import Sequence

from convpool.simd import View, common_shape, recorder


def full_width(view: View) -> int:
    """The lanes in one vector of this view's numbers."""
    return recorder().machine.lanes(view.dtype)


def fitting_width(size: int, lanes: int) -> int:
    """The widest vector that fits `size` elements. Powers of two keep the compiles few."""
    return min(lanes, 1 << size.bit_length() - 1)


def even_share(total: int, most: int) -> int:
    """The size that cuts `total` into the fewest pieces of at most `most`, as evenly as can be."""
    return ceil_div(total, ceil_div(total, most))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def simplify(views: Sequence[View]) -> tuple[list[View], str]:
    """Drop axes of size 1, and merge those that follow each other in memory in every view.

    Also returns the remaining axes, outermost first as they lie in the first view.
    """
    shape = common_shape(list(views))
    order = [a for a in shape if a not in views[0].shape] + list(views[0].order)
    axes = [axis for axis in order if shape[axis] > 1]
    views = [view.only("".join(axes)) for view in views]
    kept: list[str] = []
    for inner in axes:
        if kept and all(follows(view, kept[-1], inner) for view in views):
            views = [view.merge(kept[-1], inner) for view in views]
            kept.pop()
        kept.append(inner)
    return views, "".join(kept)


def follows(view: View, outer: str, inner: str) -> bool:
    """Whether two axes can become one, in a view that may broadcast along them."""
    return (outer in view.shape) == (inner in view.shape) and view.can_merge(outer, inner)


def cast_roles(views: Sequence[View], axes: str, roles: str) -> list[View]:
    """Rename the last `axes` to the last `roles`, which a kernel's signature uses.

    Any other axes get capital letters, which no kernel knows, and so become loops around it.
    """
    names = ("ABCDEFGHIJ" + roles)[-len(axes) :] if axes else ""
    return [view.rename(axes, names) for view in views]
