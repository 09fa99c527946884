import sys
from dataclasses import make_dataclass
from datetime import date

import pyarrow
import pyarrow.parquet
import pytest

from slotyard.errors import InvalidRequest
from slotyard.runner.connectors import parquet
from slotyard.runner.connectors.parquet import ParquetSink, ParquetSource
from slotyard.runner.program import OperatorFailed
from tests.files import read, saved, write

ROWS = [{"n": n, "tags": ["x"] * (n % 3), "day": date(2024, 1, 1 + n % 28)} for n in range(100)]


@pytest.mark.parametrize("width", [1, 2, 7, 1000])
def test_row_groups_are_read_once_each(width):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "a.parquet", row_group_size=9)
    assert len(ParquetSource("a.parquet").list_splits(width)) == min(width, 12)
    assert read(ParquetSource("a.parquet"), width) == ROWS
    assert read(ParquetSource("a.parquet", columns=["n"]), width) == [{"n": n} for n in range(100)]


def test_output_reads_back():
    write(ParquetSink("rows"), ROWS[:50], [], ROWS[50:])
    write(ParquetSink("pairs", columns=["word", "n"]), [(None, 1), ("w", 2.5)])
    write(ParquetSink("none"), [])
    assert read(ParquetSource("rows"), 3) == pyarrow.parquet.read_table("rows").to_pylist() == ROWS
    assert read(ParquetSource("pairs")) == [{"word": None, "n": 1}, {"word": "w", "n": 2.5}]
    assert read(ParquetSource("none", columns=["n"]), 3) == []


def test_a_schema_fixes_types_and_loses_no_fraction():
    schema = pyarrow.schema([("n", pyarrow.int8()), ("note", pyarrow.string())])
    write(ParquetSink("out", schema=schema), [{"n": 1}])
    assert pyarrow.parquet.read_table("out").schema == schema
    with pytest.raises(OperatorFailed, match="column 'n'"):
        write(ParquetSink("other", schema=schema), [{"n": 1.5}])


@pytest.mark.parametrize("later", [1.5, "x"])
def test_a_type_that_changes_after_a_row_group_is_an_error(monkeypatch, later):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 1)
    with pytest.raises(OperatorFailed, match="schema="):
        write(ParquetSink("out"), [{"n": 1}, {"n": None}, {"n": later}])


def test_errors_name_the_file():
    write(ParquetSink("out"), ROWS[:1])
    with pytest.raises(OperatorFailed, match=r"out/part-.* has no column 'm'"):
        read(ParquetSource("out", columns=["m"]))
    with pytest.raises(OperatorFailed, match=r"cannot read a\.csv as Parquet"):
        read(ParquetSource(saved("a.csv", "a,b\n1,2\n3,4\n")))


def test_a_missing_pyarrow_names_the_extra(monkeypatch):
    source = ParquetSource(saved("a", "x"))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InvalidRequest, match=r"slotyard\[parquet\]"):
        ParquetSink("out")
    with pytest.raises(OperatorFailed, match=r"slotyard\[parquet\]"):
        read(source)


def test_nested_dataclasses_become_structs():
    point = make_dataclass("Point", "x")
    write(ParquetSink("out"), [{"one": point(point(1)), "many": [point(2), None]}])
    assert read(ParquetSource("out")) == [{"one": {"x": {"x": 1}}, "many": [{"x": 2}, None]}]
