"""Any file, cut anywhere and read in blocks of any size, equals a whole read by the standard library."""

import csv
import gzip
import io
import json
import random

import pytest

from slotyard.runner.connectors import csv_layout, lines
from slotyard.runner.connectors.csv_files import CsvSink, CsvSource
from slotyard.runner.connectors.jsonl import JsonlSource
from slotyard.runner.connectors.text import TextSource
from slotyard.runner.program import OperatorFailed
from tests.files import read, saved, write

ENDINGS = ["\n", "\r\n", "\r"]
ODD = ["a", "é", "\U0001f600", " ", "\u2028", "\x85", "\x0c"]


@pytest.fixture
def trials(monkeypatch):
    def run(count):
        for seed in range(count):
            rng = random.Random(seed)
            monkeypatch.setattr(lines, "BLOCK_BYTES", rng.choice([1, 2, 3, 7, 64, 4096]))
            monkeypatch.setattr(lines, "PROBE_BYTES", rng.choice([1, 5, 4096]))
            monkeypatch.setattr(csv_layout, "SCAN_BYTES", rng.choice([1, 9, 4096]))
            yield rng

    return run


def soup(rng, alphabet, most):
    return "".join(rng.choices(alphabet, k=rng.randint(0, most)))


def save_somehow(rng, text):
    data = text.encode(rng.choice(["utf-8"] * 4 + ["utf-8-sig"] * 2 + ["utf-16", "utf-32"]))
    return saved("input", gzip.compress(data) if rng.random() < 0.1 else data)


def any_width(rng):
    return rng.choice([1, 2, 3, 5, 11, 1000])


def test_text(trials):
    for rng in trials(300):
        text = soup(rng, ODD + ENDINGS, 30)
        expected = [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]
        assert read(TextSource(save_somehow(rng, text)), any_width(rng)) == expected


def test_a_bad_byte_is_found_on_its_line(trials):
    for rng in trials(100):
        before = "a" + soup(rng, ODD + ENDINGS, 30)
        line = len(list(io.StringIO(before + "?", newline=None)))
        path = saved("input", before.encode() + b"\xe9" + soup(rng, ODD + ENDINGS, 9).encode())
        with pytest.raises(OperatorFailed, match=f"input:{line}: byte 0xe9 is not valid utf-8"):
            read(TextSource(path), any_width(rng))


def test_jsonl(trials):
    for rng in trials(100):
        choices = [None, 0, 2**70, 1e300, float("inf"), [], {"k": soup(rng, ODD + ENDINGS, 5)}, "\u2028"]
        values = rng.choices(choices, k=rng.randint(0, 8))
        text = "".join(
            json.dumps(value, ensure_ascii=False) + rng.choice(ENDINGS) + soup(rng, [" ", "\n"], 1)
            for value in values
        )
        assert read(JsonlSource(save_somehow(rng, text)), any_width(rng)) == values


def field(rng, delimiter):
    if rng.random() < 0.5:
        return '"' + soup(rng, ["a", " ", '""', delimiter, *ENDINGS], 5) + '"'
    return rng.choice("aé") + soup(rng, ["a", '"', " ", "\u2028"], 3)


@pytest.mark.parametrize("space", ["", " "])
def test_csv(trials, space):
    for rng in trials(250):
        delimiter = rng.choice(",;\t|^")
        rows = [['a"', '"b\n"""', "c"], *([field(rng, delimiter) for _ in "abc"] for _ in range(6))]
        rows[0][:2] = ["a", "b"] if space else rows[0][:2]
        text = "".join(
            (delimiter + space).join(row) + rng.choice(ENDINGS) * rng.randint(1, 2) for row in rows
        )
        text = text.rstrip("\r\n") if rng.random() < 0.3 else text
        whole = csv.DictReader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=bool(space)
        )
        source = CsvSource(save_somehow(rng, text), delimiter=delimiter, keep_empty_rows=True)
        assert read(source, any_width(rng)) == list(whole)


def outcome(source, width):
    try:
        return read(source, width)
    except OperatorFailed as error:
        return str(error)


def test_even_broken_csv_reads_or_fails_alike_at_every_width(trials):
    for rng in trials(250):
        source = CsvSource(saved("input", "a,b,c\n" + soup(rng, ["a", "a", '"', ",", *ENDINGS], 25)), fill="")
        assert outcome(source, any_width(rng)) == outcome(source, 1)


def test_written_csv_reads_back(trials):
    for rng in trials(25):
        names = ["a;b", "c", "d,e"][: rng.randint(1, 3)]
        rows = [{name: soup(rng, [*ODD, *ENDINGS, '"', ",", "\0"], 3) for name in names} for _ in range(9)]
        write(CsvSink("out", overwrite=True), rows)
        assert read(CsvSource("out", delimiter=",", keep_empty_rows=True), any_width(rng)) == rows
