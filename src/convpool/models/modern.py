"""A small network of today's parts: 3×3 convolutions, batch norm, ReLU and max pooling."""

from torch.nn import BatchNorm2d, Flatten, Linear, Module, ReLU, Sequential

from convpool.models.twins import MNIST_SHAPE, Backend, ImageShape, check_shape, layers_of

LARGEST_LAST_MAP = 8 * 8  # pixels


def fast(
    classes: int = 10, image_shape: ImageShape = MNIST_SHAPE, *, backend: Backend = "convpool"
) -> Sequential:
    """Return four convolutions and a linear layer, for images of shape (N, *image_shape).

    Images above 32×32 get another convolution and pooling for each doubling, so that the last
    layer stays small and sees whole objects. `backend="torch"` builds the PyTorch twin.
    """
    layers = layers_of(backend)

    def block(inputs: int, outputs: int, pool: bool) -> list[Module]:
        conv = layers.Conv2d(inputs, outputs, kernel_size=3, padding=1, bias=False)
        # Pooling comes first, which leaves batch norm and ReLU a quarter of the pixels.
        pooling = [layers.MaxPool2d(kernel_size=2)] if pool else []
        return [conv, *pooling, BatchNorm2d(outputs), ReLU()]

    check_shape(image_shape)
    channels, height, width = image_shape
    body = [
        *block(channels, 32, pool=True),  # 32×14×14, from a 28×28 image
        *block(32, 32, pool=False),
        *block(32, 64, pool=True),  # 64×7×7
    ]
    height, width = height // 4, width // 4
    while height * width > LARGEST_LAST_MAP and min(height, width) >= 4:
        body += block(64, 64, pool=True)
        height, width = height // 2, width // 2
    body += block(64, 64, pool=False)
    return Sequential(*body, Flatten(), Linear(64 * height * width, classes))
