"""A snapshot gives what the model gives in float64, and runs as few steps as it should."""

from copy import deepcopy

import pytest
import torch
from frozen_checks import Forward, assert_matches, steps, trained
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import convpool
from convpool import freeze
from convpool.bench import networks


def conv_norm(inputs=3, outputs=8, *args, **options):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, *args or [3], **options), nn.BatchNorm2d(outputs)
    )


@pytest.mark.parametrize(
    ("build", "shape", "layers"),
    [
        (networks.MnistNet, (2, 1, 28, 28), 11),
        (networks.CifarNet, (2, 3, 32, 32), 12),
        (convpool.models.lenet, (2, 1, 28, 28), 12),
        (lambda: convpool.accelerate(networks.batch_norm_net()), (2, 1, 28, 28), 10),
        (lambda: convpool.accelerate(networks.CifarNet()), (2, 3, 32, 32), 12),
    ],
)
def test_a_network_becomes_one_program(build, shape, layers):
    model, x = trained(build()), torch.randn(shape)
    frozen = freeze(model, x)
    assert_matches(frozen, model, torch.randn(shape))
    assert steps(frozen, x) == [f"fused: {layers} layers"]


def outline(frozen, x):
    """The steps of a call, without each program's count of layers."""
    return ["fused" if step.startswith("fused") else step for step in steps(frozen, x)]


SCALES = torch.linspace(0.5, 2, 8).reshape(8, 1, 1)

# What follows a convolution and its batch norm, and the steps that the whole should take.
TAILS = {
    "clamp": (lambda y: y.clamp(0, 0.5), ["fused"]),
    "one-sided clamps": (lambda y: y.clamp(max=0.3).clamp_min(-0.2).clamp(min=0), ["fused"]),
    "in place": (lambda y: F.relu6(F.silu(y, True).add_(y), True).tanh_(), ["fused"]),
    "gelu": (lambda y: F.gelu(F.gelu(y), approximate="tanh"), ["fused"]),
    "scaled": (lambda y: (y * SCALES).add(SCALES, alpha=2).sub(1, alpha=3) / 4, ["fused"]),
    "mean": (lambda y: y.mean((-1, -2)), ["fused"]),
    "squeezed mean": (lambda y: y.mean((2, 3), keepdim=True).squeeze(), ["fused"]),
    "max": (lambda y: F.adaptive_max_pool2d(F.max_pool2d(y, 3, 2, 1, 1, True), 2), ["fused"]),
    "average": (lambda y: F.avg_pool2d(y, 3, 2, 1, True, False), ["fused"]),
    "two results": (lambda y: {"maps": y, "more": [y.relu(), None, 3]}, ["fused"]),
    "scaled columns": (lambda y: y * SCALES.flatten(), ["fused"]),
    "softmax": (lambda y: y.softmax(1), ["fused", "PyTorch: softmax"]),
    "broadcast sum": (lambda y: y + y.mean((2, 3), True), ["fused"]),
    "scaled sum": (lambda y: y.add(y.relu(), alpha=2), ["fused"]),
    "crossed clamp": (lambda y: y.clamp(1, 0.5), ["fused", "PyTorch: clamp"]),
}


@pytest.mark.parametrize("name", TAILS)
def test_what_is_fused_and_what_is_left(name):
    tail, expected = TAILS[name]
    model, x = trained(nn.Sequential(conv_norm(), Forward(tail))), torch.randn(2, 3, 11, 10)
    frozen = freeze(model, x)
    assert_matches(frozen, model, x)
    assert outline(frozen, x) == expected


def write_through_a_view(x, layer):
    y = layer(x)
    y[:, :4].mul_(2)
    return y.relu()


def read_an_earlier_view(x, layer):
    y = layer(x)
    flat = y.flatten(1)
    y.relu_()
    return flat


def write_through_dropout(x, layer):
    y = layer(x)
    F.dropout(y, training=False).relu_()
    return y + 1


def keep_a_copy(x, layer):
    y = layer(x)
    before = y.clone()
    y.relu_()
    return y - before


def assign_a_slice(x, layer):
    y = layer(F.pad(x, (0, 1, 0, 1)))
    y[:, 0] = 0
    return F.max_pool2d(y, 2).view(len(y), -1)


def use_before_and_after_the_norm(x, layer):
    y = layer[0](x)
    return layer[1](y) + y


def share_weights(x, layer):
    return layer(x) + layer[0](x.flip(2))


def gate(x, layer):
    y = F.hardswish(layer(x), inplace=True)
    return torch.cat([y * y.mean((2, 3), keepdim=True).sigmoid(), F.leaky_relu(y)], 1)


def filter_by_the_input(x, layer):
    return F.conv2d(layer(x), x[:, :1, :2, :2].repeat(1, 8, 1, 1))


def select_by_value(x, layer):
    y = layer(x)
    return y[y > 0.5], F.max_pool2d(y, 2, return_indices=True)


def without_gradients(x, layer):
    with torch.no_grad():
        y = layer(x)
    return y.to(x.dtype).detach().contiguous().transpose(1, 2)


def branch_on_a_value(x, layer):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (layer(x),))


