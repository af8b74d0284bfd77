import pytest
import torch
from torch.testing import assert_close

import convpool
from convpool.models import MODELS, fast, lenet


def seeded(name, *arguments, **options):
    torch.manual_seed(0)
    return MODELS[name](*arguments, **options)


@pytest.mark.parametrize("name", MODELS)
def test_the_twins_differ_in_their_layers_alone(name):
    ours, twin = seeded(name), seeded(name, backend="torch")
    for layer, original in zip(ours, twin, strict=True):
        assert type(original).__module__.startswith("torch.")
        kind = type(original).__name__
        assert type(layer) is getattr(convpool.nn, kind, type(original))
    assert_close(ours.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layer", "fans"), [(0, 25 + 150), (3, 150 + 400), (7, 400 + 120), (9, 120 + 84), (11, 84 + 10)]
)
def test_weights_fill_xaviers_range(layer, fans):
    bound = (6 / fans) ** 0.5
    assert 0.95 * bound < seeded("lenet")[layer].weight.abs().max() <= bound


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(1, 12, 12), (3, 13, 200), (3, 47, 64), (1, 225, 131)])
def test_any_image_size_fits_even_in_a_batch_of_one(name, shape):
    assert MODELS[name](7, shape, backend="torch")(torch.rand(1, *shape)).shape == (1, 7)


@pytest.mark.parametrize(
    ("name", "shape", "layers", "parameters"),
    [
        ("lenet", (1, 28, 28), 12, 61_706),
        ("lenet-relu", (3, 48, 64), 12, 282_806),
        ("fast", (1, 28, 28), 16, 96_554),
        ("fast", (3, 48, 64), 20, 133_482),
    ],
)
def test_the_networks_stay_as_checkpoints_know_them(name, shape, layers, parameters):
    model = MODELS[name](10, shape)
    assert (len(model), sum(p.numel() for p in model.parameters())) == (layers, parameters)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="convpool, triton, torch, not 'jax'"):
        lenet(backend="jax")
    with pytest.raises(ValueError, match="at least 12×12 pixels, not 11×30"):
        fast(10, (1, 11, 30))
