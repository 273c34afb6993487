"""What the weight kernels' speed rests on, held in their machine code for an H100."""

import json

import pytest

from tests.kernels.test_build import start

pytestmark = pytest.mark.slow

# An H100 issues 25 instructions in the time that it takes to move a decoded 4-bit weight.
MOST_INSTRUCTIONS = {
    "int4 decode": 17,
    "int4_zp decode": 17,
    "int4_zp product of 1": 7,
    "nf4 decode": 17,
    "nvfp4 decode": 22,
    "int4 product of 1": 7,
    "int4 product of 8": 21,
    "mxfp4 product of 1": 9,
    "mxfp4 product of 8": 22,
    "QuEST rounding and mask, hadamard 128": 150,
}


@pytest.fixture(scope="module")
def report():
    pytest.importorskip("triton")
    process = start("-m", "tests.kernels.weight_costs", *MOST_INSTRUCTIONS, TRITON_INTERPRET=0)
    output, errors = process.communicate()
    assert output, errors
    return json.loads(output)


@pytest.mark.parametrize("name", MOST_INSTRUCTIONS)
def test_few_instructions_wide_accesses_and_no_spills(report, name):
    cost = report["costs"][name]
    assert cost["instructions"] < MOST_INSTRUCTIONS[name]
    assert cost["wide_accesses"] >= 2
    assert not cost["spilled"]


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_a_further_token_adds_a_multiply_add_and_no_decode(report, format):
    one, eight = (report["costs"][f"{format} product of {tokens}"] for tokens in (1, 8))
    assert (eight["multiply_adds"] - one["multiply_adds"]) / 7 == pytest.approx(1, abs=0.05)
    assert (eight["instructions"] - one["instructions"]) / 7 < 2


def test_products_compile_for_four_counts_of_tokens_and_two_widths(report):
    assert report["compiles"] == [8, 8]


def test_quantizing_spills_nothing(report):
    assert report["spilled in quantizing"] == [0] * 6
