"""Where a GeoTIFF lies on the Earth."""

from dataclasses import dataclass

import numpy as np

from convpool.imagefiles.grid import Grid

SCALE, TIEPOINTS, MATRIX, CAMERA, KEYS = 33550, 33922, 34264, 50844, 34735
# Each tag's type, in the letters of `struct`. 42112 is GDAL's: units, scales and names of bands.
TAG_TYPES = {
    **dict.fromkeys((SCALE, TIEPOINTS, MATRIX, CAMERA, 34736), "d"),
    **{KEYS: "H", 34737: "s", 42112: "s"},
}
PIXEL_IS_POINT = (1025, 0, 1, 2)  # the key that counts from a pixel's centre, not its corner


@dataclass(frozen=True, eq=False)
class Georeference:
    tags: dict[int, np.ndarray | bytes]

    def on(self, grid: Grid) -> "Georeference":
        """The tags that keep the picture in its place, once its pixels are those of `grid`."""
        numbers = {code: np.array(tag) for code, tag in self.tags.items() if TAG_TYPES[code] != "s"}
        step, corner = np.array(grid.step), np.array(grid.start)
        centre = corner + (step - 1) / 2
        keys = map(tuple, numbers.get(KEYS, np.empty(0)).reshape(-1, 4))
        start = centre if PIXEL_IS_POINT in keys else corner
        points = numbers.get(TIEPOINTS, np.empty(0)).reshape(-1, 6)  # column, row, 0, x, y, z
        if SCALE in numbers:
            shift = start + points[:, :2] * (step - 1)
            points[:, 3:5] += shift * numbers[SCALE][:2] * (1, -1)  # rows run south
            numbers[SCALE][:2] *= step
        else:
            points[:, :2] = (points[:, :2] - start) / step
        if MATRIX in numbers:
            matrix = numbers[MATRIX].reshape(4, 4)
            matrix[:, 3] += matrix[:, :2] @ start
            matrix[:, :2] *= step
        if CAMERA in numbers:  # a satellite's, with an offset and a scale for rows and columns
            numbers[CAMERA][[3, 2]] = (numbers[CAMERA][[3, 2]] - centre) / step
            numbers[CAMERA][[8, 7]] /= step
        return Georeference({**self.tags, **numbers})
