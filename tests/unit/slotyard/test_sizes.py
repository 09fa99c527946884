from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotyard import InvalidRequest, limits
from slotyard.sizes import format_size, parse_cpus, parse_size


@given(st.integers(0, 4000), st.integers(1, 5), st.booleans(), st.sampled_from(["", "B"]), st.data())
def test_units_are_binary_with_an_i_and_decimal_without_in_any_case(count, power, binary, byte, data):
    unit = "KMGTP"[power - 1] + "i" * binary + byte
    typed = "".join(data.draw(st.sampled_from([letter.lower(), letter.upper()])) for letter in unit)

    assert parse_size(f"{count}{typed}", "memory") == count * (1024 if binary else 1000) ** power


@pytest.mark.parametrize(
    ("text", "size"), [("1.5Gi", 3 << 29), (" .5 G ", 500_000_000), ("100B", 100), (0, 0), (1 << 20, 1 << 20)]
)
def test_other_spellings(text, size):
    assert parse_size(text, "memory") == size


@given(st.integers(1, limits.MIB - 1))
def test_small_bare_number_is_refused_with_both_readings(number):
    with pytest.raises(InvalidRequest, match=f"{number} bytes or, as in Slurm, {number} megabytes"):
        parse_size(number, "memory")


@pytest.mark.parametrize("text", ["", "-1G", "1,5G", "4Gii", "G", "1e9", "٤G", "9999999P", True])
def test_malformed_size_is_refused(text):
    with pytest.raises(InvalidRequest, match="memory"):
        parse_size(text, "memory")


@given(st.integers(0, 2**60))
def test_printed_size_reads_back_within_its_rounding(size):
    assert parse_size(format_size(size), "memory") == pytest.approx(size, rel=0.05)


@given(st.text("0123456789.-eEkKgGiIbB nfa_", max_size=12))
def test_any_text_is_in_range_or_refused(text):
    with suppress(InvalidRequest):
        assert 0 <= parse_size(text, "memory") <= limits.AMOUNT
    with suppress(InvalidRequest):
        assert 1 <= parse_cpus(text, "cpus") <= 10**9


@given(st.integers(10, 10**9))
def test_cpus_are_exact_to_a_thousandth(thousandths):
    assert parse_cpus(f"{thousandths // 1000}.{thousandths % 1000:03}", "cpus") == thousandths
    assert parse_cpus(f"{thousandths}m", "cpus") == thousandths


@pytest.mark.parametrize(
    "value", ["nan", "inf", "0", "-1", "5m", "500M", "m", None, pytest.param(10**400, id="huge")]
)
def test_malformed_cpus_are_refused(value):
    with pytest.raises(InvalidRequest, match="cpus"):
        parse_cpus(value, "cpus")
