import copy
import random
import threading

import pytest
import torch
from accelerated import Net
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import convpool
from convpool import summary


def conv(kernel=3, **options):
    return nn.Conv2d(4, 4, kernel, **options)


def same(kernel):
    return conv(kernel, padding="same")


def between(function):
    return Net(lambda m, x: m.b(function(m.a(x))), a=conv(), b=conv((3, 2)))


def written_in_halves(m, x):
    y = torch.zeros_like(x)
    y[:, :2], y[:, 2:] = m.a(x)[:, :2], m.b(x)[:, 2:]
    return m.a(y)


def u_net(m, x):
    skip = m.a(x)
    return m.c(torch.cat([skip, m.up(m.b(F.avg_pool2d(skip, 2)))], dim=1))


MODELS = {
    "strides": lambda: nn.Sequential(conv(5, stride=2), nn.Tanh(), conv((3, 1), dilation=2)),
    "pools": lambda: nn.Sequential(nn.AvgPool2d(3, 2, 1), conv(), nn.AvgPool2d(2, ceil_mode=True)),
    "residual": lambda: Net(lambda m, x: m.a(x + m.b(m.a(x))), a=same(3), b=same((5, 1))),
    "shifted": lambda: Net(lambda m, x: m.a(x[..., 3:, :-2] * x[..., :-3, 2:]), a=conv()),
    "u-net": lambda: Net(
        u_net, a=same(3), b=same(3), up=nn.ConvTranspose2d(4, 4, 4, 2, 1), c=nn.Conv2d(8, 4, 3)
    ),
    "gate": lambda: between(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
    "strip": lambda: between(lambda x: x + x.mean(3, keepdim=True)),
    "nearest": lambda: between(nn.Upsample(scale_factor=3)),
    "bilinear": lambda: between(nn.Upsample(scale_factor=2, mode="bilinear")),
    "bicubic": lambda: between(nn.Upsample((31, 50), mode="bicubic", align_corners=True)),
    "shrunk": lambda: between(lambda x: F.interpolate(x, (9, 7), mode="bilinear", antialias=True)),
    "adaptive": lambda: between(nn.AdaptiveAvgPool2d((7, 5))),
    "shuffle": lambda: between(lambda x: F.pixel_shuffle(x, 2).repeat(1, 4, 1, 1)),
    "unshuffle": lambda: between(lambda x: F.pixel_unshuffle(x, 2)[:, :4]),
    "transposed axes": lambda: between(lambda x: x.transpose(2, 3).flip(2)),
    "layer norm": lambda: between(lambda x: F.layer_norm(x.movedim(1, 3), [4]).movedim(3, 1)),
    "instance norm": lambda: between(nn.InstanceNorm2d(4)),
    "group norm": lambda: between(lambda x: F.group_norm(x, 2)),
    "halves": lambda: Net(written_in_halves, a=same(3), b=same(5)),
    "split": lambda: Net(
        lambda m, x: torch.cat([m.a(x), m.b(x)], 1).chunk(2, 1)[0], a=same(3), b=same(7)
    ),
    "reflect": lambda: nn.Sequential(conv(padding=1, padding_mode="reflect"), nn.BatchNorm2d(4)),
    "functional": lambda: Net(
        lambda m, x: F.avg_pool2d(F.conv2d(x, m.w * 2, stride=2).tanh(), 2),
        w=nn.Parameter(torch.randn(3, 4, 3, 3) / 9),
    ),
    "ours": lambda: nn.Sequential(
        convpool.nn.Conv2d(4, 4, 4, 2, "same", padding_mode="symmetric"),
        convpool.nn.AvgPool2d(2, 1, ((0, 1), (1, 0))),
        convpool.nn.ConvTranspose2d(4, 4, 3, 2, "same", groups=2),
    ),
    "head": lambda: nn.Sequential(conv(5, stride=5), nn.Flatten(), nn.Linear(64, 3)),
}


def gradient_extent(model, shape):
    """The widest non-zero gradient of any one output, of the first and the last channel."""
    model, x = copy.deepcopy(model).double().eval(), torch.randn(shape).double().requires_grad_()
    y = model(x)[0]
    if y.dim() == 3:  # a diagonal meets every row and every column
        steps = torch.arange(max(y.shape[1:]))
        y = y[[0, -1]][:, steps % y.shape[1], steps % y.shape[2]]
    widest = [0, 0]
    for value in y.flatten():
        cells = torch.autograd.grad(value, x, retain_graph=True)[0].nonzero()[:, 2:]
        widest = list(map(max, widest, (cells.amax(0) - cells.amin(0) + 1).tolist()))
    return tuple(widest)


def counted_by_pytorch(model, x):
    with FlopCounterMode(display=False) as counter:
        model.eval()(x)
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("name", MODELS)
def test_against_gradients_and_the_flop_counter(name):
    model, shape = MODELS[name](), (2, 4, 24, 22)
    found = summary(model, shape)
    assert found.ok and not found.notes, found
    assert found.layers[-1].output_shape == model.eval()(torch.rand(shape)).shape
    assert found.layers[-1].receptive_field == gradient_extent(model, shape)
    assert found.multiply_adds == counted_by_pytorch(model, torch.rand(shape))
    total = sum(weight.numel() for weight in model.parameters())
    assert sum(layer.parameters for layer in found.layers) == found.parameters == total


@pytest.mark.parametrize(
    ("wrap", "shape"),
    [
        (nn.Module.train, (28, 28)),
        (convpool.accelerate, (1, 28, 28)),
        (lambda model: convpool.freeze(model, torch.rand(1, 1, 28, 28)), (1, 1, 28, 28)),
        (lambda model: torch.compile(model, backend="eager"), (None, 1, 28, 28)),
    ],
)
def test_lenet(wrap, shape):
    found = summary(wrap(convpool.models.lenet()), shape)
    assert [layer.receptive_field[0] for layer in found.layers] == [5, 5, 6, 14, 14, 16, 16] + [
        28
    ] * 5
    assert found.layers[5].output_shape == (1, 16, 5, 5)
    assert (found.parameters, found.multiply_adds) == (61_706, 416_520)


@pytest.mark.parametrize("family", ["ResNet", "MobileNetV2"])
def test_transformers(family):
    import transformers

    options = {"depths": [1, 1], "hidden_sizes": [16, 32]} if family == "ResNet" else {}
    config = getattr(transformers, f"{family}Config")(**options)
    model = getattr(transformers, f"{family}ForImageClassification")(config)
    found = summary(model, (3, 64, 64))
    assert found.multiply_adds == counted_by_pytorch(model, torch.rand(1, 3, 64, 64))
    assert sum(layer.parameters for layer in found.layers) == model.num_parameters()
    assert all(layer.receptive_field for layer in found.layers)
    assert found.layers[-1].receptive_field == (64, 64)


def test_models_without_images():
    text = nn.Sequential(
        nn.Embedding(50, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    )
    found = summary(text, (2, 5))
    assert found.multiply_adds == 10 * (4 * 8 * 8 + 2 * 5 * 8 + 2 * 8 * 16)
    assert "receptive" not in str(found) and not found.notes
    assert summary(nn.LSTM(3, 4), (5, 2, 3)).multiply_adds == 10 * 4 * 4 * (3 + 4)
    assert summary(nn.Linear(3, 4), 3).layers[0].output_shape == (1, 4)
    pair = Net(lambda m, a, b: m.head(torch.cat([a, b], 1)), head=nn.Linear(5, 1))
    assert summary(pair, [(4, 2), torch.rand(4, 3)]).multiply_adds == 20


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_arrangements_of_the_input():
    def field(model, shape):
        return summary(model, shape).layers[-1].receptive_field

    assert field(nn.Sequential(nn.Conv1d(2, 3, 5), nn.MaxPool1d(2)), (2, 40)) == (6,)
    assert field(nn.Conv3d(1, 1, (2, 3, 4)), (1, 8, 8, 8)) == (2, 3, 4)
    assert field(Net(lambda m, x: m.a(x.movedim(3, 1)), a=conv((3, 5))), (1, 9, 9, 4)) == (3, 5)
    assert field(Net(lambda m, x: m.a(x.view(-1, 4, 9, 9)), a=conv()), (2, 324)) == (3, 3)
    in_place = Net(lambda m, x: m.a(x.unsqueeze_(1).transpose_(2, 3)), a=nn.Conv2d(1, 1, (3, 5)))
    assert field(in_place, (2, 9, 9)) == (5, 3)
    assert field(Net(lambda m, x: m.a(x).permute(1, 2, 0), a=conv()), (4, 8, 8)) == (3, 3)
    assert field(conv(padding=1, padding_mode="circular"), (1, 4, 9, 9)) == (3, 3)
    assert field(
        torch.jit.trace(MODELS["strides"](), torch.rand(1, 4, 30, 30)), (1, 4, 30, 30)
    ) == (13, 5)


def test_an_input_too_large_to_hold():
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.MaxPool2d(2), nn.Flatten(), nn.LazyLinear(2))
    fields = [layer.receptive_field for layer in summary(model, (64, 3, 20_000, 20_000)).layers]
    assert fields == [(3, 3), (4, 4), (4, 4), (20_000, 20_000)]


def test_a_shared_layer_is_counted_once():
    layer = same(3)
    first, second = summary(nn.Sequential(layer, layer), (1, 4, 8, 8)).layers
    assert (first.parameters, second.parameters, second.is_shared) == (148, 0, True)
    assert second.receptive_field == (5, 5)


@pytest.mark.parametrize("needs_data", [False, True])
def test_the_model_is_left_alone(needs_data):
    def forward(m, x):
        m.calls.append(random.random())
        x = x + torch.randn(x.shape) if not needs_data or x.max() > 0 else x
        return m.lazy(outer(m.scaled(x)))

    def outer(x):
        return model.norm(x)  # the original, even in a copy

    scaled = nn.utils.spectral_norm(conv())
    parts = {"norm": nn.BatchNorm2d(4), "lazy": nn.LazyConv2d(2, 3), "scaled": scaled}
    model = Net(forward, calls=[], lock=threading.Lock(), **parts)
    model.scaled(torch.rand(1, 4, 3, 3))
    before = copy.deepcopy([model.norm.state_dict(), scaled.state_dict()])
    states = torch.get_rng_state(), random.getstate()
    found = summary(model, (1, 4, 8, 8))
    assert found.ok and found.layers[-1].parameters == 74, found
    torch.testing.assert_close(
        [model.norm.state_dict(), scaled.state_dict()], before, rtol=0, atol=0
    )
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert model.training and model.lazy.has_uninitialized_params() and not model.calls
    assert not any(module._forward_hooks for module in model.modules())


def unpadded_lenet(*head):
    stages = nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)
    return nn.Sequential(*stages, *head)


