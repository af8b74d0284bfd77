"""What a file says about its pixels, and a result should inherit."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from convpool.imagefiles.georeference import Georeference
from convpool.imagefiles.grid import Grid

INCH, CENTIMETRE = 2, 3  # as TIFF numbers them; 1 is no unit


class Resolution(NamedTuple):
    """Pixels to a unit. ImageJ names its unit elsewhere."""

    x: float
    y: float
    unit: int = INCH

    @property
    def dpi(self) -> tuple[float, float] | None:
        units = {INCH: 1, CENTIMETRE: 2.54}.get(self.unit)
        return (self.x * units, self.y * units) if units else None


@dataclass(frozen=True, eq=False)
class Stack:
    """Pages that lie along axes such as time, depth and channel. Each refers to the same stack."""

    axes: str  # a letter each, slowest first: "ZC" for a file that is ZCYX
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Storage:
    """How a TIFF held the pixels."""

    photometric: str | None = None  # what the leading bands are: "rgb", "minisblack"...
    planar: bool = False
    tile: tuple[int, int] | None = None
    compressed: bool = True


@dataclass(frozen=True, eq=False)
class Metadata:
    profile: bytes | None = None  # ICC
    exif: dict[int, Any] = field(default_factory=dict)
    resolution: Resolution | None = None
    delay: float | None = None  # milliseconds that a frame of an animation shows
    plays: int = 0  # how often an animation runs, with 0 for ever
    maximum: int | None = None  # the white of a PGM or PPM
    storage: Storage = Storage()
    stack: Stack | None = None
    imagej: dict[str, Any] | None = None  # units, spacing, labels and so on, by ImageJ's names
    ome: dict[str, Any] | None = None  # the same by OME's
    georeference: Georeference | None = None
    nodata: float | None = None  # the value that marks a cell without a measurement

    def on(self, grid: Grid) -> "Metadata":
        """The calibration of pixels that were resized or cropped to `grid`."""
        (x, y), resolution = grid.step, self.resolution
        if resolution:
            resolution = Resolution(resolution.x / x, resolution.y / y, resolution.unit)
        imagej, ome = (dict(each) if each else each for each in (self.imagej, self.ome))
        for axis, step, start in zip("xy", grid.step, grid.start, strict=True):
            if imagej and (name := f"{axis}origin") in imagej:  # in pixels
                imagej[name] = (imagej[name] - start) / step
            if ome and (name := f"PhysicalSize{axis.upper()}") in ome:
                ome[name] = float(ome[name]) * step
        place = self.georeference and self.georeference.on(grid)
        return replace(self, resolution=resolution, imagej=imagej, ome=ome, georeference=place)
