import os
from io import BytesIO

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotyard import InvalidRequest, limits
from slotyard.entries import entries_in

lines = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff")).filter(str.strip)


def read(data):
    return entries_in(BytesIO(data), "list.txt")


@given(
    st.lists(lines, min_size=1),
    st.sampled_from(["\n", "\r\n", "\r", "\r\r\n", "\n \t\n"]),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_entries_survive_any_line_ending_and_encoding(entries, ending, ends_line, encoding):
    assert read((ending.join(entries) + ending * ends_line).encode(encoding)) == entries


@given(st.lists(st.binary().map(lambda data: b"x" + data.translate(None, b"\0\r\n")), min_size=1))
def test_bytes_that_are_not_utf8_are_kept(entries):
    assert list(map(os.fsencode, read(b"\n".join(entries)))) == entries


def test_joined_files_lose_each_byte_order_mark():
    assert read("a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig")) == ["a", "b"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "list.txt has no lines"),
        (b"\n \n", "list.txt has no lines"),
        (b"a\nb\0c\0", "list.txt:2: the line holds a NUL byte"),
        ("a\n".encode("utf-16-le"), "save the file as UTF-8"),
        ("a\n".encode("utf-16") + b"x", "starts as UTF-16, but is not"),
        pytest.param(b"a\n" + b"x" * (limits.ENTRY_BYTES + 1), "list.txt:2: .* limit", id="long"),
    ],
)
def test_unusable_file_is_refused_with_its_line(data, message):
    with pytest.raises(InvalidRequest, match=message):
        read(data)
