from math import prod

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from convpool.bench.cases import TimedOperator, listed_cases
from convpool.bench.choose import custom_case, family_cases
from convpool.bench.families import Family
from convpool.bench.generate import MOST_ELEMENTS, generated_cases


def belongs(case):
    """The families' definitions, written apart from the generator."""
    channels = case.input_shape[1], case.out_channels
    if case.operator.is_adaptive:
        return Family.ADAPTIVE
    if case.operator is not TimedOperator.CONV:
        return Family.TRANSPOSED if case.operator.has_weights else Family.POOL
    if max(channels) <= 3 and case.groups == channels[0] and min(case.input_shape[2:]) >= 224:
        return Family.FILTER
    if case.groups > 1:
        return Family.DEPTHWISE
    if min(channels) < 16:
        return Family.THIN
    plain = (case.kernel, case.stride, case.dilation) == ((3, 3), (1, 1), (1, 1))
    wide = plain and min(channels) >= 32 and min(case.input_shape[2:]) >= 14
    return Family.WIDE if wide else Family.DENSE


@pytest.mark.parametrize("family", Family)
def test_cases_lie_in_their_family(family):
    listed = [case for case in listed_cases() if case.family == family]
    generated = generated_cases(family, 100, seed=1)
    assert listed
    assert {belongs(case) for case in listed + generated} == {family}
    assert max(case.elements for case in generated) <= MOST_ELEMENTS
    assert any(case.input_shape[2] != case.input_shape[3] for case in generated)


def test_shapes_and_flops_are_those_that_pytorch_finds():
    for case in listed_cases() + family_cases([], [], generate=8, seed=2):
        shapes = [case.input_shape] + [case.weight_shape] * case.operator.has_weights
        operands = [torch.empty(shape, device="meta") for shape in shapes]
        with FlopCounterMode(display=False) as counter:
            output = getattr(functional, case.operator)(*operands, **case.options)
        assert output.shape == case.output_shape, case
        assert counter.get_total_flops() == case.flops, case
        assert case.elements == sum(map(prod, [*shapes, output.shape]))


def test_a_seed_and_a_name_find_a_generated_case_again():
    few, many = (generated_cases(Family.THIN, count, seed=5) for count in (3, 9))
    assert few == many[:3]
    assert family_cases([], ["thin-5-2"], generate=3, seed=5) == [few[1]]
    assert list(map(str, few)) != list(map(str, generated_cases(Family.THIN, 3, seed=6)))


def test_names_take_wildcards():
    names = [case.name for case in family_cases([Family.THIN], ["lenet*"], 0, 0)]
    assert names == ["lenet-1", "lenet-2"]


@pytest.mark.parametrize("text", ["2x3x8x9", "2,3,8,9", "(2, 3, 8, 9)", "2 × 3 × 8 × 9", "2 3 8 9"])
def test_a_shape_may_be_typed_in_any_usual_way(text):
    assert custom_case(text).input_shape == (2, 3, 8, 9)


def test_a_pool_strides_by_its_kernel():
    assert custom_case("1x1x8x9", TimedOperator.MAX, kernel="2x3").output_shape == (1, 1, 4, 3)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("3x8x8", {}, "--shape takes"),
        ("0x3x8x8", {}, "--shape takes whole numbers from 1"),
        ("1x3x8x8", {"stride": "0"}, "--stride takes"),
        ("1x3x8x8", {"padding": "-1"}, "--padding takes"),
        ("1x3x8x8", {"kernel": "9"}, "does not fit"),
        ("1x3x8x8", {"groups": 2}, "must divide"),
        ("1x3x8x8", {"operator": TimedOperator.AVG, "dilation": "2"}, "takes no --dilation"),
        ("1x3x8x8", {"operator": TimedOperator.MAX, "out_channels": 2}, "takes no --out-channels"),
        ("9999x999x999x999", {}, "the limit is"),
    ],
)
def test_impossible_shapes_are_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        custom_case(shape, **options)
