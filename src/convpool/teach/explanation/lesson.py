"""A lesson: the four operators on one input, each at a few strides, paddings and dilations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch

from convpool.geometry import GeometryError
from convpool.geometry.arguments import one_of
from convpool.teach.explanation.convolution import convolution_scene
from convpool.teach.explanation.operands import Operands
from convpool.teach.explanation.pooling import pooling_scene
from convpool.teach.explanation.scene import Perspective, Scene, TooLarge

Setting = dict[str, Any]  # a stride, a padding and a dilation

OPERATORS: dict[str, tuple[str, Callable[[Operands, Setting], Scene]]] = {
    "conv2d": ("Convolution", partial(convolution_scene, transposed=False)),
    "conv_transpose2d": ("Transposed convolution", partial(convolution_scene, transposed=True)),
    "max_pool2d": ("Max pooling", partial(pooling_scene, mode="max")),
    "avg_pool2d": ("Average pooling", partial(pooling_scene, mode="avg")),
}
CHOICES = {"stride": (1, 2, 3), "padding": (0, 1, 2), "dilation": (1, 2)}


def is_pooling(op: str) -> bool:
    return "pool" in op


def usual_setting(op: str, operands: Operands) -> Setting:
    return {"stride": operands.size if is_pooling(op) else 1, "padding": 0, "dilation": 1}


@dataclass
class Lesson:
    """`op`, `setting` and `view` are what the user asked for, and what the page opens on."""

    operands: Operands
    op: str
    setting: Setting
    view: str

    def __post_init__(self) -> None:
        self.title = OPERATORS[self.op][0]
        self.scene = _scene(self.op, self.operands, self.setting)
        views: dict[str, Perspective] = {view.key: view for view in self.scene.views}
        self.opening = views[one_of("view", self.view, tuple(views))]

    def contents(self) -> dict[str, Any]:
        """All that the page's script shows."""
        return {"op": self.op, "view": self.view, "ops": {op: self._tab(op) for op in OPERATORS}}

    def _tab(self, op: str) -> dict[str, Any]:
        alike = is_pooling(op) == is_pooling(self.op)
        opening = self.setting if alike else usual_setting(op, self.operands)
        chosen = {name: label(opening[name]) for name in CHOICES}
        choices = {
            name: {label(value): value for value in (*usual, opening[name])}
            for name, usual in CHOICES.items()
        }
        scenes = {}
        for labels in product(*choices.values()):
            setting = {name: choices[name][at] for name, at in zip(choices, labels, strict=True)}
            asked_for = op == self.op and labels == tuple(chosen.values())
            scenes["|".join(labels)] = self.scene if asked_for else self._other(op, setting)
        offered = {name: list(values) for name, values in choices.items()}
        return {"name": OPERATORS[op][0], "choices": offered, "chosen": chosen, "scenes": scenes}

    def _other(self, op: str, setting: Setting) -> Scene | dict[str, str]:
        """A scene, or the reason why there is none: that is a lesson too."""
        try:  # the user's gradient fits only the output that the user had in mind
            return _scene(op, replace(self.operands, grad=None), setting)
        except (GeometryError, TooLarge) as error:
            return {"problem": str(error)}


def _scene(op: str, operands: Operands, setting: Setting) -> Scene:
    with torch.inference_mode(False), torch.enable_grad():  # whatever the caller has switched off
        return OPERATORS[op][1](operands, setting)


def label(value: Any) -> str:
    """A stride, padding or dilation as a button shows it.

    >>> label(2), label((2, 2)), label([2, 1]), label("same")
    ('2', '2', '(2, 1)', 'same')
    """
    if not isinstance(value, (tuple, list)):
        return str(value)
    parts = [label(part) for part in value]
    return parts[0] if len(set(parts)) == 1 and "," not in parts[0] else f"({', '.join(parts)})"
