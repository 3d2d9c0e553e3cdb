"""Seeded cases of `fuzz/arithmetic.py`: each elementwise function before each kind of use."""

import itertools

import pytest

from fuzz import arithmetic
from fuzz.arithmetic import EXPORTED, FUNCTIONS, NATIVE, SINKS, Case, Part


def check(count, seed, targets):
    for case in itertools.islice(arithmetic.cases(seed, targets), count):
        try:
            arithmetic.check(case)
        except AssertionError as error:
            error.add_note(repr(case))
            raise


@pytest.mark.usefixtures("always_shard")
@pytest.mark.parametrize("target", [*NATIVE, "cuda"])
def test_a_few_cases(target):
    check(5, len(target) + ord(target[0]), [target])


@pytest.mark.parametrize("bits", NATIVE)
@pytest.mark.parametrize("dtype", arithmetic.FLOATS)
def test_a_quotient_is_summed_over_every_tail(dtype, bits):
    parts = tuple(Part("divide", f"sum over {n}", dtype, (0, 0, 1), False) for n in (None, 2))
    for last in range(17, 33):
        arithmetic.check(Case(parts, (5, 1, last), dtype, bits, "fixed", 1, last))


@pytest.mark.slow
@pytest.mark.usefixtures("always_shard")
@pytest.mark.parametrize("seed", range(2))
def test_a_quarter_of_all_the_pairs(seed):
    check(len(FUNCTIONS) * len(SINKS) // 48, seed, NATIVE)


@pytest.mark.slow
@pytest.mark.parametrize("target", [*EXPORTED, "cuda"])
def test_other_targets(target):
    check(12, 2 + len(target), [target])
