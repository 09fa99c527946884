"""A blocking partition reads back as it was written, or not at all."""

import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotyard.runner.exchange.frames import END, Cutter, Damaged, header
from slotyard.runner.exchange.partition_file import (
    BUFFER_BYTES,
    PartitionWriter,
    Unreadable,
    partition_name,
    read_partitions,
)

NAME = partition_name(3, 1, 7)


def write(directory, frames, subpartitions, buffer_bytes):
    writer = PartitionWriter(directory / NAME, subpartitions, buffer_bytes)
    for subpartition, frame in frames:
        writer.write(subpartition, frame)
    writer.finish()
    return writer.sizes


def read(directory, start, stop):
    cutter = Cutter()
    chunks = read_partitions(directory, 3, [(1, 7)], start, stop)
    *frames, end = [frame for chunk in chunks for frame in cutter.feed(chunk)]
    assert end is None
    return frames


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 4), st.binary(max_size=30))), st.integers(1, 200), st.data())
def test_each_subpartition_keeps_its_frames_in_order(tmp_path_factory, written, buffer_bytes, data):
    directory = tmp_path_factory.getbasetemp()
    written = [(at, bytes([at]) + frame) for at, frame in written]
    sizes = write(directory, written, 5, buffer_bytes)
    start = data.draw(st.integers(0, 5))
    stop = data.draw(st.integers(start, 5))

    by_subpartition = sorted(written, key=lambda each: each[0])
    found = sorted(read(directory, start, stop), key=lambda frame: frame[0])
    assert found == [frame for at, frame in by_subpartition if start <= at < stop]
    assert sizes == [sum(len(frame) for at, frame in written if at == each) for each in range(5)]


@settings(max_examples=40)
@given(st.lists(st.none() | st.binary(max_size=40)), st.integers(1, 60))
def test_frames_survive_any_chunking(frames, size):
    stream = b"".join(END if frame is None else header(frame) + frame for frame in frames)
    cutter = Cutter()
    assert [
        frame for at in range(0, len(stream), size) for frame in cutter.feed(stream[at : at + size])
    ] == frames


def test_every_truncation_and_every_changed_byte_is_noticed(tmp_path):
    write(tmp_path, [(0, b"one"), (1, b""), (2, b"three"), (0, b"four"), (2, END)], 3, 40)
    whole = (tmp_path / NAME).read_bytes()
    assert len(read(tmp_path, 0, 3)) == 5

    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ (1 << at % 8)]) + whole[at + 1 :]
        for content in (whole[:at], flipped, whole[:at].ljust(len(whole), b"\0")):
            (tmp_path / NAME).write_bytes(content)
            with pytest.raises((Unreadable, Damaged)):
                read(tmp_path, 0, 3)


def test_empty_is_not_the_same_as_missing_or_unfinished(tmp_path):
    with pytest.raises(Unreadable, match="is missing"):
        read(tmp_path, 0, 1)
    writer = PartitionWriter(tmp_path / NAME, 1, buffer_bytes=1)
    writer.write(0, b"written out, but never finished")
    writer.close()
    with pytest.raises(Unreadable, match="cut short"):
        read(tmp_path, 0, 1)

    write(tmp_path, [], 1, 1)
    assert read(tmp_path, 0, 1) == []
    with pytest.raises(Unreadable, match="it has 1 subpartitions"):
        read(tmp_path, 1, 2)


def test_thousands_of_subpartitions_share_one_bounded_buffer(tmp_path):
    frames = ((number % 5000, bytes(2000)) for number in range(10_000))
    tracemalloc.start()
    try:
        write(tmp_path, frames, 5000, BUFFER_BYTES)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * BUFFER_BYTES
    assert read(tmp_path, 4999, 5000) == [bytes(2000)] * 2
