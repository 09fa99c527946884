from contextlib import suppress
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotyard import InvalidRequest, limits
from slotyard.durations import format_duration, parse_duration


@given(st.integers(0, 3000), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_every_spelling_gives_the_same_seconds(days, hours, minutes, seconds):
    span = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    spellings = [
        span,
        span.total_seconds(),
        f"{days}d{hours}h{minutes}m{seconds}s",
        f" {days}D {hours}H {minutes}M {seconds}S ",
        f"{days}-{hours:02}:{minutes:02}:{seconds:02}",
        f"{days * 24 + hours}:{minutes:02}:{seconds:02}",
        format_duration(span.total_seconds()),
    ]

    assert {parse_duration(each, "time") for each in spellings} == {span.total_seconds()}


@pytest.mark.parametrize(("text", "seconds"), [("0", 0), ("1.5h", 5400), ("250ms", 0.25), ("1w", 604_800)])
def test_other_spellings(text, seconds):
    assert parse_duration(text, "time") == seconds


@pytest.mark.parametrize(("text", "ways_out"), [("60", "60s or 60m"), ("1:30", "1h30m or 1m30s")])
def test_what_slurm_reads_differently_is_refused_with_both_readings(text, ways_out):
    with pytest.raises(InvalidRequest, match=f"as in Slurm.*\nwrite {ways_out}"):
        parse_duration(text, "time")


@pytest.mark.parametrize(
    "value", ["", "1h30", "-1s", "1:75:00", "1,5h", "600w", -1, float("nan"), True, None]
)
def test_malformed_duration_is_refused(value):
    with pytest.raises(InvalidRequest, match="time"):
        parse_duration(value, "time")


@given(st.text("0123456789.:- smhdw", max_size=14))
def test_any_text_is_in_range_or_refused(text):
    with suppress(InvalidRequest):
        assert 0 <= parse_duration(text, "time") <= limits.DURATION_SECONDS
