"""The two kinds of picture in the lessons. Run this file to draw those in pictures/ again."""

import runpy
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.patches import Rectangle
from PIL import Image

HERE = Path(__file__).parent
LESSONS = sorted(HERE.glob("[0-9]*.py"))


def draw_grid(axes, values, title, lit, padding=0):
    """Numbers in cells. Those in the window `lit`, (top, left, height, width), are coloured."""
    top, left, height, width = lit
    rows, columns = values.shape
    for i, row in enumerate(values.tolist()):
        for j, value in enumerate(row):
            is_lit = top <= i < top + height and left <= j < left + width
            is_padding = min(i, j, rows - 1 - i, columns - 1 - j) < padding
            fill = "#ffd98a" if is_lit else "#eeeeee" if is_padding else "white"
            axes.add_patch(Rectangle((j, i), 1, 1, facecolor=fill, edgecolor="#888888"))
            ink = "#888888" if is_padding else "black"
            axes.text(j + 0.5, i + 0.5, f"{value:g}", ha="center", va="center", color=ink)
    axes.set(xlim=(-0.05, columns + 0.05), ylim=(rows + 0.05, -0.05), aspect="equal")
    axes.set_title(title, fontsize=11)
    axes.axis("off")


def draw_image(axes, image, title, limit=None):
    """In greys, or with a `limit` from blue at -limit to red at +limit."""
    colours = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit} if limit else {"cmap": "gray"}
    axes.imshow(torch.as_tensor(image).detach().numpy(), **colours)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize=11)


def run(lesson, folder):
    """Run a lesson without a window, save its picture in `folder`, and return its variables."""
    plt.switch_backend("agg")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*non-interactive")
        variables = runpy.run_path(str(lesson))
    path = folder / f"{lesson.stem}.png"
    plt.savefig(path, dpi=100)
    plt.close("all")
    Image.open(path).convert("RGB").quantize(128).save(path, optimize=True)
    return variables


if __name__ == "__main__":
    for lesson in LESSONS:
        run(lesson, HERE / "pictures")
