"""JSON Lines files, with one value on each line."""

import os
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from typing import BinaryIO, Final

import msgspec

from slotyard.runner.connectors.lines import LineSource, TextFile, split_lines
from slotyard.runner.connectors.splits import Piece, Rows
from slotyard.runner.connectors.staging import PART, Encoder, FileSink, Unwritable
from slotyard.runner.connectors.streaming import Unreadable
from slotyard.runner.program import OperatorFailed

_decode: Final = msgspec.json.Decoder().decode


class JsonlSource(LineSource):
    """Yields each line's value, and skips blank lines."""

    def _records(self, stream: BinaryIO, piece: Piece) -> Iterator[list[object]]:
        text = self._text(stream, piece.file)
        for records, lines, unreadable in _parse(text, piece):
            if unreadable:
                raise text.failure(piece.start, lines[0], unreadable.problem)
            yield records

    def _rows(self, stream: BinaryIO, piece: Piece) -> Iterator[Rows]:
        return _parse(self._text(stream, piece.file), piece)


def _parse(text: TextFile, piece: Piece) -> Iterator[Rows]:
    line = 1
    at_top = piece.start == 0
    for block in text.blocks(piece.start, piece.stop):
        lines = split_lines(block)
        numbers: Sequence[int] = range(line, line := line + len(lines))
        try:
            records = list(map(_decode, filter(None, lines)))
            runs = [Rows(records, numbers if len(records) == len(lines) else list(compress(numbers, lines)))]
        except (msgspec.DecodeError, ValueError, RecursionError):
            runs = list(_decode_leniently(lines, numbers))
        for rows in runs:
            if at_top and rows.records:
                at_top = False
                _refuse_array(rows.records, text)
            yield rows


def _decode_leniently(lines: list[str], numbers: Sequence[int]) -> Iterator[Rows]:
    """The standard library also takes NaN and lone surrogates, and says more of what is wrong."""
    import json

    records: list[object] = []
    places: list[int] = []
    for number, line in zip(numbers, lines, strict=True):
        # Files that were joined with `cat` keep their byte order marks.
        line = line.removeprefix("\ufeff")
        if not line.strip():
            continue
        try:
            records.append(json.loads(line))
            places.append(number)
            continue
        except json.JSONDecodeError as error:
            near = line[max(error.pos - 30, 0) : error.pos + 30]
            problem = f"not JSON: {error.msg.removesuffix(' at')} at column {error.colno}, near {near!r}"
            problem += f"\n{_way_out(line.strip())}"
        except (ValueError, RecursionError) as error:
            problem = f"{error}\nread it with read_text, and parse it"
        yield Rows(records, places)
        yield Rows([], [number], Unreadable(line, problem))
        records, places = [], []
    yield Rows(records, places)


def _way_out(line: str) -> str:
    if line == "[" or line.endswith("},") or (line.startswith("[{") and not line.endswith("]")):
        return "this looks like one JSON array, not JSON Lines: convert it with `jq -c '.[]'`"
    if line.endswith(("{", "[", ",")):
        return "a value must not span lines: convert the file with `jq -c .`"
    return "each line must hold one whole JSON value: mend this one, or use read_text and parse the lines"


def _refuse_array(records: list[object], text: TextFile) -> None:
    """A whole table on one line would pass for a single record. In a sink's part, it is one."""
    first = records[0]
    if len(records) > 1 or not isinstance(first, list) or os.path.basename(text.name).startswith(PART):
        return
    if first and all(isinstance(item, dict) for item in first):
        filled = (line for block in text.blocks(0, text.size) for line in split_lines(block) if line.strip())
        if not any(islice(filled, 1, 2)):
            raise OperatorFailed(
                f"{text.name} holds one JSON array, not JSON Lines\n"
                "convert it with `jq -c '.[]'`, or use read_text(...).flat_map(json.loads)"
            )


class JsonlSink(FileSink):
    """Writes tuples and sets as arrays, and dataclasses as objects."""

    suffix = ".jsonl"

    def _encoder(self, stream: BinaryIO) -> Encoder:
        return _JsonlEncoder(stream)


class _JsonlEncoder(Encoder):
    def write(self, records: list[object]) -> None:
        try:
            data = msgspec.json.Encoder(enc_hook=_plain).encode_lines(records)
        except (TypeError, ValueError, RecursionError):
            data = b"".join(map(encode_line, records))
        self._stream.write(data)


def encode_line(record: object) -> bytes:
    """The standard library also takes None and booleans as keys, and lone surrogates."""
    import json

    try:
        return msgspec.json.encode(record, enc_hook=_plain) + b"\n"
    except (TypeError, ValueError, RecursionError):
        try:
            return json.dumps(record, default=_plain, separators=(",", ":"), allow_nan=False).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise Unwritable(
                f"{record!r:.100} is not JSON: {error}\nmap it to dicts, lists, strings and numbers first"
            ) from None


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
        return value.tolist()
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, str | os.PathLike):
        return "".join(str(value))
    raise TypeError(f"it has no form for the type {type(value).__name__}")
