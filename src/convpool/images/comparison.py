"""A figure of an image beside its filtered self."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from convpool.figures import save_figure
from convpool.imagefiles import Page, white
from convpool.images.preparing import Resize

LONGEST_SIDE = 1200


def save_comparison(before: Page, after: Page, caption: str, path: Path) -> None:
    height, width, _ = before.colour.shape
    figure = Figure(figsize=(9, 0.5 + 4.4 * np.clip(height / width, 0.3, 2)), layout="constrained")
    panels = figure.subplots(1, 2)
    for panel, page, title in zip(panels, (before, after), ("Input", caption), strict=True):
        height, width, _ = page.colour.shape
        small = page if max(height, width) <= LONGEST_SIDE else Resize(LONGEST_SIDE)([page])[0]
        panel.imshow(_as_shown(small))
        panel.set_title(f"{title}, {width}×{height}", parse_math=False)
        panel.set_axis_off()
    save_figure(figure, path)


def _as_shown(page: Page) -> np.ndarray:
    """RGBA from 0 to 1, clipped as a viewer would. Signed and float pixels have no fixed white."""
    channels, dtype = page.colour.shape[2], page.colour.dtype
    colour = np.nan_to_num(page.colour[..., : 3 if channels == 3 else 1], posinf=0, neginf=0)
    low, high = 0.0, float(white(dtype))
    if dtype.kind != "u":
        low, high = min(float(colour.min()), 0), max(float(colour.max()), 1)
    shown = np.ones((*colour.shape[:2], 4))
    shown[..., :3] = (colour - low) / (high - low)
    shown[..., 3] = 1 if page.alpha is None else page.alpha / white(dtype)
    return shown.clip(0, 1)
