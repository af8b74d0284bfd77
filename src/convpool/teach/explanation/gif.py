"""The view that a lesson opens on, as an animation for slides."""

import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from convpool.teach.explanation.lesson import CHOICES, Lesson, label
from convpool.teach.explanation.scene import Moment, Scene, ShownGrid, TooLarge, bracketed

MOST_FRAMES = 400
FRAME_MS = 1000
WIDTH, HEIGHT = 1280, 720  # a slide's shape. Large grids or long sums make it larger.
MARGIN, TOP, NAME, LINE = 32, 104, 24, 26  # pixels
WORDS_WIDTH, LETTERS = 540, 50  # of the column of text, in pixels and in letters

INK, FAINT, RULE, HATCH, WINNER = "#1b2433", "#586274", "#d5dae3", "#e3e6ec", "#ffe066"
COLOURS = {  # strong, light and lit, as on the page
    "input": ("#1d5fc4", "#eef4fd", "#b5d1fa"),
    "kernel": ("#a84a00", "#fef4e9", "#fdd09e"),
    "output": ("#0d7147", "#ecf8f1", "#a5e2c2"),
}


@cache
def _font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    """Matplotlib's, because Pillow's own has no ∂ or ∞."""
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", name), size)


def write_gif(lesson: Lesson, path: Path) -> None:
    steps = lesson.opening.steps
    if len(steps) > MOST_FRAMES:
        raise TooLarge(
            f"the GIF would have {len(steps)} frames, and up to {MOST_FRAMES} fit: "
            "use a smaller input or fewer channels, or write a page"
        )
    slide = _Slide(lesson)
    # With one palette for all, a frame stores only what changed. The swatches keep each colour.
    sample = slide.frame(steps[0])
    for place, colour in enumerate([WINNER, *sum(COLOURS.values(), ())]):
        sample.paste(colour, (100 * place, 0, 100 * place + 100, 40))
    palette = sample.quantize(128, Image.Quantize.MAXCOVERAGE)
    frames = (slide.frame(s).quantize(palette=palette, dither=Image.Dither.NONE) for s in steps)
    next(frames).save(path, save_all=True, append_images=frames, duration=FRAME_MS, loop=0)


class _Slide:
    """Grids on the left and words on the right. A frame is the background with one step lit."""

    def __init__(self, lesson: Lesson) -> None:
        self.scene, view = lesson.scene, lesson.opening
        stacks = [column.grids for column in view.columns]
        across = sum(grids[0].width + 1 for grids in stacks)
        room = HEIGHT - TOP - LINE - MARGIN
        down = [(room - NAME * len(grids)) // sum(g.height for g in grids) for grids in stacks]
        self.cell = max(22, min(64, (WIDTH - WORDS_WIDTH - 2 * MARGIN) // across, *down))
        tallest = max(map(self._height, stacks))
        longest = max(len(list(_words(self.scene, step))) for step in view.steps)
        self.words_left = max(WIDTH - WORDS_WIDTH - MARGIN, MARGIN + across * self.cell)
        height = max(HEIGHT, TOP + MARGIN + max(LINE + tallest, LINE * (longest + 4)))

        self.background = Image.new("RGB", (self.words_left + WORDS_WIDTH + MARGIN, height), "#fff")
        pen = ImageDraw.Draw(self.background)
        setting = ", ".join(f"{name} {label(lesson.setting[name])}" for name in CHOICES)
        pen.text((MARGIN, 20), f"{lesson.title}: {view.name.lower()}", INK, _font(28, True))
        pen.text((MARGIN, 60), setting, FAINT, _font(18))
        formula = "\n".join(["Output size", *self.scene.formula[1:]])
        pen.text((self.words_left, height - MARGIN), formula, FAINT, _font(16), "ld", 8)
        self.places: dict[int, tuple[ShownGrid, int, int]] = {}
        spare = (self.words_left - MARGIN - across * self.cell) // len(stacks)
        left = MARGIN
        for column, grids in zip(view.columns, stacks, strict=True):
            pen.text((left, TOP), column.heading, COLOURS[grids[0].role][0], _font(15, True))
            gap = (tallest - self._height(grids)) // len(grids)
            top = TOP + LINE + gap // 2
            for grid in grids:
                self._place(pen, grid, left, top + NAME)
                top += self._height([grid]) + gap
            left += (grids[0].width + 1) * self.cell + spare

    def frame(self, step: Moment) -> Image.Image:
        image = self.background.copy()
        pen = ImageDraw.Draw(image)
        terms = [cell for line in step.lines for term in line.terms for cell in term]
        for cell in [*terms, *step.also, step.cell]:
            strong, _, lit = COLOURS[self.places[cell][0].role]
            if cell == step.cell:
                self._paint(pen, cell, strong, strong, "#fff")
            else:
                self._paint(pen, cell, WINNER if cell in step.winners else lit, strong, INK)
        for row, (text, colour, font) in enumerate(_words(self.scene, step)):
            pen.text((self.words_left, TOP + LINE * row), text, colour, font)
        return image

    def _height(self, grids: list[ShownGrid]) -> int:
        return sum(NAME + grid.height * self.cell for grid in grids)

    def _place(self, pen: ImageDraw.ImageDraw, grid: ShownGrid, left: int, top: int) -> None:
        pen.text((left, top - 4), grid.name, FAINT, _font(13), "ld")
        for offset in range(grid.height * grid.width):
            row, column = divmod(offset, grid.width)
            cell = grid.first + offset
            self.places[cell] = grid, left + column * self.cell, top + row * self.cell
            fill, ink = ("#fff", FAINT) if cell in grid.padding else (COLOURS[grid.role][1], INK)
            self._paint(pen, cell, fill, RULE, ink)

    def _paint(self, pen: ImageDraw.ImageDraw, cell: int, fill: str, edge: str, ink: str) -> None:
        (grid, left, top), side = self.places[cell], self.cell
        right, bottom, text = left + side, top + side, self.scene.texts[cell]
        pen.rectangle((left, top, right, bottom), fill)
        for reach in range(0, side if cell in grid.padding else 0, 6):
            pen.line((left + reach, top, left, top + reach), HATCH)
            pen.line((left + reach, bottom, right, top + reach), HATCH)
        pen.rectangle((left, top, right, bottom), outline=edge)
        font = _font(int(side * min(0.54, 1.4 / max(len(text), 1))))
        pen.text((left + side / 2 + 0.5, top + side / 2 + 0.5), text, ink, font, "mm")


def _words(scene: Scene, step: Moment) -> Iterator[tuple[str, str, ImageFont.FreeTypeFont]]:
    """Each row of a step's text, with its colour and font."""
    yield step.title, INK, _font(20, True)
    for line in step.lines:
        sign = bracketed if line.joint == " + " else str
        terms = ("×".join(sign(scene.texts[cell]) for cell in term) for term in line.terms)
        yield line.label, FAINT, _font(15)
        for row in textwrap.wrap(line.before + line.joint.join(terms) + line.after, LETTERS):
            yield row, INK, _font(17)
    for row in ["", *textwrap.wrap(step.conclusion, LETTERS * 3 // 4)]:
        yield row, INK, _font(20, True)
