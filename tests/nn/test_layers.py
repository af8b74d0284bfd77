import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import convpool
from convpool import nn

LAYERS = [
    ("Conv2d", (4, 6, (3, 2), 2, 1, (1, 2), 2), {}),
    ("Conv2d", (4, 2, 4), {"padding": "same", "padding_mode": "circular", "bias": False}),
    ("Conv2d", (4, 2, 3), {"padding": (1, 2), "padding_mode": "replicate"}),
    ("ConvTranspose2d", (4, 6, 3, 2, 1, 1, 2), {}),
    ("MaxPool2d", (3, 2, 1), {"ceil_mode": True, "return_indices": True}),
    ("AvgPool2d", (3, 2, 1, True, False), {}),
    ("AdaptiveAvgPool2d", ((None, 3),), {}),
    ("AdaptiveMaxPool2d", (3, True), {}),
]


def build(module, name, args, kwargs, seed=0):
    torch.manual_seed(seed)
    return getattr(module, name)(*args, **kwargs).double()


@pytest.mark.parametrize(("name", "args", "kwargs"), LAYERS)
def test_a_layer_is_its_pytorch_twin(name, args, kwargs):
    ours, theirs = build(nn, name, args, kwargs), build(torch.nn, name, args, kwargs)
    x = torch.randn(2, 4, 8, 7, dtype=torch.float64)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert convpool.plan(ours, x).backend == "convpool"
    for layer in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(layer(x), theirs(x))


@pytest.mark.parametrize(("name", "args", "kwargs"), LAYERS[:4])
@pytest.mark.parametrize(("source", "target"), [(nn, torch.nn), (torch.nn, nn)])
def test_state_dicts_load_both_ways(name, args, kwargs, source, target):
    first, second = build(source, name, args, kwargs), build(target, name, args, kwargs, seed=1)
    second.load_state_dict(first.state_dict())
    x = torch.randn(2, 4, 8, 7, dtype=torch.float64)
    assert_close(second(x), first(x))


@pytest.mark.parametrize("name", sorted({name for name, _, _ in LAYERS}))
def test_the_arguments_are_pytorchs_and_the_extras_are_keywords(name):
    def positional(layer):
        parameters = inspect.signature(layer).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert positional(getattr(nn, name)) == positional(getattr(torch.nn, name))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda m: m.Conv2d(3, 4, 3, groups=2),
        lambda m: m.Conv2d(3, 4, 3, padding="full"),
        lambda m: m.Conv2d(3, 4, 3, padding_mode="wrap"),
        lambda m: m.ConvTranspose2d(3, 4, 3, padding_mode="reflect"),
        lambda m: m.ConvTranspose2d(1, 1, 3, 2)(torch.ones(1, 1, 2, 2), output_size=(9, 9)),
    ],
)
@pytest.mark.parametrize("module", [nn, torch.nn])
def test_mistakes_are_value_errors(mistake, module):
    with pytest.raises(ValueError):
        mistake(module)


@pytest.mark.parametrize(("padding", "size"), [(1, (8, 7)), (((0, 1), (2, 0)), (9, 7))])
def test_output_size(padding, size):
    layer = nn.ConvTranspose2d(1, 1, 3, 2, padding)
    assert layer(torch.ones(1, 1, 4, 4), output_size=(1, 1, *size)).shape[2:] == size


def test_layers_pass_their_extras_on():
    x, options = torch.randn(1, 2, 7, 7), {"padding_mode": "symmetric", "algorithm": "direct"}
    layer = nn.Conv2d(2, 2, 3, 2, [[0, 1], [9, 2]], **options)
    expected = convpool.conv2d(x, layer.weight, layer.bias, 2, ((0, 1), (9, 2)), **options)
    assert torch.equal(layer(x), expected)
    assert "padding=((0, 1), (9, 2)), padding_mode=symmetric, algorithm=direct" in repr(layer)
    assert nn.Conv2d(2, 2, 3, 2, "same")(x).shape == (1, 2, 4, 4)
    assert torch.equal(nn.AvgPool2d(2, dilation=3)(x), convpool.avg_pool2d(x, 2, dilation=3))


def test_from_weights_copies_and_draws_no_random_numbers():
    weight, x = np.ones((4, 1, 2, 2)), torch.ones(1, 2, 2, 2, dtype=torch.float64)
    state = torch.get_rng_state()
    layer = nn.Conv2d.from_weights(weight, [1, 2, 3, 4], groups=2)
    weight[:] = 0
    assert torch.equal(torch.get_rng_state(), state)
    assert (layer.in_channels, layer.out_channels, layer.kernel_size) == (2, 4, (2, 2))
    assert layer(x).flatten().tolist() == [5, 6, 7, 8]
    assert all(parameter.requires_grad for parameter in layer.parameters())
    assert nn.Conv2d.from_weights(weight, dtype=torch.float32).weight.dtype == torch.float32


@pytest.mark.parametrize(("weight", "bias"), [([1, 2], None), ([[1, 2]], [1, 2])])
def test_from_weights_refuses_wrong_shapes(weight, bias):
    with pytest.raises(convpool.GeometryError):
        nn.Conv2d.from_weights(weight, bias)


def test_parametrised_weights_train():
    layers = [build(module, *LAYERS[0]) for module in (nn, torch.nn)]
    x = torch.randn(2, 4, 8, 7, dtype=torch.float64)
    for layer in layers:
        torch.nn.utils.parametrizations.weight_norm(layer)(x).sin().sum().backward()
    assert_close(*([p.grad for p in layer.parameters()] for layer in layers))
