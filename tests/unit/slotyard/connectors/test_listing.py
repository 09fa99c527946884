import gzip
import os
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pytest

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.runner.connectors.text import TextSource
from slotyard.runner.program import OperatorFailed
from tests.files import read, saved

TREE = ["a.log", "b.log", "c[1].log", "c1.log", ".d.log", "x/_e.log", "x/f.log", "x/y[2]/g.log", "x/.z/h.log"]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (Path("a.log"), ["a.log"]),
        (["b.log", "a.log", "b.log"], ["b.log", "a.log", "b.log"]),
        ("*.log", ["a.log", "b.log", "c1.log", "c[1].log"]),
        (["b*", "./[ab].log"], ["b.log", "a.log"]),
        ("c[1].log", ["c[1].log"]),
        ("x/y[2]/*.log", ["x/y[2]/g.log"]),
        (".d*", [".d.log"]),
        ("x", ["x/f.log", "x/y[2]/g.log"]),
        ("x/**", ["x/_e.log", "x/f.log", "x/y[2]/g.log"]),
        ("**/[_g]*.log", ["x/_e.log", "x/y[2]/g.log"]),
    ],
)
def test_paths_name_files_in_order(paths, expected):
    for name in TREE:
        saved(name, name)
    os.symlink("..", "x/y[2]/up")
    assert read(TextSource(paths), 3) == expected


def test_relative_paths_start_where_the_source_was_made(monkeypatch, tmp_path):
    monkeypatch.chdir(saved("odd[dir]/a.txt", "one").parent)
    source = TextSource("*.txt")
    monkeypatch.chdir(tmp_path)
    assert [tuple(batch) for batch in source.read(source.list_splits(1)[0].data)] == [("a.txt", ["one"])]


def test_a_name_need_not_be_utf8():
    saved(os.fsdecode(b"in/caf\xe9"), b"\xff")
    with pytest.raises(OperatorFailed, match=r"in/caf\\xe9:1: byte 0xff"):
        read(TextSource("in"))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("*.csv", r"\*.csv matches no file"),
        ("gone.txt", "gone.txt does not exist"),
        ("empty", "empty holds no files"),
        ("pipe", "pipe is a pipe"),
        ("dangling", "cannot read .*dangling.*No such file"),
    ],
)
def test_each_path_must_yield_a_file(path, message):
    saved("empty/_SUCCESS", "")
    os.mkfifo("pipe")
    os.symlink("nowhere", "dangling")
    with pytest.raises(OperatorFailed, match=message):
        TextSource([saved("a.txt", "one"), path]).list_splits(2)


@pytest.mark.parametrize(
    ("paths", "options"),
    [([], {}), ("", {}), (3, {}), ("s3://b/k", {}), ("a", {"encoding": "hex"}), ("a", {"errors": "skip"})],
)
def test_bad_arguments_are_refused_on_the_client(paths, options):
    with pytest.raises(InvalidRequest):
        TextSource(paths, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (Path.unlink, "a.txt is missing on node lab5"),
        (lambda path: path.write_text("one\n"), "a.txt changed: on node lab5 it has 4 bytes, and had 8"),
        (lambda path: os.utime(path, (1, 1)), "another modification time"),
    ],
)
def test_a_file_that_differs_from_its_listing_is_an_error(monkeypatch, change, message):
    monkeypatch.setenv("SLOTYARD_NODE", "lab5")
    source = TextSource(path := saved("a.txt", "one\ntwo\n"))
    (split,) = source.list_splits(1)
    change(path)
    with pytest.raises(OperatorFailed, match=message):
        next(source.read(split.data))


def test_a_file_that_shrinks_while_it_is_read_is_an_error():
    source = TextSource(path := saved("a.txt", "line\n" * 20_000))
    batches = source.read(source.list_splits(1)[0].data)
    next(batches)
    os.truncate(path, 10)
    with pytest.raises(OperatorFailed, match="changed"):
        list(batches)


def test_splits_share_evenly_at_every_width():
    saved("in/large", ("x" * 99 + "\n") * 90_000)
    for number in range(200):
        saved(f"in/small{number}", "y\n" * 2000)
    weights = [split.weight for split in TextSource("in").list_splits(8)]
    total = sum(weights)
    assert (total, len(weights)) == (9_800_000, 128)
    for width in range(2, 9):
        for share in range(1, width):
            assert min(abs(end - total * share / width) for end in accumulate(weights)) < total / width / 20


def test_a_tiny_input_gets_one_split_for_each_subtask_and_gzip_is_not_cut():
    assert len(TextSource(saved("a", "line\n" * 100)).list_splits(4)) == 4
    assert len(TextSource(saved("b", gzip.compress(b"line\n" * 100))).list_splits(4)) == 1


def test_the_list_of_splits_is_bounded(monkeypatch):
    monkeypatch.setattr(limits, "SPLIT_BYTES", 10)
    with pytest.raises(OperatorFailed, match="passes the limit"):
        TextSource(saved("a", "one")).list_splits(1)


def test_connectors_import_nothing_heavy():
    program = (
        "import sys; from slotyard.runner.connectors import csv_files, jsonl, parquet, text; "
        "print({'pyarrow', 'grpc', 'gzip'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
