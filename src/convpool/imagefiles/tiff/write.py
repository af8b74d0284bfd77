"""Writes pages as a TIFF of the kind that they came from: plain, ImageJ, OME or GeoTIFF."""

import io
import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

import numpy as np
from PIL.ExifTags import Base
from tifffile import OmeXmlError, TiffWriter, imagej_metadata_tag

from convpool.imagefiles import exif
from convpool.imagefiles.georeference import TAG_TYPES
from convpool.imagefiles.metadata import Metadata, Stack
from convpool.imagefiles.page import Page, are_alike
from convpool.imagefiles.tiff import directories
from convpool.imagefiles.tiff.tags import NODATA

CLASSIC_BYTES = 3 * 2**30  # 4 GiB, less room for tags and for data that compression enlarges
IMAGEJ_BINARY = ("Info", "Labels", "LUTs", "Properties")  # these have a tag of their own
IMAGEJ_COUNTS = ("images", "channels", "slices", "frames", "hyperstack", "order", "Labels", "LUTs")

Tag = tuple[int, Any, int, Any, bool]  # code, type, count, value, and whether on one page only
Group = tuple[Stack, list[Page]]
Dialect = Literal["plain", "shaped", "imagej", "ome"]  # "shaped" is tifffile's record of axes


def encode_tiff(pages: list[Page], exif_tags: dict[int, Any]) -> bytes:
    """Of `exif_tags`, the nested ones describe the first page. Each page has its own texts."""
    groups, buffer = list(_stacks(pages)), io.BytesIO()
    dialect = _dialect(groups)
    big = sum(p.colour.nbytes + getattr(p.alpha, "nbytes", 0) for p in pages) > CLASSIC_BYTES
    nested = {code: tags for code, tags in exif_tags.items() if isinstance(tags, dict) and not big}
    try:
        with TiffWriter(buffer, bigtiff=big, byteorder="<", ome=dialect == "ome") as writer:
            for number, group in enumerate(groups):
                _write(writer, group, dialect, directories.placeholders({} if number else nested))
    except OmeXmlError as error:
        raise ValueError(f"OME cannot describe it: {error}") from error
    directories.append(buffer, nested)
    return buffer.getvalue()


def _stacks(pages: list[Page]) -> Iterator[Group]:
    """Pages form their stack again if it is complete. Others are written one by one."""
    for stack, group in groupby(pages, lambda page: page.metadata.stack):
        members = list(group)
        if stack and len(members) == math.prod(stack.shape) and are_alike(members):
            yield stack, members
        else:
            yield from ((Stack("", ()), [page]) for page in members)


def _dialect(groups: list[Group]) -> Dialect:
    described = [pages[0].metadata for _, pages in groups]
    if all(each.ome is not None for each in described):
        return "ome"
    if len(groups) == 1 and described[0].imagej is not None:
        return "imagej"
    return "shaped" if any(stack.axes for stack, _ in groups) else "plain"


def _write(writer: TiffWriter, group: Group, dialect: Dialect, pointers: list[Tag]) -> None:
    stack, pages = group
    metadata, (pixels, axes) = pages[0].metadata, _arranged(pages)
    options = _band_options(pages[0]) | _storage_options(pages[0])
    options["metadata"] = None
    tags = [*_tags(metadata), *pointers]
    match dialect:
        case "ome":  # which has no plain sequence, I, but has an axis of unknown meaning, Q
            options["metadata"] = _ome(metadata, stack) | {
                "axes": stack.axes.replace("I", "Q") + axes
            }
        case "imagej":
            imagej = _imagej(metadata, len(pages))
            options["description"] = _imagej_description(imagej)
            tags += imagej_metadata_tag({n: imagej[n] for n in IMAGEJ_BINARY if n in imagej}, "<")
        case "shaped":
            options["metadata"] = {"axes": stack.axes + axes}
        case "plain" if text := metadata.exif.get(Base.ImageDescription):
            options["description"] = _as_bytes(text)
    pixels = pixels.reshape(stack.shape + pixels.shape[1:])
    writer.write(pixels, extratags=tags, software="convpool", **options)


def _arranged(pages: list[Page]) -> tuple[np.ndarray, str]:
    """The pages in one array, and the axes of each."""
    pixels = np.stack([page.bands() for page in pages])
    if pixels.shape[-1] == 1:
        return pixels[..., 0], "YX"
    if pages[0].metadata.storage.planar:
        return np.moveaxis(pixels, -1, 1), "SYX"
    return pixels, "YXS"


def _band_options(page: Page) -> dict[str, Any]:
    storage, channels = page.metadata.storage, page.colour.shape[2]
    photometric = storage.photometric or ("rgb" if channels == 3 else "minisblack")
    if photometric == "rgb" and channels < 3:
        photometric = "minisblack"
    extras = ["unspecified"] * (channels - (3 if photometric == "rgb" else 1))
    extras += ["unassalpha"] * (page.alpha is not None)
    layout = ("separate" if storage.planar else "contig") if extras or channels > 1 else None
    return {"photometric": photometric, "extrasamples": extras or None, "planarconfig": layout}


def _storage_options(page: Page) -> dict[str, Any]:
    metadata = page.metadata
    options: dict[str, Any] = {"iccprofile": metadata.profile}
    if tile := metadata.storage.tile:
        options["tile"] = tuple(math.ceil(side / 16) * 16 for side in tile)  # as TIFF demands
    if metadata.storage.compressed:  # Deflate loses nothing, and every reader knows it
        options |= {
            "compression": "zlib",
            "predictor": page.colour.dtype.name in ("uint8", "uint16"),
        }
    if resolution := metadata.resolution:
        options |= {"resolution": resolution[:2], "resolutionunit": resolution.unit}
    return options


def _tags(metadata: Metadata) -> Iterator[Tag]:
    for code in exif.TEXTS:
        if code in metadata.exif and code != Base.ImageDescription:
            yield int(code), "s", 0, _as_bytes(metadata.exif[code]), True
    for number, value in metadata.georeference.tags.items() if metadata.georeference else ():
        items = value if isinstance(value, bytes) else value.tolist()
        yield number, TAG_TYPES[number], len(value), items, False
    if metadata.nodata is not None:
        yield NODATA, "s", 0, f"{metadata.nodata:.17g}", False


def _as_bytes(text: object) -> bytes:
    """tifffile takes no text but ASCII."""
    return text if isinstance(text, bytes) else str(text).encode()


def _ome(metadata: Metadata, stack: Stack) -> dict[str, Any]:
    """Channels and planes are described only if all of them are written."""
    described = dict(metadata.ome or {})
    channels = dict(zip(stack.axes, stack.shape, strict=True)).get("C", 1)
    for name, count in ("Channel", channels), ("Plane", math.prod(stack.shape)):
        if len(described.get(name, ())) != count:
            described.pop(name, None)
    return described


def _imagej(metadata: Metadata, pages: int) -> dict[str, Any]:
    described = dict(metadata.imagej or {})
    if metadata.stack and pages == 1:  # one page out of many
        return {name: value for name, value in described.items() if name not in IMAGEJ_COUNTS}
    return described | {"images": pages}


def _imagej_description(described: dict[str, Any]) -> bytes:
    """Not by tifffile's ImageJ mode, which refuses depths that ImageJ reads, such as float64."""
    lines = (
        f"{name}={str(value).lower() if isinstance(value, bool) else value}\n"
        for name, value in described.items()
        if name not in IMAGEJ_BINARY
    )
    return "".join(lines).encode()
