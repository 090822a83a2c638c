import pytest
from kernel_sums import integer_sums
from numpy.testing import assert_array_equal


@pytest.mark.parametrize("bounded", [False, True], ids=["any bytes", "within 16-bit sums"])
def test_the_same_bytes_give_numpys_integer_sums_on_every_instruction_set(core, bounded):
    if "avx2" in core.__name__ and not bounded:
        pytest.skip("AVX2 bounds the norms of its operands")

    assert_array_equal(*integer_sums(core, bounded))
