"""Networks as torchvision, timm, transformers and diffusers publish them."""

import pytest
from published.checks import (
    assert_convolutions_are_fused,
    assert_freezes_alike,
    assert_trains_alike,
)
from published.families import FAMILIES, build

import convpool


@pytest.mark.parametrize("name", FAMILIES)
def test_accelerate(name):
    model, draw_inputs = build(name)
    accelerated = assert_trains_alike(model, draw_inputs)
    images, *others = draw_inputs()
    images.requires_grad_()  # as in the check, so that nothing is captured again
    description = convpool.describe(accelerated)
    assert_convolutions_are_fused(description, lambda: accelerated(images, *others))


@pytest.mark.parametrize("name", FAMILIES)
def test_freeze(name):
    model, draw_inputs = build(name)
    frozen = assert_freezes_alike(model, draw_inputs)
    inputs = draw_inputs()
    assert_convolutions_are_fused(frozen.describe(*inputs), lambda: frozen(*inputs))
