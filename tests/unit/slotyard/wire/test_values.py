import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotyard import InvalidRequest
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import duration, escape, readable, seconds_of, unescape


@given(st.binary().map(lambda data: data.replace(b"\0", b"")))
def test_any_bytes_but_nul_cross_the_wire(data):
    sent = pb.Command(argv=[escape(os.fsdecode(data))]).SerializeToString()

    assert unescape(pb.Command.FromString(sent).argv[0]) == data


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_valid_text_is_left_as_it_is(text):
    assert escape(text) == readable(text) == text


@pytest.mark.parametrize("text", ["\0", "a\0zz", "\0" + "00", "\0" + "2f", "\0f"])
def test_nul_that_marks_no_high_byte_is_refused(text):
    with pytest.raises(InvalidRequest, match="NUL"):
        unescape(text)


def test_text_that_no_bytes_stand_for_is_refused():
    with pytest.raises(InvalidRequest, match="cannot be passed to a program"):
        escape("\ud800")


@given(st.floats(0, 1e8))
def test_duration_keeps_its_microseconds(seconds):
    assert seconds_of(duration(seconds)) == pytest.approx(seconds, rel=0, abs=1e-6)
