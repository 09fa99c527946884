"""CSV files, read as dicts and written from dicts or tuples."""

import csv
import dataclasses
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import BinaryIO, Final, Literal

from slotyard.errors import InvalidRequest
from slotyard.runner.connectors.csv_layout import (
    DELIMITERS,
    SKIP_TITLE,
    Layout,
    Options,
    explain,
    find_layout,
    lines_of,
    record_ends,
)
from slotyard.runner.connectors.jsonl import encode_line
from slotyard.runner.connectors.lines import LineSource, TextFile
from slotyard.runner.connectors.listing import File, PathName, Paths
from slotyard.runner.connectors.rows import Table, checked_names
from slotyard.runner.connectors.splits import Piece, Rows
from slotyard.runner.connectors.staging import PART, Compression, Encoder, FileSink
from slotyard.runner.connectors.streaming import Unreadable
from slotyard.runner.program import OperatorFailed

_SINK_PART: Final = re.compile(rf"(.*/)?{PART}\d+-([0-9a-f]+)\.csv(?:\.gz)?", re.DOTALL)
"""Its groups, the directory and the tag, are the same for the parts of one sink."""


class _BadRow(Exception):
    """Says what is wrong, and then the way out."""


class CsvSource(LineSource):
    """Yields a dict for each row. A file has a header unless `names` is given."""

    def __init__(
        self,
        paths: Paths,
        *,
        delimiter: str | None = None,
        header: bool | Literal["infer"] | None = "infer",
        names: Sequence[str] | None = None,
        converters: Mapping[str, Callable[[str], object]] | None = None,
        skip_lines: int = 0,
        quote: str | None = '"',
        fill: str | None = None,
        keep_empty_rows: bool = False,
        encoding: str | None = None,
        errors: str = "strict",
    ) -> None:
        super().__init__(paths, encoding=encoding, errors=errors)
        _check_characters(delimiter, quote)
        # To pandas, None means that there is no header.
        headed = names is None if header == "infer" else False if header is None else header
        if not isinstance(headed, bool):
            raise InvalidRequest(f"header={header!r} must be True or False; {SKIP_TITLE}")
        if not headed and names is None:
            raise InvalidRequest('a file with no header needs names for its columns, as in names=["a", "b"]')
        if not isinstance(skip_lines, int) or skip_lines < 0:
            raise InvalidRequest(f"skip_lines={skip_lines!r} must be a whole number, 0 or more")
        if fill is not None and not isinstance(fill, str):
            raise InvalidRequest(f'fill={fill!r} must be a string, as in fill=""')
        converters = converters or {}
        if not isinstance(converters, Mapping) or not all(map(callable, converters.values())):
            raise InvalidRequest('converters must map columns to functions, as in {"count": int}')
        self._options = Options(delimiter, quote, headed, checked_names("names", names), skip_lines)
        self._converters = dict(converters)
        self._fill = fill
        self._keep_empty_rows = keep_empty_rows

    def _files(self) -> list[File]:
        files = super()._files()
        if self._options.names is None:
            self._compare_headers(files)
        return files

    def _compare_headers(self, files: list[File]) -> None:
        """A sink gives all its parts the same columns, so first rows that differ are records."""
        firsts: dict[tuple[str, ...], tuple[str, tuple[str, ...]]] = {}
        for file in files:
            if not (part := _SINK_PART.fullmatch(file.name)):
                continue
            with self._open(file) as stream:
                text = self._text(stream, file)
                layout = find_layout(text, self._options)
            if layout:
                first, names = firsts.setdefault(part.groups(), (text.name, layout.names))
                if set(names) != set(layout.names):
                    raise OperatorFailed(
                        f"{first} starts with {list(names)!r:.200}, and {text.name} with "
                        f"{list(layout.names)!r:.200}, so these parts have no header\n"
                        "read them with names=[...], header=False, or give write_csv columns="
                    )

    def _boundaries(self, stream: BinaryIO, file: File, wanted: Sequence[int]) -> Iterator[int]:
        text = self._text(stream, file)
        if text.cuttable and (layout := find_layout(text, self._options)):
            yield from record_ends(text, layout, wanted)

    def _records(self, stream: BinaryIO, piece: Piece) -> Iterator[list[object]]:
        return (rows.records for rows in self._rows(stream, piece, strict=True))

    def _rows(self, stream: BinaryIO, piece: Piece, strict: bool = False) -> Iterator[Rows]:
        text = self._text(stream, piece.file)
        if layout := find_layout(text, self._options):
            if unknown := [name for name in self._converters if name not in layout.names]:
                raise OperatorFailed(
                    f"{text.name} has no column {unknown[0]!r}, which converters= names\n"
                    f"its columns are {list(layout.names)!r:.500}"
                )
            yield from self._parse(text, layout, piece, strict)

    def _parse(self, text: TextFile, layout: Layout, piece: Piece, strict: bool) -> Iterator[Rows]:
        batch: list[object] = []
        lines: list[int] = []
        full = False

        def blocks() -> Iterator[str]:
            nonlocal full
            for block in text.blocks(piece.start, piece.stop):
                yield block
                full = True

        skipped = 0 if piece.start else layout.lines
        reader = layout.dialect.reader(islice(lines_of(blocks()), skipped, None))
        names, width, line = layout.names, len(layout.names), skipped + 1
        try:
            for row in reader:
                try:
                    if (len(row) == width and any(row)) or self._mend(row, layout):
                        record: dict[str, object] = dict(zip(names, row))  # noqa: B905  It costs a tenth.
                        batch.append(self._convert(record) if self._converters else record)
                        lines.append(line)
                except _BadRow as error:
                    if strict:
                        raise
                    yield Rows(batch, lines)
                    yield Rows([], [line], Unreadable(row, str(error)))
                    batch, lines = [], []
                line = skipped + reader.line_num + 1
                if full:
                    yield Rows(batch, lines)
                    batch, lines, full = [], [], False
        except (csv.Error, _BadRow) as error:
            problem = explain(error) if isinstance(error, csv.Error) else str(error)
            raise text.failure(piece.start, line, problem) from error.__cause__
        yield Rows(batch, lines)

    def _mend(self, row: list[str], layout: Layout) -> bool:
        """Fits an odd row to the columns, and says whether it is a record."""
        width = len(layout.names)
        if not "".join(row).strip():
            # In a file of one column, only quotes can have made an empty field.
            return len(row) == width and (width == 1 or self._keep_empty_rows)
        if len(row) < width and self._fill is not None:
            row += [self._fill] * (width - len(row))
        if len(row) >= width and not "".join(row[width:]).strip():
            return True
        delimiter = layout.dialect.delimiter
        if len(row) < width:
            way_out = 'if the file is not cut short and this is a record, pass fill="" to pad it'
        else:
            way_out = f"put quotes around a field that holds {delimiter!r}; {SKIP_TITLE}"
        raise _BadRow(
            f"expected {width} field{'s' * (width > 1)} ({', '.join(layout.names):.100}), "
            f"and found {len(row)} in {delimiter.join(row)[:100]!r}\n{way_out}"
        )

    def _convert(self, record: dict[str, object]) -> dict[str, object]:
        for name, convert in self._converters.items():
            try:
                record[name] = convert(str(record[name]))
            except Exception as error:
                has_frames = error.__traceback__ and error.__traceback__.tb_next  # `int` has none to show.
                raise _BadRow(
                    f"cannot convert {record[name]!r:.100} in column {name!r}: {type(error).__name__}: "
                    f"{error!s:.200}\nmend the value, or give that column a converter that accepts it"
                ) from (error if has_frames else None)
        return record


