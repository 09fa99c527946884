import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slotyard import InvalidRequest
from slotyard.indexes import Indexes, parse_array

parts = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 40), st.integers(1, 9)), min_size=1, max_size=4)


def listed(indexes):
    return [indexes[subtask] for subtask in range(len(indexes))]


@settings(max_examples=300)
@given(parts, st.integers(0, 50))
@example([(0, 10, 2), (1, 10, 2)], 0)
def test_array_is_its_parts_in_order_unless_an_index_repeats(parts, throttle):
    text = ",".join(f"{first}-{first + span}:{step}" for first, span, step in parts)
    text += f"%{throttle}" if throttle else ""
    expected = [index for first, span, step in parts for index in range(first, first + span + 1, step)]

    if len(set(expected)) < len(expected):
        with pytest.raises(InvalidRequest, match="twice"):
            parse_array(text)
        return
    indexes, found = parse_array(text)
    assert (listed(indexes), found) == (expected, throttle)
    for index in range(102):
        assert indexes.subtask_of(index) == (expected.index(index) if index in expected else None)


@given(st.lists(st.integers(0, 40), min_size=1, unique=True))
def test_listed_indexes_keep_their_order(indexes):
    assert listed(Indexes.of(indexes)) == indexes


@pytest.mark.parametrize(
    "text", ["", "5-1", "1-", "-3", "1-9:0", "1,,2", "1-9%0", "1-9%", "a", "1..9", "0-10000000", "9" * 20]
)
def test_malformed_array_is_refused(text):
    with pytest.raises(InvalidRequest, match="array"):
        parse_array(text)


def test_largest_array_stays_one_range():
    assert parse_array("1-10000000")[0].ranges == (range(1, 10_000_001),)