@pytest.mark.parametrize(
    ("head", "rows", "message"),
    [
        (
            [nn.Flatten(), nn.Dropout(), nn.Linear(256, 9)],
            6,
            "At layer 6: Linear expects 256 features and gets 16×5×5 = 400. Use in_features=400. "
            "An input of 28×28 would also fit.",
        ),
        ([nn.Linear(400, 9)], 4, "Flatten first, for 16×5×5 = 400"),
        ([Net(lambda m, x: x.view(-1, 256))], 4, "view expects 256 features and gets 16×5×5 = 400"),
        ([convpool.nn.Conv2d(8, 8, 1)], 4, "Conv2d expects 8 channels and gets 16"),
        ([nn.BatchNorm2d(1)], 4, "BatchNorm2d expects 1 channel and gets 16"),
        ([nn.Conv2d(16, 8, (6, 1))], 4, "expects planes of at least 6×1 and gets 5×5"),
        ([Net(lambda m, x: x + x[:, :3])], 5, "gets 1×16×5×5 and 1×3×5×5: 16 is not 3"),
        ([Net(lambda m, x: 1 / 0)], 4, "Net raised ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("shape", [(1, 1, 32, 32), (1, 32, 32)])
def test_shapes_that_do_not_fit(head, rows, message, shape):
    found = summary(unpadded_lenet(*head), shape)
    assert not found.ok and len(found.layers) == rows
    assert message in str(found) and message in found._repr_html_()


def test_a_view_that_cuts_examples_up():
    found = summary(unpadded_lenet(Net(lambda m, x: x.view(-1, 256))), (16, 1, 32, 32))
    assert "a batch of 16 into 25 rows of 256, but one example has 16×5×5 = 400" in str(found)


def test_names_stay_text():
    found = summary(
        Net(lambda m, x: m.parts["<b>\x1b"](x), parts=nn.ModuleDict({"<b>\x1b": conv()})), (4, 5, 5)
    )
    assert "&lt;b&gt;" in found._repr_html_() and "\x1b" not in str(found)


def test_bad_arguments():
    with pytest.raises(TypeError, match="not str"):
        summary("lenet", (1, 28, 28))
    with pytest.raises(ValueError, match="positive sizes"):
        summary(conv(), (1, 4, 0, 8))
    with pytest.raises(TypeError, match="input_shape takes integers"):
        summary(conv(), (1, 4, 8.5, 8))
