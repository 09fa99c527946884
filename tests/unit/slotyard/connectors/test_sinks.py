import gzip
import os
import shutil
from collections import namedtuple
from dataclasses import make_dataclass
from datetime import date
from itertools import count
from pathlib import Path

import pytest

from slotyard.errors import InvalidRequest
from slotyard.runner.connectors.csv_files import CsvSink, CsvSource
from slotyard.runner.connectors.jsonl import JsonlSink, JsonlSource
from slotyard.runner.connectors.text import TextSink, TextSource
from slotyard.runner.program import OperatorFailed
from tests.files import entries, read, saved, setting, stage, write


@pytest.fixture(autouse=True)
def synced(monkeypatch):
    """The inodes that were made durable."""
    inodes = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.add(os.fstat(descriptor).st_ino))
    return inodes


def visible():
    return "".join(path.read_text() for path in sorted(Path("out").glob("part-*")))


def test_only_the_attempts_that_count_appear_and_only_on_commit(synced):
    sink = TextSink("out")
    sink.prepare(setting())
    stage(sink, 0, ["stale"])
    committables = [stage(sink, 0, ["a"], attempt=2), stage(sink, 1, []), stage(sink, 2, ["b", ("c", 1)])]
    sink.prepare(setting())
    assert all(name.startswith(".") for name in entries("out"))
    sink.commit(committables, setting())
    assert [name[:10] for name in entries("out")] == ["part-00000", "part-00001"]
    assert visible() == "a\nb\n('c', 1)\n"
    assert {path.stat().st_ino for path in [Path("out"), *Path("out").iterdir()]} <= synced
    with pytest.raises(OperatorFailed):
        stage(sink, 0, ["late"])


class Killed(BaseException):
    pass


