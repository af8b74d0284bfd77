"""Well-known networks, written with plain `torch.nn` as their users would write them."""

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


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_normalised(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *_normalised(outputs, outputs, 3),
        )
        self.shortcut = nn.Identity() if stride == 1 else _normalised(inputs, outputs, 1, stride)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch(x)
        y += self.shortcut(x)
        return self.relu(y)


def resnet18(classes: int = 1000) -> nn.Sequential:
    """He, Zhang, Ren and Sun, 2015."""
    layers = [*_normalised(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs, stride in [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]:
        layers += [ResidualBlock(inputs, outputs, stride), ResidualBlock(outputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.branch = nn.Sequential(
            *([*_normalised(inputs, wide, 1), nn.ReLU6(inplace=True)] if expansion > 1 else []),
            *_normalised(wide, wide, 3, stride, groups=wide),
            nn.ReLU6(inplace=True),
            *_normalised(wide, outputs, 1),
        )
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x) if self.has_shortcut else self.branch(x)


# Each stage's expansion, channels, blocks and first stride.
MOBILENET_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def mobilenet_v2(classes: int = 1000) -> nn.Sequential:
    """Sandler, Howard, Zhu, Zhmoginov and Chen, 2018."""
    channels = 32
    layers = [*_normalised(3, channels, 3, 2), nn.ReLU6(inplace=True)]
    for expansion, outputs, blocks, first_stride in MOBILENET_STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            layers.append(InvertedResidual(channels, outputs, stride, expansion))
            channels = outputs
    layers += [*_normalised(channels, 1280, 1), nn.ReLU6(inplace=True), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(1280, classes))


def _normalised(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))
