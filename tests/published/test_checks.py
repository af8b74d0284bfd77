"""The checks notice small faults, which are put into PyTorch's own model."""

from copy import deepcopy

import pytest
import torch
from published.checks import (
    assert_convolutions_are_fused,
    assert_freezes_alike,
    assert_trains_alike,
)
from published.families import build

import convpool


def scale_a_gradient(model):
    model.layer2[0].conv1.weight.register_hook(lambda gradient: 1.5 * gradient)


def scale_the_last_gradient(model):
    model.fc.weight.register_hook(lambda gradient: 1.001 * gradient)


def change_a_momentum(model):
    model.layer3[1].bn1.momentum = 0.101


def change_an_epsilon(model):
    model.bn1.eps = 1e-3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (scale_a_gradient, "1 wrong gradients\nlayer2.0.conv1.weight"),
        (scale_the_last_gradient, "1 wrong gradients\nfc.weight"),
        (change_a_momentum, "2 wrong values\nlayer3.1.bn1.running_mean"),
    ],
)
def test_a_fault_in_training_is_found(monkeypatch, fault, message):
    monkeypatch.setattr(convpool, "accelerate", lambda model: fault(model) or model)
    with pytest.raises(AssertionError, match=message):
        assert_trains_alike(*build("torchvision/resnet18"))


def test_a_fault_in_a_snapshot_is_found(monkeypatch):
    def freeze(model, example):
        change_an_epsilon(copy := deepcopy(model))
        return copy

    monkeypatch.setattr(convpool, "freeze", freeze)
    with pytest.raises(AssertionError, match="wrong values\noutput 0"):
        assert_freezes_alike(*build("torchvision/resnet18"))


@pytest.mark.parametrize(
    "description",
    [
        "Net: not captured",
        "Net: captured\n  fused    a:conv2d\n  PyTorch  cat,\n           b:conv2d",
        "fused: 2 layers\nconvpool: conv_transpose2d",
    ],
)
def test_an_unfused_convolution_is_found(description):
    with pytest.raises(AssertionError):
        assert_convolutions_are_fused(description, lambda: None)


def test_a_convolution_that_the_description_leaves_out_is_found():
    ones = torch.ones(1, 1, 3, 3)
    assert_convolutions_are_fused("fused: 2 layers", ones.relu)
    with pytest.raises(AssertionError, match="aten::convolution"):
        assert_convolutions_are_fused("fused: 2 layers", lambda: torch.conv2d(ones, ones))
