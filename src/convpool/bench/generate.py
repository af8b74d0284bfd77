"""Further realistic shapes for each family, so that tuning cannot fit the listed ones alone.

Each family draws a layer for a batch of one. The batch is then drawn from those that keep the
work about as large as a real layer's.
"""

from collections.abc import Callable
from dataclasses import replace
from random import Random

from convpool.bench.cases import Case, Pair, TimedOperator
from convpool.bench.families import Family

BATCHES = (1, 2, 3, 4, 8, 12, 16, 32, 50, 64, 100, 128, 256)
FEW_CHANNELS = (1, 2, 3, 4, 6, 8, 10)
CHANNELS = (16, 20, 24, 32, 40, 48, 64, 72, 80, 96, 104, 128, 144, 160, 192, 256, 320, 384, 512)
SIDES = (7, 8, 10, 13, 14, 16, 17, 19, 20, 26, 28, 32, 35, 38, 40, 52, 56, 64, 75, 96, 112, 150)
PHOTO_SIDES = (224, 256, 299, 360, 480, 512, 601, 720, 768, 1024, 1080, 1333)

# Below this many numbers, a case would mostly time the call. The upper limits keep PyTorch's
# forward pass to tens of milliseconds; it is far from the FMA peak in the families named.
FEWEST_ELEMENTS, MOST_ELEMENTS = 100_000, 8_000_000
MOST_FLOPS = {Family.FILTER: 2e8, Family.DEPTHWISE: 5e8, Family.THIN: 1e9}
MOST_DENSE_FLOPS = 2e9


def generated_cases(family: Family, count: int, seed: int) -> list[Case]:
    """`count` shapes of one family. Asking for more leaves the first ones as they were."""
    random = Random(f"{family}/{seed}")
    return [
        replace(_draw(family, random), family=family, name=f"{family}-{seed}-{number}")
        for number in range(1, count + 1)
    ]


def _draw(family: Family, random: Random) -> Case:
    batches = BATCHES[:4] if family is Family.FILTER else BATCHES
    while True:
        layer = LAYERS[family](random)
        cases = [replace(layer, input_shape=(n, *layer.input_shape[1:])) for n in batches]
        if fitting := [case for case in cases if _is_realistic(case, family)]:
            return random.choice(fitting)


def _is_realistic(case: Case, family: Family) -> bool:
    return (
        min(case.output_shape) > 0
        and FEWEST_ELEMENTS <= case.elements <= MOST_ELEMENTS
        and case.flops <= MOST_FLOPS.get(family, MOST_DENSE_FLOPS)
    )


def _plane(random: Random, sides: tuple[int, ...] = SIDES, smallest: int = 1) -> Pair:
    """A square, or an oblong as wide or as tall as a photograph."""
    side = random.choice([side for side in sides if side >= smallest])
    longer = round(side * random.choice((1, 1, 1, 5 / 4, 4 / 3, 3 / 2, 16 / 9)))
    return (side, longer) if random.random() < 0.75 else (longer, side)


def _channels(random: Random, fewest: int = 16) -> Pair:
    """Channels in and out. Real layers keep the count, or change it by up to four times."""
    counts = [count for count in CHANNELS if count >= fewest]
    first = random.choice(counts)
    second = random.choice([count for count in counts if first / 4 <= count <= first * 4])
    return first, random.choice((first, second, second))


