"""Works out how a CSV file is written from its first lines, and exactly where its records end."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Final

from slotyard import limits
from slotyard.runner.connectors.lines import TextFile
from slotyard.runner.connectors.rows import repeated

if TYPE_CHECKING:
    from _csv import Reader

DELIMITERS: Final = ",;\t|"
SAMPLE_ROWS: Final = 20
SAMPLE_LINES: Final = 1000
SCAN_BYTES: Final = limits.MIB
SKIP_TITLE: Final = "if lines stand above the header, pass skip_lines="

_DECLARED: Final = re.compile(r'"?sep=(.)"?[,;\t|]*[\r\n]*', re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Dialect:
    delimiter: str
    quote: str | None
    spaced: bool = False
    """A space follows each delimiter, as when people type."""

    def reader(self, lines: Iterable[str]) -> "Reader":
        if csv.field_size_limit() < limits.LINE_LENGTH:
            csv.field_size_limit(limits.LINE_LENGTH)
        # Unless it is strict, a quote that is never closed swallows the rows after it in silence.
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=True,
        )


@dataclass(frozen=True, slots=True)
class Options:
    delimiter: str | None
    quote: str | None
    header: bool
    names: tuple[str, ...] | None
    skip_lines: int


@dataclass(frozen=True, slots=True)
class Layout:
    dialect: Dialect
    names: tuple[str, ...]
    lines: int
    """How many come before the first record."""


def lines_of(blocks: Iterable[str]) -> Iterator[str]:
    """With their endings, which a quoted field keeps."""
    return chain.from_iterable(io.StringIO(block, newline="") for block in blocks)


def explain(error: csv.Error) -> str:
    if "end of data" in str(error):
        problem = "a quote opens a field in this row and is never closed, so the file may be cut short"
    elif "expected after" in str(error):
        problem = "text follows the closing quote of a field in this row"
    else:
        problem = f"{error}, so a quote in this row may never be closed"
    return f'{problem}\nwrite a quote inside quotes as "", or pass quote=None if quotes are plain text here'


def find_layout(text: TextFile, options: Options) -> Layout | None:
    """None for a file with no rows."""
    lines = islice(lines_of(text.blocks(0, text.size)), options.skip_lines, None)
    delimiter, above = options.delimiter, options.skip_lines
    for line in lines:
        # Spreadsheets save a blank row as its delimiters. With no header, that is a row like any other.
        filler = f"{options.quote or ''}{delimiter or DELIMITERS}" if options.header else ""
        if declared := _DECLARED.fullmatch(line):
            delimiter = delimiter or declared[1]
        elif line.strip(f" \r\n{filler}"):
            break
        above += 1
    else:
        return None
    sample = [line, *_take(lines)]
    dialect = Dialect(delimiter or _choose_delimiter(text, above, sample, options), options.quote)
    if not options.header:
        return Layout(dialect, options.names or (), above)
    if dialect.delimiter != " " and _is_spaced(line, dialect):
        dialect = replace(dialect, spaced=True)
    reader = dialect.reader(chain(sample, lines))
    try:
        header = [name.strip() for name in next(reader)]
    except csv.Error as error:
        raise text.failure(0, above + 1, explain(error)) from None
    while len(header) > 1 and not header[-1]:
        header.pop()
    if options.names is None and (twice := repeated(header)) is not None:
        problem = f"two columns named {twice!r}" if twice else "two columns with no name"
        raise text.failure(
            0,
            above + 1,
            f"the header has {problem}\nname them all with names=[...], header=True; {SKIP_TITLE}",
        )
    return Layout(dialect, options.names or tuple(header), above + reader.line_num)


def _take(lines: Iterator[str]) -> Iterator[str]:
    length = 0
    for line in islice(lines, SAMPLE_LINES):
        yield line
        length += len(line)
        if length > SCAN_BYTES:
            return


def _is_spaced(header: str, dialect: Dialect) -> bool:
    if dialect.quote:
        header = re.sub("{0}[^{0}]*{0}".format(re.escape(dialect.quote)), "x", header)
    return 0 < header.count(dialect.delimiter) == header.count(dialect.delimiter + " ")


def _widths(sample: list[str], dialect: Dialect) -> list[int]:
    widths: list[int] = []
    try:
        for row in islice(filter(any, dialect.reader(sample)), SAMPLE_ROWS):
            if len(row) > 1 or row[0].strip():
                widths.append(len(row))
    except csv.Error:
        # The sample may end inside a field. Any other error comes again when the file is read.
        return widths
    return widths


def _choose_delimiter(text: TextFile, above: int, sample: list[str], options: Options) -> str:
    widths = {each: _widths(sample, Dialect(each, options.quote, spaced=True)) for each in DELIMITERS}
    splitting = [each for each in DELIMITERS if widths[each] and widths[each][0] > 1]
    if options.names is not None:
        if len(options.names) == 1:
            return ","
        splitting = [each for each in splitting if widths[each][0] == len(options.names)] or splitting
    even = [each for each in splitting if len(set(widths[each])) == 1]
    if len(even) > 1:
        problem = f"{even[0]!r} and {even[1]!r} both divide the rows evenly\nsay which with delimiter="
        raise text.failure(0, above + 1, problem)
    if splitting:
        return max(even or splitting, key=lambda each: widths[each][0])
    for each in DELIMITERS:
        below = widths[each][1:]
        if below and below[-1] > 1 and 2 * below.count(below[-1]) > len(below):
            raise text.failure(
                0,
                above + 1,
                f"this line has one field, and {each!r} divides the rows below it into {below[-1]}\n"
                f'{SKIP_TITLE}; for a file of one column, pass delimiter=","',
            )
    return ","


def record_ends(text: TextFile, layout: Layout, wanted: Sequence[int]) -> Iterator[int]:
    """For each wanted offset, the end of a record at or after it.

    Whether a line break is quoted depends on all that comes before, so this follows every quote from the top.
    """
    dialect = layout.dialect
    if not text.cuttable or not (dialect.delimiter + (dialect.quote or "")).isascii():
        return
    position = text.first
    for _ in range(layout.lines):
        position = text.line_end(position)
    quotes = _Quotes(dialect) if dialect.quote else None
    for offset in wanted:
        if offset <= position:
            continue
        if quotes is None:
            position = text.line_end(offset - 1)
        while quotes and position < text.size and (position < offset or quotes.open):
            if position < offset:
                end = text.line_end(min(offset, position + SCAN_BYTES) - 1)
            else:
                position = text.find(quotes.character, position)
                end = text.line_end(position)
            if end - position > limits.LINE_LENGTH:
                return
            quotes.follow(text.read(position, end - position))
            position = end
        yield position


class _Quotes:
    """Tracks whether a quoted field is open as `csv.reader` would, at the speed of a regular expression."""

    def __init__(self, dialect: Dialect) -> None:
        self._quote = (dialect.quote or "").encode()
        quote, inside_field = re.escape(self._quote), b"[^%b\r\n]" % re.escape(dialect.delimiter.encode())
        self.character = re.compile(quote)
        self.open = False
        quoted = b"(?<!%b)%b[^%b]*+(?:%b%b[^%b]*+)*+%b" % (inside_field, *[quote] * 6)
        stray = b"(?<=%b)%b" % (inside_field, quote)
        self._closed = re.compile(b"[^%b]*+(?:(?:%b|%b)[^%b]*+)*+" % (quote, quoted, stray, quote))
        self._padding = re.compile(b"(?<!%b) +(?=%b)" % (inside_field, quote)) if dialect.spaced else None

    def follow(self, data: bytes) -> None:
        """`data` runs to the end of a line, from the start of one or from inside a quoted field."""
        if self._quote in data:
            if self._padding:
                data = self._padding.sub(b"", data)
            self.open = not self._closed.fullmatch(self._quote + data if self.open else data)
