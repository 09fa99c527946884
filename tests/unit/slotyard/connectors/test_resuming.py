"""Streaming sources stop at any record, and go on at any parallelism."""

import gzip
import json
import os
import random
import threading
from pathlib import Path

import pytest

from slotyard.errors import InvalidRequest
from slotyard.flow.connectors import Source, file_sink, file_source, refuse_own_output, user_source
from slotyard.runner.connectors.base import Records
from slotyard.runner.connectors.csv_files import CsvSource
from slotyard.runner.connectors.file_stream import FileStream
from slotyard.runner.connectors.jsonl import JsonlSource
from slotyard.runner.connectors.parquet import ParquetSource
from slotyard.runner.connectors.sequence import SequenceStream
from slotyard.runner.connectors.text import TextSink, TextSource
from slotyard.runner.program import OperatorFailed
from tests.readers import drain, read_with_restarts
from tests.support import until


class Listed(list):
    def between(self, start, stop):
        yield Records("", self[start : min(stop, start // 7 * 7 + 7)])


class Counter(Source):
    def __init__(self, splits=(0, 1, "a", "b"), stop=20):
        self.listed, self.stop, self.acknowledged = list(splits), stop, []

    def splits(self):
        return self.listed

    def read(self, split, position):
        for number in range(position or 0, self.stop):
            yield (split, number), number + 1

    def acknowledge(self, split, position):
        self.acknowledged.append((split, position))


def write_lines(rng, kind, name):
    """Returns what should be read at each position."""
    expected, text = {}, "id,note\n" if kind is CsvSource else ""
    for number in range(rng.randrange(40)):
        if kind is not TextSource and rng.random() < 0.2:
            text += "\n"
        at, note = f"{name}:{text.count(chr(10)) + 1}", rng.choice(["é", "a\nb", "x" * 50])
        if kind is TextSource:
            line = expected[at] = f"{number} {note!r}"
        elif rng.random() < 0.15:
            line, expected[at] = "1,2,3", ("unreadable", "1,2,3" if kind is JsonlSource else ["1", "2", "3"])
        else:
            expected[at] = {"id": str(number), "note": note}
            line = json.dumps(expected[at]) if kind is JsonlSource else f'{number},"{note}"'
        text += line + rng.choice(["\n", "\r\n"])
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    return expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", [TextSource, JsonlSource, CsvSource])
def test_each_line_is_read_once_and_knows_its_position(kind, seed):
    rng = random.Random(seed)
    os.mkdir("in")
    expected = {}
    for name in ("in/a", "in/b", "in/c.gz"):
        expected |= write_lines(rng, kind, name)

    read = read_with_restarts(FileStream(kind("in"), None, piece_bytes=rng.choice([30, 200, 10**6])), rng)

    assert len(read) == len(expected)
    assert dict(read) == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_each_parquet_row_is_read_once(seed):
    import pyarrow.parquet

    rng = random.Random(seed)
    pyarrow.parquet.write_table(pyarrow.table({"n": range(90)}), "a", row_group_size=rng.randint(5, 40))

    read = read_with_restarts(FileStream(ParquetSource("a"), None, piece_bytes=300), rng)

    assert sorted(read) == sorted((f"a:{n + 1}", {"n": n}) for n in range(90))


@pytest.mark.parametrize("count", [0, 1, 5, 300, 700])
def test_each_item_of_a_sequence_is_read_once(count):
    read = read_with_restarts(SequenceStream(Listed(range(count))), random.Random(count))

    assert sorted(read) == sorted((f"from_iterable[{n}]", n) for n in range(count))


def test_a_restored_sequence_may_have_grown_but_not_shrunk():
    first = SequenceStream(Listed(range(601))).open_reader(0, 1, [], None)
    assert first.lag() == 601
    assert drain(first) == list(range(601))
    state = [first.snapshot(1)]

    assert drain(SequenceStream(Listed(range(900))).open_reader(0, 1, state, None)) == list(range(601, 900))
    with pytest.raises(OperatorFailed, match="has 600 records, and the saved state had reached record 601"):
        SequenceStream(Listed(range(600))).open_reader(0, 1, state, None)
    with pytest.raises(OperatorFailed, match="another kind of source"):
        user_source(Counter()).open_reader(0, 1, state, None)


@pytest.mark.parametrize("seed", range(4))
def test_each_record_of_a_users_source_is_read_once(seed):
    read = read_with_restarts(user_source(Counter()), random.Random(seed))

    assert len(read) == 80
    assert dict(read) == {
        f"Counter split {split!r}, position {n + 1}": (split, n)
        for split in (0, 1, "a", "b")
        for n in range(20)
    }


def test_a_users_source_gains_splits_and_hears_of_completed_checkpoints():
    source = Counter([0], stop=1)
    source.watch = 1e-9
    reader = user_source(source).open_reader(0, 1, [], None)
    assert until(lambda: drain(reader)) == [(0, 0)]
    reader.snapshot(1)
    source.listed.append("new")
    assert until(lambda: drain(reader)) == [("new", 0)]
    reader.snapshot(2)

    reader.completed(1)

    assert source.acknowledged == [(0, 1)]
    assert not reader.ended


def test_a_source_that_blocks_is_idle_and_its_error_follows_its_records():
    gate = threading.Event()

    def feed():
        gate.wait()
        yield "a"
        raise ValueError("broken")

    reader = user_source(feed).open_reader(0, 1, [], None)
    assert reader.poll(10) is None
    assert list(reader.idle()) == list(reader.splits()) == ["feed split 0"]
    gate.set()
    assert until(lambda: reader.poll(10)).records == ["a"]
    with pytest.raises(ValueError, match="broken"):
        until(lambda: reader.poll(10))


def test_an_endless_source_is_read_only_a_little_ahead_and_is_closed():
    made, closed = [], threading.Event()

    def feed():
        try:
            while True:
                yield made.append(0)
        finally:
            closed.set()

    reader = user_source(feed).open_reader(0, 1, [], None)
    until(lambda: len(made) >= 1024)
    reader.close()

    assert closed.wait(30)
    assert len(made) == 1024


def watching(*restored):
    os.makedirs("in", exist_ok=True)
    return FileStream(TextSource("in"), 1e-9).open_reader(0, 1, restored, None)


def test_a_watch_reads_a_file_once_it_has_stopped_changing():
    reader = watching()
    for name in (".hidden", "_meta", "b.tmp"):
        Path("in", name).write_text("no\n")
    for text in ("one\nt", "one\ntwo\n"):
        Path("in/a").write_text(text)
        assert reader.poll(10) is None

    assert drain(reader) == ["one", "two"]
    os.rename("in/b.tmp", "in/b")
    reader = watching(reader.snapshot(1))
    assert drain(reader) == ["no"]
    assert not reader.ended


def test_a_watch_forgets_removed_files_and_refuses_changed_ones():
    reader = watching()
    empty = reader.snapshot(1)
    Path("in/a").write_text("one\n")
    assert until(lambda: drain(reader)) == ["one"]
    os.utime("in/a", (1, 1))
    assert drain(reader) == drain(reader) == []

    Path("in/a").write_text("one\ntwo\n")
    with pytest.raises(OperatorFailed, match="in/a changed after the job began to read it"):
        reader.poll(1)
    os.remove("in/a")
    assert reader.poll(1) is None
    assert reader.snapshot(2) == empty


def test_a_half_read_file_must_not_go_missing():
    reader = watching()
    Path("in/a").write_text("one\ntwo\n")
    assert until(lambda: reader.poll(1)).records == ["one"]
    assert list(reader.splits()) == ["in/a"]
    state = reader.snapshot(1)
    reader.close()
    os.remove("in/a")

    with pytest.raises(OperatorFailed, match=r"in/a is missing .* not yet read to its end"):
        watching(state)


def in_pieces(width, restored=(), path="in"):
    stream = FileStream(TextSource(path), 1e-9, piece_bytes=16)
    return [stream.open_reader(index, width, restored, None) for index in range(width)]


def read_all(readers):
    return sorted(record for reader in readers for _ in range(3) for record in drain(reader))


def drop_file(word, count=20):
    os.makedirs("in", exist_ok=True)
    lines = [f"{word}{number:02}" for number in range(count)]
    Path("in/a").write_text("".join(f"{line}\n" for line in lines))
    return lines


@pytest.mark.parametrize("width", [1, 2, 3])
def test_a_removed_file_that_only_some_subtasks_have_forgotten_is_not_missed(width):
    lines, readers = drop_file("old"), in_pieces(2)
    assert read_all(readers) == lines
    os.remove("in/a")
    assert read_all(readers[:1]) == []

    assert read_all(in_pieces(width, [reader.snapshot(1) for reader in readers])) == []


@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("noticed", [(), (0,), (1,)])
@pytest.mark.parametrize("count", [1, 20, 30])
def test_a_new_file_may_take_the_name_of_a_finished_one(width, noticed, count):
    lines, readers = drop_file("old"), in_pieces(2)
    assert read_all(readers) == lines
    lines = drop_file("new", count)
    os.utime("in/a", (1, 1))
    before = read_all([readers[index] for index in noticed])

    after = read_all(in_pieces(width, [reader.snapshot(1) for reader in readers]))

    assert sorted(before + after) == lines


def test_a_half_read_file_must_not_be_replaced():
    drop_file("old")
    (reader,) = in_pieces(1)
    until(lambda: reader.poll(1))
    state = reader.snapshot(1)
    reader.close()
    drop_file("newer")

    with pytest.raises(OperatorFailed, match="in/a changed after the job began to read it"):
        in_pieces(1, [state])


def test_a_restored_watch_knows_its_files_however_their_path_is_spelled():
    lines, readers = drop_file("old"), in_pieces(2)
    before = read_all(readers[:1])
    states = [reader.snapshot(1) for reader in readers]

    for path in ("./in", "in//", os.path.abspath("in")):
        assert sorted(before + read_all(in_pieces(3, states, path))) == lines


def test_bad_sources_are_refused():
    with pytest.raises(OperatorFailed, match=r"cannot watch .*typo: it does not exist"):
        file_source(TextSource("typo/*.log"), streaming=True, watch=True).check()
    with pytest.raises(InvalidRequest, match='mode="streaming"'):
        file_source(TextSource("in"), streaming=False, watch="2s")
    with pytest.raises(InvalidRequest, match="above zero"):
        file_source(TextSource("in"), streaming=True, watch=0)
    with pytest.raises(TypeError, match="from_iterable"):
        user_source([1, 2])
    with pytest.raises(TypeError, match="not the class"):
        user_source(Counter)
    with pytest.raises(OperatorFailed, match="an integer or a string"):
        user_source(Counter([1.5])).check()


def test_a_stream_may_not_read_its_own_output():
    def check(path):
        sink = file_sink(TextSink("data/out", overwrite=True), streaming=True)
        refuse_own_output([file_source(TextSource(path), streaming=True), sink])

    os.makedirs("data/out")
    Path("data/out/part-7.csv").touch()
    for path in ("data/out/", ".", "**/*.txt", "data/*", "data/out/part-7.csv"):
        with pytest.raises(InvalidRequest, match="its own output"):
            check(path)
    for path in ("data/in", "data/*.txt", "**/*.log", "data/output", "data/out/notes.txt"):
        check(path)


def test_files_hold_the_watermark_from_when_they_are_found_unless_they_keep_changing():
    reader = watching()
    for name in "abc":
        Path("in", name).write_text("1\n")
    Path("in/0-growing").write_text("1\n")
    assert reader.poll(1) is None
    assert reader.splits() == {"in/c"}

    Path("in/0-growing").write_text("1\n2\n")
    assert reader.poll(1).split == "in/a"
    assert reader.splits() == {"in/a", "in/c"}
    for _ in range(5):
        reader.poll(1)
    assert reader.splits() == set()