def _convolution(
    random: Random,
    channels: Pair,
    plane: Pair,
    kernel: Pair,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> Case:
    """Most layers pad to keep their size; some do not pad at all."""
    same = (kernel[0] - 1) // 2 * dilation, (kernel[1] - 1) // 2 * dilation
    padding = same if random.random() < 0.8 else (0, 0)
    window = kernel, (stride, stride), padding, (dilation, dilation)
    return Case(TimedOperator.CONV, (1, channels[0], *plane), channels[1], *window, groups)


def _square(random: Random, *sizes: int) -> Pair:
    size = random.choice(sizes)
    return size, size


def _filter(random: Random) -> Case:
    planes = random.choice((1, 1, 2, 3, 3))
    length = random.choice((5, 9, 15, 25, 41))
    square = _square(random, 3, 3, 3, 5, 5, 7, 9, 11, 15, 21)
    kernel = random.choice((square, square, square, square, (1, length), (length, 1)))
    plane = _plane(random, PHOTO_SIDES)
    return _convolution(random, (planes, planes), plane, kernel, groups=planes)


def _thin(random: Random) -> Case:
    few, many = random.choice(FEW_CHANNELS), random.choice((6, 10, *CHANNELS[:8]))
    plane = _plane(random, SIDES + PHOTO_SIDES[:3], smallest=12)
    if random.random() < 0.25:  # a network's last layer
        return _convolution(random, (many, few), plane, _square(random, 1, 3, 3, 5))
    kernel = _square(random, 3, 3, 3, 5, 5, 7)
    return _convolution(random, (few, many), plane, kernel, stride=random.choice((1, 1, 2)))


def _depthwise(random: Random) -> Case:
    stride, dilation = random.choice(((1, 1),) * 5 + ((2, 1), (2, 1), (1, 2)))
    if random.random() < 0.25:  # grouped
        groups = random.choice((4, 8, 13, 16, 32))
        channels = groups * random.choice((2, 4, 8, 16))
        kernel, multiplier = (3, 3), 1
    else:
        channels = groups = random.choice((10, *CHANNELS))
        kernel = _square(random, 3, 3, 3, 3, 5, 5, 7, 7, 9, 13)
        multiplier = random.choice((1,) * 7 + (2,))
    counts = channels, channels * multiplier
    return _convolution(random, counts, _plane(random), kernel, stride, dilation, groups)


def _wide(random: Random) -> Case:
    return _convolution(random, _channels(random, fewest=32), _plane(random, smallest=14), (3, 3))


def _dense(random: Random) -> Case:
    channels, plane = _channels(random), _plane(random)
    match random.choice(("1×1", "1×1", "strided", "dilated", "large", "narrow", "small map")):
        case "1×1":
            return _convolution(random, channels, plane, (1, 1))
        case "strided":
            return _convolution(random, channels, plane, _square(random, 1, 2, 3, 3, 3, 4), 2)
        case "dilated":
            return _convolution(random, channels, plane, (3, 3), dilation=random.choice((2, 3, 6)))
        case "large":
            kernel = random.choice(((5, 5), (5, 5), (1, 7), (7, 1)))
            return _convolution(random, channels, plane, kernel)
        case "narrow":
            channels = random.choice(CHANNELS[:3]), random.choice(CHANNELS[:6])
            return _convolution(random, channels, plane, (3, 3))
        case _:
            return _convolution(random, channels, _plane(random, (4, 5, 7, 8, 10, 13)), (3, 3))


def _pool(random: Random) -> Case:
    common = ((2, 2, 0),) * 3 + ((3, 2, 1), (3, 2, 1), (3, 2, 0), (3, 1, 1))
    kernel, stride, padding = random.choice((*common, (3, 3, 0), (4, 4, 0), (5, 1, 2), (9, 1, 4)))
    operator, channels = (
        random.choice((TimedOperator.MAX, TimedOperator.AVG)),
        _any_channels(random),
    )
    window = (kernel, kernel), (stride, stride), (padding, padding)
    return Case(operator, (1, channels, *_plane(random)), channels, *window)


def _any_channels(random: Random) -> int:
    return random.choice((3, 6, 10, *CHANNELS))


def _transposed(random: Random) -> Case:
    windows = (4, 2, 1), (4, 2, 1), (2, 2, 0), (2, 2, 0), (3, 2, 1), (5, 2, 2), (3, 1, 1)
    kernel, stride, padding = random.choice(windows)
    in_channels, out_channels = _channels(random)
    if random.random() < 0.2:  # a decoder's last layer
        out_channels = random.choice(FEW_CHANNELS)
    window = (kernel, kernel), (stride, stride), (padding, padding)
    return Case(TimedOperator.TRANSPOSED, (1, in_channels, *_plane(random)), out_channels, *window)


def _adaptive(random: Random) -> Case:
    operator = random.choice(
        (TimedOperator.ADAPTIVE_AVG, TimedOperator.ADAPTIVE_AVG, TimedOperator.ADAPTIVE_MAX)
    )
    channels, size = _any_channels(random), _square(random, 1, 1, 1, 2, 3, 4, 6, 7)
    return Case(operator, (1, channels, *_plane(random)), channels, size)


LAYERS: dict[Family, Callable[[Random], Case]] = {
    Family.FILTER: _filter,
    Family.THIN: _thin,
    Family.DEPTHWISE: _depthwise,
    Family.WIDE: _wide,
    Family.DENSE: _dense,
    Family.POOL: _pool,
    Family.TRANSPOSED: _transposed,
    Family.ADAPTIVE: _adaptive,
}
