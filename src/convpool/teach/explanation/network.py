"""A tour of a network: what each of its layers makes of one image."""

from base64 import b64encode
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Conv2d, Module
from torch.nn.utils.parametrize import is_parametrized

from convpool.teach.explanation.fields import Field, receptive_fields
from convpool.teach.explanation.scene import TooLarge

LONGEST_SIDE = 256  # pixels
MOST_MAPS = 64  # of one layer, and as many channels of one kernel
MOST_NUMBERS = 2_000_000  # on the page, shared equally among the layers
MOST_CLASSES = 10


class Visit(NamedTuple):
    """One call of a layer."""

    name: str
    shape: tuple[int, ...]  # of its output, without the batch
    maps: Tensor  # the first few, (C, H, W); other outputs lie in one row
    weight: Tensor | None
    field: Field | None


class Tour:
    def __init__(self, model: Module, image: Tensor, classes: Sequence[Any] | None) -> None:
        if len(image) not in (1, 3):
            raise ValueError(f"the image needs 1 or 3 channels first, but is {tuple(image.shape)}")
        if max(image.shape) > LONGEST_SIDE:
            raise TooLarge(
                f"the image is {_times(image.shape[1:])}, too large to draw every layer of: "
                f"up to {LONGEST_SIDE}×{LONGEST_SIDE} fits"
            )
        self.title, self.image = f"inside a {type(model).__name__}", image
        self.visits, scores = _visit(model, image)
        self.classes = _likeliest(getattr(scores, "logits", scores), classes)

    def contents(self) -> dict[str, Any]:
        """All that the page's script shows."""
        return {
            "image": _planes(self.image),
            "levels": [min(self.image.min().item(), 0), max(self.image.max().item(), 1)],
            "layers": [_layer(visit, MOST_NUMBERS // len(self.visits)) for visit in self.visits],
            "classes": self.classes,
        }


def _visit(model: Module, image: Tensor) -> tuple[list[Visit], Any]:
    """Run the model as for a prediction, and leave it as it was."""
    batch = image[None].to(next(model.parameters(), torch.empty(0)), copy=True)
    fields, visits = receptive_fields(model, batch), []

    def note(name: str, layer: Module, _: Any, y: Any) -> None:
        field = fields[name].pop(0) if isinstance(y, Tensor) and fields[name] else None
        if isinstance(y, Tensor) and y.numel():
            maps = y[0, :MOST_MAPS] if y.dim() == 4 else y.reshape(1, 1, -1)
            weight = layer.weight.detach().clone() if isinstance(layer, Conv2d) else None
            name = f"{name}: {type(layer).__name__}".removeprefix(": ")
            # A copy, because the next layer may work in place.
            visits.append(Visit(name, tuple(y.shape[1:]), maps.clone(), weight, field))

    with ExitStack() as undo, torch.no_grad():
        for name, layer in model.named_modules():
            undo.callback(setattr, layer, "training", layer.training)
            is_leaf = is_parametrized(layer) or not any(True for _ in layer.children())
            if is_leaf and "parametrizations" not in name:
                undo.enter_context(layer.register_forward_hook(partial(note, name)))
        scores = model.eval()(batch)
    if not visits:
        raise ValueError(f"no layer of this {type(model).__name__} was called and gave a tensor")
    return visits, scores


def _layer(visit: Visit, allowance: int) -> dict[str, Any]:
    flat = len(visit.shape) != 3
    maps = visit.maps[..., : min(allowance, 4096)] if flat else visit.maps
    weight = None if visit.weight is None else visit.weight[:, :MOST_MAPS]
    each = maps[0].numel() + (0 if weight is None else weight[0].numel())
    maps = maps[: max(1, allowance // each)]
    about = _times(visit.shape)
    if maps.numel() < torch.Size(visit.shape).numel():
        about += f", the first {maps.numel() if flat else len(maps)} shown"
    layer: dict[str, Any] = {"name": visit.name, "flat": flat, "maps": _planes(maps)}
    if visit.weight is not None and weight is not None:
        depth, *size = visit.weight.shape[1:]
        about += f", each below its {_times(size)} kernel" + "’s first slice" * (
            depth not in (1, 3)
        )
        layer["kernels"] = _planes(weight[: len(maps)])
        layer["slices"] = "a slice for each input channel"
        layer["slices"] += f", up to {MOST_MAPS}" * (depth > MOST_MAPS)
    if visit.field:
        largest = [max(stop - start for start, stop in side) for side in visit.field.values()]
        layer["field"] = visit.field
        layer["sees"] = f"Its receptive field is up to {_times(largest)} pixels."
    elif flat:
        layer["sees"] = "This layer’s units have no place in the image."
    else:
        layer["sees"] = "Its receptive field passes through a function that is not followed."
    return {**layer, "about": about}


def _likeliest(scores: Any, classes: Sequence[Any] | None) -> list[dict[str, str]]:
    """Nothing, unless the model gives one score for each class."""
    if not isinstance(scores, Tensor) or scores.dim() != 2:
        return []
    scores = scores[0].double()
    names = range(len(scores)) if classes is None else classes
    if len(names) != len(scores):
        raise ValueError(f"there are {len(names)} classes for the model's {len(scores)} outputs")
    if not (scores.min() >= 0 and abs(scores.sum() - 1) < 1e-5):  # unless it ends in a softmax
        scores = scores.softmax(0) if len(scores) > 1 else scores.sigmoid()
    shares, order = scores.topk(min(MOST_CLASSES, len(scores)))
    return [
        {"name": str(names[index]), "percent": f"{share:.1%}"}
        for share, index in zip(shares.tolist(), order.tolist(), strict=True)
    ]


def _planes(tensor: Tensor) -> dict[str, Any]:
    numbers = tensor.float().cpu()
    return {
        "shape": numbers.shape,
        "data": b64encode(numbers.numpy().astype("<f4").tobytes()).decode(),
        "peak": numbers.nan_to_num(0, 0, 0).abs().max().item() or 1,
    }


def _times(sizes: Sequence[int]) -> str:
    return "×".join(map(str, sizes))
