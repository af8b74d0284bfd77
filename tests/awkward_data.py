"""Data that is unlike `randn`. Each kind takes a shape whose axis 1 counts channels."""

import torch


def outliers(shape):
    """A few huge numbers. Corners are as likely as all other places together."""
    x = torch.randn(shape)
    for size in (1e3, -1e4, 1e6):
        anywhere = [int(torch.randint(side, ())) for side in shape]
        corner = [int(torch.randint(2, ())) * (side - 1) for side in shape]
        x[*(corner if torch.rand(()) < 0.5 else anywhere)] = size
    return x


def offset(shape):
    return torch.randn(shape) + 300 * torch.randn(shape[1], 1, 1)


def after_relu(shape):
    """From half zeros in the first channel to nothing else in the last."""
    return (torch.randn(shape) - torch.linspace(0, 5, shape[1]).view(-1, 1, 1)).relu()


def units(channels):
    """A factor for each channel, from 1e-6 to 1e6. Multiply data by it, and divide weights."""
    return 10.0 ** torch.randint(-6, 7, (channels, 1, 1))


DATA = {"normal": torch.randn, "outliers": outliers, "offset": offset, "after_relu": after_relu}
