"""Pictures of what a model gets wrong: which classes it confuses, and its surest errors."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.ticker import PercentFormatter

from convpool.figures import save_figure
from convpool.training.data import Dataset
from convpool.training.trainer import Guesses

MOST_CLASSES = 30
SHEET_COLUMNS, SHEET_ROWS = 8, 4
# Class names come in any script, and matplotlib's own font lacks those of Asia.
WIDER_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic")


def confusions(truths: np.ndarray, guesses: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Count the images of each shown class (a row) that were taken for each one (a column)."""
    rows = [guesses[truths == truth] for truth in shown]
    return np.stack([np.bincount(row, minlength=shown.max() + 1)[shown] for row in rows])


def worst(truths: np.ndarray, guesses: Guesses) -> np.ndarray:
    """Return the numbers of the wrongly classified images, the most confident first."""
    wrong = np.flatnonzero(guesses.classes.numpy() != truths)
    return wrong[np.argsort(-guesses.probabilities.numpy()[wrong], kind="stable")]


def save_confusion(data: Dataset, guesses: Guesses, path: Path) -> None:
    """Draw the confusion matrix; of many classes, the part with the most mistakes."""
    truths, guessed, classes = data.test.labels.numpy(), guesses.classes.numpy(), len(data.classes)
    wrong = truths != guessed
    involved = np.bincount(np.concatenate([truths[wrong], guessed[wrong]]), minlength=classes)
    shown = np.sort(np.argsort(-involved, kind="stable")[:MOST_CLASSES])
    counts = confusions(truths, guessed, shown)
    shares = counts / np.bincount(truths, minlength=classes)[shown, None].clip(min=1)
    title = f"{1 - wrong.mean():.1%} of {len(truths):,} test images are right"
    if len(shown) < classes:
        title += f"\nThe {len(shown)} most confused of {classes:,} classes"
    side = max(5, 2.5 + 0.42 * len(shown))
    with _figure(path, (side + 1, side), "constrained") as figure:
        axes = figure.subplots()
        colours = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(counts):
            ink = "white" if shares[row, column] > 0.5 else "black"
            cell = str(counts[row, column])
            axes.text(column, row, cell, color=ink, size=8, ha="center", va="center", clip_on=True)
        names = [_short(data.classes[number], 24) for number in shown]
        axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(shown)), names)
        axes.set(xlabel="predicted class", ylabel="true class", title=title)
        scale = {"label": "share of the true class", "format": PercentFormatter(xmax=1)}
        figure.colorbar(colours, shrink=0.7, **scale)  # type: ignore[arg-type]


def save_worst(data: Dataset, guesses: Guesses, path: Path) -> None:
    """Draw the wrong answers that the model was surest of, as it saw them."""
    wrong = worst(data.test.labels.numpy(), guesses)
    shown = wrong[: SHEET_COLUMNS * SHEET_ROWS]
    columns = min(SHEET_COLUMNS, max(4, len(shown)))
    rows = -(-len(shown) // columns)
    title = f"The worst {len(shown)} of {len(wrong):,} mistakes" if len(wrong) else "No mistakes"
    # In inches: a cell is 1.5 wide and 1.8 high, and the title takes 0.5.
    width, height = 1.5 * columns, 1.8 * rows + 0.5
    with _figure(path, (width, height)) as figure:
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        axes.text(width / 2, 0.25, f"{title} on {len(data.test):,} test images", **_centred(12))
        for place, index in enumerate(shown):
            row, column = divmod(place, columns)
            _draw_mistake(axes, 1.5 * column + 0.75, 1.8 * row + 1.08, data, guesses, int(index))
        axes.set(xlim=(0, width), ylim=(height, 0))


def _draw_mistake(
    axes: Axes, x: float, y: float, data: Dataset, guesses: Guesses, index: int
) -> None:
    """Draw one test image around the point (x, y), with its captions below."""
    planes = data.test.images[index]
    image = planes[: 3 if len(planes) >= 3 else 1].permute(1, 2, 0).expand(-1, -1, 3).numpy()
    down, across = 0.55 * np.divide(image.shape[:2], max(image.shape[:2]))
    axes.imshow(image, extent=(x - across, x + across, y + down, y - down), interpolation="nearest")
    truth, guess = data.classes[data.test.labels[index]], data.classes[guesses.classes[index]]
    name = Path(data.test.files[index]).name if data.test.files else f"image {index}"
    captions = (
        (f"is {_short(truth, 18)}", "black"),
        (f"said {_short(guess, 12)} {guesses.probabilities[index]:.0%}", "firebrick"),
        (_short(name, 21), "dimgrey"),
    )
    for line, (text, colour) in enumerate(captions):
        axes.text(x, y + 0.67 + 0.16 * line, text, color=colour, **_centred(8))


def _centred(size: int) -> dict:
    return {"size": size, "ha": "center", "va": "center"}


def _short(name: str, length: int) -> str:
    """Cut from the middle, because similar names tend to differ at one end."""
    name = "".join(character if character.isprintable() else "?" for character in name)
    half = length // 2
    return name if len(name) <= length else f"{name[: length - half - 1]}…{name[-half:]}"


@contextmanager
def _figure(path: Path, size: tuple[float, float], layout: str = "none") -> Iterator[Figure]:
    """Yield a figure on which the user's text stays text, and save it."""
    installed = get_font_names()
    fonts = ["DejaVu Sans", *(font for font in WIDER_FONTS if font in installed)]
    settings = {"font.family": fonts, "text.parse_math": False, "text.usetex": False}
    with rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=size, layout=layout)  # type: ignore[arg-type]
        yield figure
        save_figure(figure, path, dpi=120)