@pytest.mark.parametrize(
    "forward",
    [
        *(write_through_a_view, read_an_earlier_view, write_through_dropout, keep_a_copy),
        *(assign_a_slice, use_before_and_after_the_norm, share_weights, gate),
        *(filter_by_the_input, select_by_value, without_gradients),
    ],
)
def test_awkward_code_keeps_its_meaning(forward):
    model, x = trained(Forward(forward, conv_norm())), torch.randn(2, 3, 9, 8)
    assert_matches(freeze(model, x), model, torch.randn_like(x))


def test_a_branch_written_with_cond_is_taken_anew_each_call():
    model, x = trained(Forward(branch_on_a_value, conv_norm())), torch.rand(2, 3, 9, 8)
    frozen = freeze(model, x)
    with torch.no_grad():
        torch.testing.assert_close(frozen(x), model.layers[0](x).sin())
        torch.testing.assert_close(frozen(-x), model.layers[0](-x).cos())


def test_a_write_to_a_slice_leaves_a_program_on_either_side():
    model, x = trained(Forward(assign_a_slice, conv_norm())), torch.randn(2, 3, 9, 8)
    found = outline(freeze(model, x), x)
    assert (found[0], found[-1]) == ("fused", "fused")
    assert not any("norm" in step for step in found)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (lambda: [nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 6, 3)], ["fused"]),
        (lambda: [nn.Conv2d(4, 6, 4, padding="same"), nn.BatchNorm2d(6, affine=False)], ["fused"]),
        (lambda: [conv_norm(4, 6, 3, padding=1, padding_mode="circular")], ["fused"]),
        (lambda: [nn.ReLU(), nn.Flatten(), nn.Linear(288, 5), nn.BatchNorm1d(5)], ["fused"]),
        (lambda: [nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, 3))], ["fused"]),
        (lambda: [nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 6, 3))], ["fused"]),
        (lambda: [convpool.nn.Conv2d(4, 6, 3, stride=2, padding="same")], ["fused"]),
        (
            lambda: [nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.BatchNorm2d(6)],
            ["fused"],
        ),
        (
            lambda: [nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6, track_running_stats=False)],
            ["fused"],
        ),
        (
            lambda: [nn.Linear(8, 4), nn.BatchNorm2d(4)],
            ["fused"],
        ),
    ],
)
def test_layers(layers, expected):
    model, x = trained(nn.Sequential(*layers())), torch.randn(2, 4, 9, 8)
    frozen = freeze(model, x)
    assert_matches(frozen, model, x)
    assert outline(frozen, x) == expected


@settings(max_examples=12)
@given(
    widths=st.tuples(*[st.integers(-1, 3)] * 4),
    mode=st.sampled_from(["constant", "reflect", "replicate", "circular"]),
    fill=st.sampled_from([0, 0, 1.5]),
    own=st.integers(0, 1),
    stride=st.integers(1, 2),
)
def test_padding_calls(widths, mode, fill, own, stride):
    fill = fill if mode == "constant" else None
    pad = Forward(lambda x: F.pad(x, widths, mode, fill))
    model, x = trained(nn.Sequential(pad, conv_norm(3, 4, 3, stride, own))), torch.randn(1, 3, 7, 8)
    frozen = freeze(model, x)
    assert_matches(frozen, model, x)
    if min(widths) >= 0 or mode == "constant":
        assert outline(frozen, x) == ["fused"]
    if min(widths) >= 0 and not fill and (mode == "constant" or not own):
        assert "4×3×3×3" in frozen.describe(x).splitlines()[1]  # no padded copy comes first


def test_folding_is_done_in_float64():
    layer = conv_norm(1, 64, 1).eval()
    with torch.no_grad():
        layer[0].bias.uniform_(1000, 2000)  # in float32, its product would lose the difference
        layer[1].running_mean.copy_(layer[0].bias + torch.rand(64))
        layer[1].running_var.uniform_(0.5, 2)
    x = torch.zeros(1, 1, 2, 2)
    assert torch.equal(freeze(layer, x)(x), deepcopy(layer).double()(x.double()).float())


def test_a_layers_algorithm_is_kept():
    x = torch.randn(1, 64, 28, 28)
    for algorithm in ("direct", "winograd"):
        frozen = freeze(convpool.nn.Conv2d(64, 64, 3, padding=1, algorithm=algorithm), x)
        assert ("winograd" in frozen.describe(x).lower()) == (algorithm == "winograd")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(dtype):
    model, x = trained(conv_norm()).to(dtype), torch.randn(2, 3, 9, 8, dtype=dtype)
    result = freeze(model, x)(x)
    assert result.dtype == dtype
    exact = deepcopy(model).double()(x.double())
    assert (result - exact).abs().max() < 8 * torch.finfo(dtype).eps * exact.abs().max()


@pytest.mark.parametrize("kind", ["ResNet", "MobileNetV2"])
def test_the_models_of_transformers(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]},
        "MobileNetV2": {"depth_multiplier": 0.25, "initializer_range": 0.2},
    }
    config = getattr(transformers, f"{kind}Config")(num_labels=5, **sizes[kind])
    model = trained(getattr(transformers, f"{kind}ForImageClassification")(config))
    x = torch.randn(1, 3, 64, 64)
    frozen = freeze(model, {"pixel_values": x})
    assert type(frozen(pixel_values=x)) is type(model(x))
    assert len(steps(frozen, pixel_values=x)) == 1
    assert_matches(frozen, model, pixel_values=x)
    # MobileNet's padding depends on whether each size is odd.
    assert_matches(frozen, model, torch.randn(1, 3, 45, 50), output_hidden_states=True)
