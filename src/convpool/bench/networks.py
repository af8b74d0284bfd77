"""Well-known networks that no package publishes, in plain `torch.nn` as users would write them."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def lenet(
    activation: type[nn.Module] = nn.Sigmoid, pool: type[nn.Module] = nn.AvgPool2d
) -> nn.Sequential:
    """For 1×28×28 images."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), activation(), pool(2)),
        *(nn.Conv2d(6, 16, 5), activation(), pool(2)),
        nn.Flatten(),
        *(nn.Linear(400, 120), activation()),
        *(nn.Linear(120, 84), activation()),
        nn.Linear(84, 10),
    )


def lenet_relu() -> nn.Sequential:
    return lenet(nn.ReLU, nn.MaxPool2d)


class MnistNet(nn.Module):
    """The usual first network for 1×28×28 digits: 32 and 64 channels, with dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.hidden, self.scores = nn.Linear(64 * 12 * 12, 128), nn.Linear(128, 10)

    def forward(self, images: Tensor) -> Tensor:
        maps = F.max_pool2d(F.relu(self.second(F.relu(self.first(images)))), 2)
        features = F.relu(self.hidden(F.dropout(maps, 0.25, self.training).flatten(1)))
        return self.scores(F.dropout(features, 0.5, self.training))


class CifarNet(nn.Module):
    """LeNet as tutorials adapt it to 3×32×32 photographs."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList([nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5)])
        self.pool = nn.MaxPool2d(2)
        self.hidden = nn.ModuleList([nn.Linear(400, 120), nn.Linear(120, 84)])
        self.scores = nn.Linear(84, 10)

    def forward(self, x: Tensor) -> Tensor:
        for convolution in self.convolutions:
            x = self.pool(F.relu(convolution(x)))
        x = x.reshape(x.size(0), -1)
        for layer in self.hidden:
            x = F.relu(layer(x))
        return self.scores(x)


def batch_norm_net() -> nn.Sequential:
    """Two normalised 5×5 convolutions, for 1×28×28 images."""
    return nn.Sequential(
        *(*_normalised(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(*_normalised(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 10),
    )


class UNet(nn.Module):
    """Ronneberger, Fischer and Brox, 2015, made small: 16 to 128 channels, with LeakyReLU."""

    def __init__(self, classes: int = 2) -> None:
        super().__init__()
        widths = [16, 32, 64, 128]
        self.down = nn.ModuleList(_unet_block(*pair) for pair in pairwise([3, *widths]))
        narrowing = list(pairwise(reversed(widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in narrowing)
        self.up = nn.ModuleList(_unet_block(*pair) for pair in narrowing)
        self.scores = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skips.pop(), enlarge(x)], dim=1))
        return self.scores(x)


def _unet_block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(*_normalised(inputs, outputs, 3), nn.LeakyReLU(inplace=True)),
        *(*_normalised(outputs, outputs, 3), nn.LeakyReLU(inplace=True)),
    )


NOISE_CHANNELS = 100


def dcgan() -> nn.ModuleDict:
    """Radford, Metz and Chintala, 2015, for 3×64×64 images, with 64 to 512 channels."""
    return nn.ModuleDict({"generator": _generator(), "discriminator": _discriminator()})


def _generator() -> nn.Sequential:
    layers: list[nn.Module] = [nn.ConvTranspose2d(NOISE_CHANNELS, 512, 4, bias=False)]
    for inputs, outputs in pairwise([512, 256, 128, 64, 3]):
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True)]
        layers += [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)]
    return nn.Sequential(*layers, nn.Tanh())


def _discriminator() -> nn.Sequential:
    layers = [nn.Conv2d(3, 64, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, inplace=True)]
    for inputs, outputs in pairwise([64, 128, 256, 512]):
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs)]
        layers += [nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(512, 1, 4, bias=False), nn.Flatten())


def _normalised(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))