def cut_short(monkeypatch, steps, action):
    """Stops an action before its `steps`th change to the file system. Says whether it came to that."""
    changes = count()

    def mortal(real):
        def change(*arguments, **options):
            if next(changes) >= steps:
                raise Killed
            return real(*arguments, **options)

        return change

    with monkeypatch.context() as patch:
        for name in ("rename", "unlink", "rmdir"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        try:
            action()
        except Killed:
            return True
    return False


def ready_to_overwrite():
    shutil.rmtree("out", ignore_errors=True)
    saved("out/notes", "mine")
    write(TextSink("out"), ["old1"], ["old2"], run="job-0")
    sink = TextSink("out", overwrite=True)
    sink.prepare(setting())
    committables = [stage(sink, 0, ["new1"]), stage(sink, 1, ["new2"])]
    assert visible() == "old1\nold2\n"
    return sink, lambda: sink.commit(committables, setting())


def test_a_commit_can_be_cut_short_anywhere_and_repeated(monkeypatch):
    for steps in count():
        _, commit = ready_to_overwrite()
        killed = cut_short(monkeypatch, steps, commit)
        assert "old" not in visible() or "new" not in visible()
        commit()
        assert (visible(), len(entries("out"))) == ("new1\nnew2\n", 3)
        if not killed:
            break
    assert steps > 5


@pytest.mark.parametrize("committed", range(5))
def test_an_abort_puts_back_what_an_unfinished_commit_replaced(monkeypatch, committed):
    for steps in count():
        sink, commit = ready_to_overwrite()
        assert cut_short(monkeypatch, committed, commit)
        killed = cut_short(monkeypatch, steps, lambda sink=sink: sink.abort(setting()))
        sink.abort(setting())
        assert (visible(), len(entries("out"))) == ("old1\nold2\n", 3)
        if not killed:
            break


def test_an_abort_withdraws_a_whole_commit():
    sink, commit = ready_to_overwrite()
    commit()
    sink.abort(setting())
    assert entries("out") == ["notes"]
    TextSink("never/prepared").abort(setting())


def test_an_overwrite_removes_no_folder():
    mine = saved("out/part-time/notes", "mine")
    write(TextSink("out", overwrite=True), ["new"])
    assert mine.exists()


def test_earlier_output_is_refused_and_kept():
    write(sink := TextSink("out"), ["old"])
    with pytest.raises(OperatorFailed, match=r"out already holds output.*\n.*overwrite=True"):
        sink.prepare(setting("job-2"))
    sink.abort(setting("job-2"))
    assert (visible(), len(entries("out"))) == ("old\n", 1)


def test_two_sinks_or_jobs_do_not_mix():
    first = TextSink("out")
    first.prepare(setting())
    committable = stage(first, 0, ["first"])
    with pytest.raises(OperatorFailed, match="two sinks of this flow"):
        JsonlSink("./out/", overwrite=True).prepare(setting())
    with pytest.raises(OperatorFailed, match="another job is writing"):
        TextSink("out").prepare(setting("job-2"))
    write(TextSink("out", overwrite=True), ["third"], run="job-3")
    with pytest.raises(OperatorFailed, match="another job took it over"):
        first.commit([committable], setting())
    first.abort(setting())
    assert (visible(), len(entries("out"))) == ("third\n", 1)


def test_a_directory_that_is_not_shared_is_an_error():
    sink = TextSink("out")
    sink.prepare(setting())
    os.rename("out", "on-another-node")
    with pytest.raises(OperatorFailed, match="nodes do not share"):
        stage(sink, 0, ["a"])


def test_a_file_is_not_a_directory():
    with pytest.raises(OperatorFailed, match=r"out\.txt is a file"):
        TextSink(saved("out.txt", "mine")).prepare(setting())


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(
    ("sink", "source", "record"),
    [(TextSink, TextSource, "é"), (JsonlSink, JsonlSource, [{"a": 1}]), (CsvSink, CsvSource, {"a": "é"})],
)
def test_output_reads_back_even_when_empty(sink, source, record, compression):
    write(sink("some", compression=compression), [record], [], [record, record])
    write(sink("none", compression=compression), [], [])
    assert (read(source("some"), 2), read(source("none"), 2)) == ([record] * 3, [])
    if compression:
        assert all(gzip.decompress(part.read_bytes()) for part in Path("some").glob("*.gz"))
        assert all(name.endswith(".gz") for name in entries("some"))


@pytest.mark.parametrize(
    ("records", "options", "expected"),
    [
        ([{"a": 1, "b": None}, {"b": "x,y", "a": 2}], {}, 'a,b\n1,\n2,"x,y"\n'),
        ([("w", 1)], {}, "w,1\n"),
        ([("w", 1), {"n": 2}], {"columns": ["word", "n"], "delimiter": "\t"}, "word\tn\nw\t1\n\t2\n"),
        ([namedtuple("P", "x y")(1, 2), make_dataclass("P", "yx")(4, 3)], {}, "x,y\n1,2\n3,4\n"),
        ([namedtuple("P", "x y")(1, 2)], {"columns": ["y", "z", "x"]}, "y,z,x\n2,,1\n"),
        ([namedtuple("P", "x y")(1, 2)], {"columns": ["y", "x"]}, "y,x\n2,1\n"),
        ([namedtuple("P", "x y")(1, 2)], {"columns": ["x", "b"]}, "x,b\n1,2\n"),
        ([{"a": 1}], {"header": False}, "1\n"),
        ([], {"columns": ["a"]}, "a\n"),
    ],
)
def test_csv_takes_dicts_and_tuples(records, options, expected):
    write(CsvSink("out", **options), records)
    assert visible() == expected


def test_jsonl_takes_what_python_programs_yield():
    write(JsonlSink("out"), [("é", 1), {None: (1,)}, date(2024, 1, 2), Path("a")])
    assert visible() == '["é",1]\n{"null":[1]}\n"2024-01-02"\n"a"\n'


@pytest.mark.parametrize(
    ("sink", "parts", "message"),
    [
        (CsvSink, [[{"a": 1}, {"a": 1, "b": 2}]], r"columns \['a', 'b'\], and the table has \['a'\]"),
        (CsvSink, [[{"a": 1}], [{"b": 2}]], r"columns \['a'\], and others \['b'\]"),
        (CsvSink, [[(1, 2), (1,)]], "has 1 fields, and the table has 2"),
        (CsvSink, [["word"]], "'word' has no columns"),
        (JsonlSink, [[{"a": 1j}]], "no form for the type complex"),
        (TextSink, [[b"a"]], "is bytes"),
        (TextSink, [["\udce9"]], "lone surrogate"),
    ],
)
def test_records_that_do_not_fit_are_named(sink, parts, message):
    with pytest.raises(OperatorFailed, match=f"cannot write to out: .*{message}"):
        write(sink("out"), *parts)
    assert visible() == ""


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_parts_with_no_header_do_not_lose_their_first_rows(compression):
    write(CsvSink("out", compression=compression), [("a", 1)], [("b", 2)])
    with pytest.raises(OperatorFailed, match=r"no header\n.*names=.*header=False"):
        read(CsvSource("out"))
    assert read(CsvSource("out", names=["w", "n"], header=None)) == [
        {"w": "a", "n": "1"},
        {"w": "b", "n": "2"},
    ]
    with pytest.raises(InvalidRequest, match="needs names"):
        CsvSource("out", header=None)


def test_headers_may_differ_in_order_and_between_sinks():
    write(CsvSink("out/one"), [{"a": 1, "b": 2}], [{"b": 2, "a": 1}])
    write(CsvSink("out/two"), [{"c": 3}])
    assert read(CsvSource("out")) == [{"a": "1", "b": "2"}] * 2 + [{"c": "3"}]


def test_csv_writes_nested_values_as_json():
    write(CsvSink("out"), [{"a": make_dataclass("P", "x")(None), "b": ("é", {"k": True}), "c": "(1,)"}])
    assert read(CsvSource("out")) == [{"a": '{"x":null}', "b": '["é",{"k":true}]', "c": "(1,)"}]


def test_an_abort_removes_only_the_empty_directories_that_the_sink_made():
    os.mkdir("mine")
    for directory in ("mine", "mine/new/out", "used/out"):
        sink = TextSink(directory)
        sink.prepare(setting())
        sink.prepare(setting())
        stage(sink, 0, ["a"])
        if directory == "used/out":
            saved("used/notes", "mine")
        sink.abort(setting())
    assert (entries("mine"), entries("used")) == ([], ["notes"])
