"""The examples that textbooks work by hand."""

import pytest
import torch

import convpool

# Each is a function, its input, its other arguments and the exact result.
VALUES = {
    "single channel": (
        convpool.corr2d,
        [[0, 1, 2], [3, 4, 5], [6, 7, 8]],
        {"kernel": [[0, 1], [2, 3]]},
        [[19, 25], [37, 43]],
    ),
    "batch of planes": (
        convpool.corr2d,
        [[[1, 2, 3], [4, 5, 6], [7, 8, 9]]],
        {"kernel": [[0, 1], [2, 3]]},
        [[[25, 31], [43, 49]]],
    ),
    "vertical edges": (
        convpool.corr2d,
        [
            [1, 1, 0, 0, 0, 0, 1, 1],
            [1, 1, 0, 0, 0, 0, 1, 1],
            [1, 1, 0, 0, 0, 0, 1, 1],
            [1, 1, 0, 0, 0, 0, 1, 1],
            [1, 1, 0, 0, 0, 0, 1, 1],
            [1, 1, 0, 0, 0, 0, 1, 1],
        ],
        {"kernel": [[1, -1]]},
        [
            [0, 1, 0, 0, 0, -1, 0],
            [0, 1, 0, 0, 0, -1, 0],
            [0, 1, 0, 0, 0, -1, 0],
            [0, 1, 0, 0, 0, -1, 0],
            [0, 1, 0, 0, 0, -1, 0],
            [0, 1, 0, 0, 0, -1, 0],
        ],
    ),
    "many channels in, one out": (
        convpool.corr2d,
        [[[0, 1, 2], [3, 4, 5], [6, 7, 8]], [[1, 2, 3], [4, 5, 6], [7, 8, 9]]],
        {"kernel": [[[0, 1], [2, 3]], [[1, 2], [3, 4]]]},
        [[56, 72], [104, 120]],
    ),
    "many channels in and out": (
        convpool.corr2d,
        [[[0, 1, 2], [3, 4, 5], [6, 7, 8]], [[1, 2, 3], [4, 5, 6], [7, 8, 9]]],
        {
            "kernel": [
                [[[0, 1], [2, 3]], [[1, 2], [3, 4]]],
                [[[1, 2], [3, 4]], [[2, 3], [4, 5]]],
                [[[2, 3], [4, 5]], [[3, 4], [5, 6]]],
            ]
        },
        [[[56, 72], [104, 120]], [[76, 100], [148, 172]], [[96, 128], [192, 224]]],
    ),
    "stride, padding and bias": (
        convpool.corr2d,
        [
            [
                [
                    [0, 1, 1, 0, 2],
                    [2, 2, 2, 2, 1],
                    [1, 0, 0, 2, 0],
                    [0, 1, 1, 0, 0],
                    [1, 2, 0, 0, 2],
                ],
                [
                    [1, 0, 2, 2, 0],
                    [0, 0, 0, 2, 0],
                    [1, 2, 1, 2, 1],
                    [1, 0, 0, 0, 0],
                    [1, 2, 1, 1, 1],
                ],
                [
                    [2, 1, 2, 0, 0],
                    [1, 0, 0, 1, 0],
                    [0, 2, 1, 0, 1],
                    [0, 1, 2, 2, 2],
                    [2, 1, 0, 0, 1],
                ],
            ]
        ],
        {
            "kernel": [
                [
                    [[-1, 1, 0], [0, 1, 0], [0, 1, 1]],
                    [[-1, -1, 0], [0, 0, 0], [0, -1, 0]],
                    [[0, 0, -1], [0, 1, 0], [1, -1, -1]],
                ],
                [
                    [[1, 1, -1], [-1, -1, 1], [0, -1, 1]],
                    [[0, 1, 0], [-1, 0, -1], [-1, 1, 0]],
                    [[-1, 0, 0], [-1, 0, 1], [-1, 0, 0]],
                ],
            ],
            "bias": [1, 0],
            "stride": 2,
            "padding": 1,
        },
        [[[[6, 7, 5], [3, -1, -1], [2, -1, 4]], [[2, -5, -8], [1, -4, -4], [0, -5, -5]]]],
    ),
    "max, stride 1": (
        convpool.pool2d,
        [[0, 1, 2], [3, 4, 5], [6, 7, 8]],
        {"size": [2, 2], "mode": "max"},
        [[4, 5], [7, 8]],
    ),
    "average, stride 1": (
        convpool.pool2d,
        [[0, 1, 2], [3, 4, 5], [6, 7, 8]],
        {"size": [2, 2], "mode": "avg"},
        [[2, 3], [5, 6]],
    ),
    "max, stride 2": (
        convpool.pool2d,
        [[[[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, 14, 15, 16]]]],
        {"size": [2, 2], "mode": "max", "stride": 2},
        [[[[6, 8], [14, 16]]]],
    ),
    "average, stride 2": (
        convpool.pool2d,
        [[[[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, 14, 15, 16]]]],
        {"size": [2, 2], "mode": "avg", "stride": 2},
        [[[[3.5, 5.5], [11.5, 13.5]]]],
    ),
    "max, window and stride 3": (
        convpool.pool2d,
        [[[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]]]],
        {"size": 3, "mode": "max", "stride": 3},
        [[[[10]]]],
    ),
    "max, padded, two channels": (
        convpool.pool2d,
        [
            [
                [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]],
                [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, 14, 15, 16]],
            ]
        ],
        {"size": 3, "mode": "max", "stride": 2, "padding": 1},
        [[[[5, 7], [13, 15]], [[6, 8], [14, 16]]]],
    ),
}


