import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotyard.digits import number_in


@given(st.integers(0, 10**18 - 1))
def test_a_number_is_read_back(number):
    assert number_in(str(number)) == number


@pytest.mark.parametrize("text", ["", "-1", "+1", " 1", "1\n", "1_0", "1.0", "²", "٣", "9" * 19, "9" * 5000])
def test_anything_else_is_none(text):
    assert number_in(text) is None
