import pytest
import torch
from ops.oracle import check
from torch.nn import functional as F

from convpool import reference


@pytest.mark.parametrize("options", [(), (2, 1), ((1, 2), (2, 0), (2, 1))])
@pytest.mark.parametrize("groups", [1, 2])
def test_conv2d(options, groups):
    check(
        lambda *tensors: reference.conv2d(*tensors, *options, groups=groups),
        lambda *tensors: F.conv2d(*tensors, *options, groups=groups),
        *(torch.randn(shape).double() for shape in [(2, 4, 5, 4), (4, 4 // groups, 3, 2), (4,)]),
    )


@pytest.mark.parametrize("options", [(2,), (3, 2, 1), ((2, 3), (1, 2), (1, 0))])
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_pooling(name, options):
    ours, theirs = getattr(reference, name), getattr(F, name)
    with_ties = torch.randint(3, (2, 2, 5, 6)).double()
    check(lambda x: ours(x, *options), lambda x: theirs(x, *options), with_ties)


def test_shapes_that_do_not_fit():
    with pytest.raises(ValueError, match="3 cells does not fit in 2"):
        reference.max_pool2d(torch.ones(1, 1, 2, 2), 3)
    with pytest.raises(ValueError, match="3 channels, not 2"):
        reference.conv2d(torch.ones(1, 3, 2, 2), torch.ones(1, 2, 1, 1))