@pytest.mark.parametrize("name", VALUES)
def test_values(name):
    function, x, arguments, expected = VALUES[name]
    y = function(x, **arguments)
    assert y.dtype == torch.float32
    assert y.tolist() == expected


@pytest.mark.parametrize(
    ("x", "kernel", "stride", "padding", "expected"),
    [
        ((2, 8, 8), (3, 3), 1, 1, (2, 8, 8)),
        ((2, 8, 8), (3, 3), 2, 1, (2, 4, 4)),
        ((8, 8), (3, 5), (3, 4), (0, 1), (2, 2)),
        ((1, 2, 3, 3), (3, 2, 2, 2), 1, 0, (1, 3, 2, 2)),
        ((1, 1, 2, 2), (3, 1, 3, 3), 1, 1, (1, 3, 2, 2)),
        ((1, 256, 256), (3, 3), 1, 0, (1, 254, 254)),
    ],
)
def test_shapes(x, kernel, stride, padding, expected):
    y = convpool.corr2d(torch.rand(x), torch.rand(kernel), stride=stride, padding=padding)
    assert y.shape == expected


def test_the_edge_kernel_is_learned_from_its_output():
    _, x, _, y = VALUES["vertical edges"]
    layer = convpool.nn.Conv2d.from_weights([[0, 0]])
    x, y = torch.tensor([[x]], dtype=torch.float32), torch.tensor([[y]])
    for _ in range(10):
        layer.zero_grad()
        ((layer(x) - y) ** 2).sum().backward()
        layer.weight.data -= 0.03 * layer.weight.grad
    assert layer.weight.flatten().tolist() == pytest.approx([0.9885, -0.9885], abs=5e-5)


def test_lenet_layer_shapes():
    x, shapes = torch.rand(1, 1, 28, 28), []
    for layer in convpool.models.lenet():
        x = layer(x)
        shapes.append(tuple(x.shape))
    assert shapes == [
        (1, 6, 28, 28),
        (1, 6, 28, 28),
        (1, 6, 14, 14),
        (1, 16, 10, 10),
        (1, 16, 10, 10),
        (1, 16, 5, 5),
        (1, 400),
        (1, 120),
        (1, 120),
        (1, 84),
        (1, 84),
        (1, 10),
    ]
