"""What a lesson says, read back as arithmetic and held against PyTorch."""

from math import inf

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

from convpool.teach.explanation import explain
from convpool.teach.explanation.scene import number

OPS = ["conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d"]
X, KERNEL = [[0, 1, 2], [3, 4, 5], [6, 7, 8]], [[0, 1], [2, 3]]


def value(text):
    """Evaluate a number or a sum as it is written on the page."""
    python = {"−": "-", "×": "*", "·": "*", "∞": "inf", "[": "array([", "]": "])"}
    python |= {"⌊": "(", "⌋": " // 1)"}
    return eval(text.translate(str.maketrans(python)), {"inf": inf, "array": np.array})


def shown(scene, name):
    """The numbers of the grids called `name`, in order and without their padding."""
    grids = {g.name: g for view in scene.views for column in view.columns for g in column.grids}
    return [
        value(scene.texts[cell])
        for grid in sorted(grids.values(), key=lambda grid: grid.first)
        for cell in range(grid.first, grid.first + grid.height * grid.width)
        if grid.name.startswith(f"{name}[") and cell not in grid.padding
    ]


def written(scene, line):
    terms = ("×".join(scene.texts[cell] for cell in term) for term in line.terms)
    return line.before + line.joint.join(terms) + line.after


def test_the_default_example_has_the_known_answer():
    scene = explain().subject.scene
    assert shown(scene, "y") == [6, 7, 5, 3, -1, -1, 2, -1, 4, 2, -5, -8, 1, -4, -4, 0, -5, -5]
    assert scene.formula[1] == "height = width = ⌊(5 + 2·1 − 1·(3 − 1) − 1) / 2⌋ + 1 = 3"


def test_a_sum_is_written_out():
    scene = explain(X, KERNEL, bias=-1).subject.scene
    step = scene.views[0].steps[0]
    assert [written(scene, line) for line in step.lines] == ["0×0 + 1×1 + 3×2 + 4×3 = 19", "−1"]
    assert step.conclusion == "y[0, 0, 0] = 19 + (−1) = 18"


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.parametrize("op", OPS)
@settings(max_examples=12)
@given(pairs(1, 3), pairs(3, 5), pairs(2, 3), pairs(1, 3), pairs(0, 1), pairs(1, 2))
def test_every_number_and_every_sum(op, channels, sizes, window, stride, padding, dilation):
    dilation = 1 if op == "avg_pool2d" else dilation  # PyTorch's has none
    assume(all(np.multiply(window, dilation) <= np.add(sizes, 1)))
    order = -1 if op == "conv2d" else 1
    x, w, b = (
        torch.randint(-4, 5, shape, dtype=torch.float64, requires_grad=True)
        for shape in [(channels[0], *sizes), (*channels[::order], *window), channels[1:]]
    )
    setting = {"stride": stride, "padding": padding}
    setting |= {} if op == "avg_pool2d" else {"dilation": dilation}
    leaves = {"∂x": x} if "pool" in op else {"∂x": x, "∂w": w, "∂b": b}
    y = getattr(F, op)(*((x, window) if "pool" in op else (x, w, b)), **setting)
    dy = torch.randint_like(y, -4, 5)
    scene = explain(*leaves.values(), op=op, size=window, grad=dy, **setting).subject.scene

    gradients = dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))
    for name, expected in {"y": y, **gradients}.items():
        assert shown(scene, name) == [value(number(v)) for v in expected.flatten().tolist()]
    for line in scene.formula[1:]:
        *_, formula, size = line.split(" = ")
        assert value(formula) == int(size) == y.shape[-1 - ("height" in line)]
    for step in (step for view in scene.views for step in view.steps):
        sums = [written(scene, line).split(" = ") for line in step.lines]
        for left, *right in sums:
            for result in right:
                assert [*map(number, np.ravel(value(left)))] == result.strip("[]").split(", ")
        if " = " in step.conclusion:
            assert number(sum(value(left) for left, *_ in sums)) == scene.texts[step.cell]
            assert step.conclusion.endswith(f" = {scene.texts[step.cell]}")


def test_max_pooling_routes_a_tie_to_the_first_and_never_to_padding():
    lesson = explain([[-7, -5], [-5, -9]], op="max_pool2d", size=3, padding=1, view="backward")
    [step], scene = lesson.subject.opening.steps, lesson.subject.scene
    assert step.conclusion == "1 goes to ∂x[0, 0, 1]."
    assert [scene.texts[cell] for cell in step.winners] == ["−5", "1"]


def test_uneven_padding_and_output_padding_enter_the_formula():
    same = explain(X, KERNEL, padding="same").subject.scene
    assert same.formula[1] == "height = width = ⌊(3 + (0 + 1) − 1·(2 − 1) − 1) / 1⌋ + 1 = 3"
    spread = explain(X, KERNEL, op="conv_transpose2d", stride=2, output_padding=1).subject.scene
    assert spread.formula[1] == "height = width = (3 − 1)·2 − 2·0 + 1·(2 − 1) + 1 + 1 = 7"
    assert spread.views[1].steps[-1].title == "No window covers it"


def test_the_callers_tensors_and_modes_are_left_alone():
    weight = torch.nn.Conv2d(1, 2, 2).weight
    with torch.inference_mode():
        scene = explain(np.ones((1, 1, 3, 3), np.uint8), weight).subject.scene
    assert weight.grad is None
    assert shown(scene, "∂w") == [10] * 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.zeros((28, 28))}, "28×28 with its padding, too large to draw: up to 20×20"),
        ({"padding": 10**9}, "too large to draw"),
        ({"op": "conv_transpose2d", "stride": 9}, "the output is 39×39"),
        ({"x": np.zeros((8, 8, 3))}, "8 channels, too many to draw"),
        ({"x": np.zeros((4, 20, 20)), "kernel": np.ones((4, 4, 5, 5))}, "102,400 terms"),
        ({"x": np.zeros((2, 1, 3, 3))}, r"one image.*\(2, 1, 3, 3\)"),
        ({"x": [[inf]]}, "finite"),
        ({"kernel": [1, 2]}, "the kernel must be"),
        ({"x": KERNEL, "kernel": X}, "the kernel covers 3×3"),
        ({"bias": [1, 2, 3]}, "3 biases for 2 output channels"),
        ({"grad": KERNEL}, r"the output's \(2, 3, 3\)"),
        ({"op": "conv3d"}, "unknown op"),
        ({"op": "max_pool2d", "view": "kernel"}, "unknown view"),
        ({"op": "max_pool2d", "kernel": KERNEL}, "give its window as size"),
        ({"image": X}, "go with a model"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        explain(**arguments)


@pytest.mark.parametrize("op", OPS)
def test_a_gif_has_a_different_frame_for_each_step(op, tmp_path):
    explanation = explain(X, op=op, stride=1, view="backward")
    explanation.save(tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as gif:  # Pillow merges frames that are alike
        assert gif.n_frames == len(explanation.subject.opening.steps) > 1
        assert gif.size == (1280, 720)


def test_a_refused_file_is_not_written(tmp_path):
    with pytest.raises(ValueError, match="648 frames"):
        explain(np.zeros((20, 20))).save(tmp_path / "long.gif")
    with pytest.raises(ValueError, match=r"\.html or \.gif"):
        explain().save(tmp_path / "page.pdf")
    assert not list(tmp_path.iterdir())
