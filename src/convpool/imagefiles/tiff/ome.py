"""Reads the calibration and names in an OME-TIFF's XML, in the form that tifffile writes."""

from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tifffile import TiffFile

SCALES = ("PhysicalSize", "TimeIncrement")


def describe_images(tiff: TiffFile) -> list[dict[str, Any]]:
    try:
        root = ElementTree.fromstring(tiff.ome_metadata or "<none/>")
    except ElementTree.ParseError:  # then tifffile reads plain pages
        return []
    return [_describe(image, pixels) for image in root for pixels in image.findall("{*}Pixels")]


def _describe(image: Element, pixels: Element) -> dict[str, Any]:
    order = [f"The{axis}" for axis in pixels.get("DimensionOrder", "XYCZT")[:1:-1]]  # slowest first
    planes = sorted(pixels.findall("{*}Plane"), key=lambda p: [int(p.get(n, 0)) for n in order])
    described = {
        **{name: text for name, text in pixels.items() if name.startswith(SCALES)},
        **{name: image.findtext("{*}" + name) for name in ("AcquisitionDate", "Description")},
        "Name": image.get("Name"),
        "Channel": [_without(c, "ID", "SamplesPerPixel") for c in pixels.findall("{*}Channel")],
        "Plane": [_without(plane, *order) for plane in planes],
    }
    return {name: value for name, value in described.items() if value}


def _without(element: Element, *names: str) -> dict[str, str]:
    return {name: text for name, text in element.items() if name not in names}
