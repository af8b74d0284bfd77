"""Where new pixels lie among the old ones."""

from typing import NamedTuple


class Grid(NamedTuple):
    """The corner of new pixel n is at `start + n * step` old pixels. Each pair is x and y."""

    step: tuple[float, float] = (1, 1)
    start: tuple[float, float] = (0, 0)