class CsvSink(FileSink):
    """Starts each part with a header, where the columns have names."""

    suffix = ".csv"

    def __init__(
        self,
        directory: PathName,
        *,
        columns: Sequence[str] | None = None,
        header: bool = True,
        delimiter: str = ",",
        overwrite: bool = False,
        compression: Compression = None,
    ) -> None:
        super().__init__(directory, overwrite=overwrite, compression=compression)
        _check_characters(delimiter or "", '"')
        if not isinstance(header, bool):
            raise InvalidRequest(f"header={header!r:.100} must be True or False; name columns with columns=")
        self._columns = checked_names("columns", columns)
        self._header = header
        self._delimiter = delimiter

    def _encoder(self, stream: BinaryIO) -> Encoder:
        return _CsvEncoder(stream, Table(self._columns), self._header, self._delimiter)


class _CsvEncoder(Encoder):
    def __init__(self, stream: BinaryIO, table: Table, header: bool, delimiter: str) -> None:
        super().__init__(stream)
        self._table = table
        self._header = self._header_due = header
        self._delimiter = delimiter

    def write(self, records: list[object]) -> None:
        rows = _flattened(self._table.rows(records))
        self._write_header()
        text = self._format(rows, quote_all=False)
        # The writer quotes only the line breaks that it ends its own lines with.
        if "\r" in text:
            text = self._format(rows, quote_all=True)
        self._stream.write(text.encode())

    def finish(self) -> Sequence[str]:
        self._write_header()
        return sorted(self._table.columns) if self._header else self._table.columns

    def _write_header(self) -> None:
        if self._header_due and self._table.named:
            columns = self._table.columns
            # Quotes keep a reader from taking a character of a name for the delimiter.
            unclear = not set("".join(columns)).isdisjoint(DELIMITERS + "\r")
            self._stream.write(self._format([columns], quote_all=unclear).encode())
        self._header_due = False

    def _format(self, rows: Iterable[Sequence[object]], quote_all: bool) -> str:
        text = io.StringIO()
        if quote_all:
            writer = csv.writer(text, delimiter=self._delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)
        else:
            writer = csv.writer(text, delimiter=self._delimiter, lineterminator="\n")
        writer.writerows(rows)
        return text.getvalue()


def _flattened(rows: list[Sequence[object]]) -> list[Sequence[object]]:
    """Nested values become JSON, since nothing reads their `repr` back."""
    nested = {
        kind
        for kind in set(map(type, chain.from_iterable(rows)))
        if issubclass(kind, Mapping | list | tuple | set | frozenset) or dataclasses.is_dataclass(kind)
    }
    if not nested:
        return rows
    return [
        [encode_line(each)[:-1].decode() if type(each) in nested else each for each in row] for row in rows
    ]


def _check_characters(delimiter: str | None, quote: str | None) -> None:
    for option, value, example in (("delimiter", delimiter, '";" or "\\t"'), ("quote", quote, '"\'"')):
        if value is not None and (not isinstance(value, str) or len(value) != 1 or value in "\r\n"):
            raise InvalidRequest(f"{option}={value!r} must be one character, such as {example}")
    if quote is not None and quote in (delimiter or DELIMITERS) + " ":
        raise InvalidRequest(f"{quote!r} cannot be the quote: it must differ from the delimiter and a space")
