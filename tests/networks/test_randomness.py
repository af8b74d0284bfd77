"""Under one seed, programs draw the numbers that PyTorch does, and no others."""

import pytest
import torch
from networks.tracing import fused, traced
from torch import nn
from torch.nn import functional as F


def stochastic_depth(x):
    """As torchvision writes it."""
    return x * torch.empty(len(x), 1, 1, 1, dtype=x.dtype, device=x.device).bernoulli_(0.6).div_(
        0.6
    )


RANDOM = {
    "dropout": F.dropout,
    "in place": lambda x: F.dropout(x.flatten(1), 0.3, inplace=True),
    "channels": F.dropout2d,
    "alpha": lambda x: F.alpha_dropout(x, 0.2, training=True),
    "of a permutation": lambda x: F.dropout(x.permute(0, 2, 3, 1) * 2),
    "of a slice": lambda x: F.dropout(torch.cat([x, x], 1)[:, 2:7, ::2]),
    "twice": lambda x: F.dropout(F.dropout2d(x), 0.1),
    "torchvision's depth": stochastic_depth,
    "timm's depth": lambda x: x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.6).div_(0.6),
    "transformers' depth": lambda x: x.div(0.6) * (0.6 + torch.rand(len(x), 1, 1, 1)).floor_(),
    "noise": lambda x: x + torch.randn_like(x) * torch.rand_like(x) + torch.randn(x.shape[2:]),
}


def assert_same_draws(run, model, x):
    seen = []
    for each in run, model:
        torch.manual_seed(1)
        y = each(x)
        seen.append((y, y == 0, torch.autograd.grad(y.square().sum(), x), torch.get_rng_state()))
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", RANDOM)
def test_the_same_cells_are_dropped(name, layout):
    conv, x = nn.Conv2d(3, 4, 1), torch.randn(7, 3, 5, 6).to(memory_format=layout).requires_grad_()

    def model(x):
        return RANDOM[name](conv(x))

    assert_same_draws(fused(model, x), model, x)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.randint(5, x.shape),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ],
)
def test_pytorchs_own_draws_keep_their_turn(draw):
    conv, x = nn.Conv2d(3, 3, 1), torch.randn(2, 3, 5, 6, requires_grad=True)

    def model(x):
        return F.dropout(conv(x)) + draw(x)

    assert_same_draws(traced(model, x), model, x)
