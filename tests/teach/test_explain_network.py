"""The tour of a network: its maps, receptive fields and probabilities."""

from base64 import b64decode

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from convpool import models
from convpool.teach.explanation import explain


def numbers(planes):
    return torch.tensor(np.frombuffer(b64decode(planes["data"]), "<f4")).view(planes["shape"])


def tour(model, image, **options):
    return explain(model, image, **options).subject.contents()


def decoder():
    grow = nn.ConvTranspose2d(1, 4, 3, stride=2), nn.PixelShuffle(2), nn.Upsample(scale_factor=2)
    return nn.Sequential(*grow, nn.Conv2d(1, 2, 3, padding=1))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 2, (3, 5), stride=(2, 1), padding=(1, 0))
        self.wide = nn.Conv2d(2, 2, 3, padding="same", dilation=2)
        self.last = nn.Conv2d(4, 2, 2)
        self.bins = nn.AdaptiveAvgPool2d((2, 3))

    def forward(self, x):
        x = F.avg_pool2d(torch.tanh(self.stem(x)), 2, ceil_mode=True)
        y = self.wide(x)
        y += x
        return self.bins(self.last(torch.cat([x, F.gelu(y)], dim=1)))


@pytest.mark.parametrize(
    ("build", "shape"),
    [(models.lenet, (1, 28, 28)), (Branching, (3, 33, 27)), (decoder, (1, 6, 7))],
)
def test_a_receptive_field_is_where_the_units_gradient_reaches(build, shape):
    model, image, outputs = build().double(), torch.rand(1, *shape).double(), []
    layers = tour(model, image)["layers"]
    for layer in model.children():
        layer.register_forward_hook(lambda _, __, y: outputs.append(y.clone()))
    model(image.requires_grad_())
    for layer, y in zip(layers, outputs, strict=True):
        assert ("field" in layer) == (y.dim() == 4)
        for i, j in [(0, -1), (1, 1), (-1, 0)] if "field" in layer else []:
            [gradient] = torch.autograd.grad(y[0, 0, i, j], image, retain_graph=True)
            *_, rows, columns = gradient.nonzero().T
            assert layer["field"]["rows"][i] == (rows.min(), rows.max() + 1)
            assert layer["field"]["columns"][j] == (columns.min(), columns.max() + 1)


class Turn(nn.Module):
    def forward(self, x):
        return x.mT


def test_no_field_is_claimed_for_a_map_whose_rows_were_columns():
    model = nn.Sequential(nn.Conv2d(1, 4, 1), Turn(), nn.MaxPool2d(2))
    contents = tour(model, torch.rand(4, 4))
    assert ["field" in layer for layer in contents["layers"]] == [True, False, False]
    assert contents["classes"] == []


def test_maps_are_the_models_own_and_the_model_is_left_as_it_was():
    model, image = models.fast(4, (3, 16, 16)), torch.rand(3, 16, 16)
    model[3].inplace = True
    model[5].eval()
    modes = [layer.training for layer in model]
    contents = tour(model, image, classes="abcd")
    assert [layer.training for layer in model] == modes
    assert model[2].num_batches_tracked == 0
    assert not any(layer._forward_hooks for layer in model)

    twin = models.fast(4, (3, 16, 16), backend="torch").double().eval()
    twin.load_state_dict(model.state_dict())
    y = image[None].double()
    for layer, shown in zip(twin, contents["layers"], strict=True):
        y = layer(y)
        torch.testing.assert_close(numbers(shown["maps"]).flatten(), y.flatten().float())
        if isinstance(layer, nn.Conv2d):
            assert numbers(shown["kernels"]).equal(layer.weight.float())
    assert contents["classes"][0] == {
        "name": "abcd"[y.argmax()],
        "percent": f"{y.softmax(1).max():.1%}",
    }


def test_a_softmax_is_not_taken_twice():
    model, image = nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), 9 * torch.rand(2, 2)
    expected = tour(model, image)["classes"]
    assert tour(model.append(nn.Softmax(1)), image)["classes"] == expected


def test_a_wide_layer_says_how_much_is_shown():
    [layer] = tour(nn.Conv2d(1, 100, 3), torch.rand(5, 5))["layers"]
    assert layer["about"].startswith("100×3×3, the first 64 shown")
    assert layer["maps"]["shape"][0] == layer["kernels"]["shape"][0] == 64


def test_refusals(tmp_path):
    model, image = models.lenet(), torch.rand(28, 28)
    for arguments, message in [
        ({}, "needs one image"),
        ({"image": torch.rand(300, 28)}, "300×28, too large"),
        ({"image": torch.rand(28, 28, 3)}, "1 or 3 channels first"),
        ({"image": image, "classes": "ab"}, "2 classes for the model's 10 outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            explain(model, **arguments)
    with pytest.raises(ValueError, match="a GIF shows an operator"):
        explain(model, image).save(tmp_path / "a.gif")
