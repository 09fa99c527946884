"""Decodes a text file, plain or gzipped, into blocks of whole lines, and finds where its lines end."""

import codecs
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, Final, cast

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.runner.connectors.listing import File, Paths, printable
from slotyard.runner.connectors.splits import FileSource
from slotyard.runner.program import OperatorFailed

BLOCK_BYTES: Final = 32 * limits.KIB
PROBE_BYTES: Final = 4 * limits.KIB

_GZIP: Final = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's.
_MARKS: Final = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_NOT_TEXT: Final = (
    (rb"PK\x03\x04|\xd0\xcf\x11\xe0", "a zip archive or a workbook", "unpack it, or export it as CSV"),
    (rb"BZh\d1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd", "bzip2, xz or zstd", "unpack it, or compress it with gzip"),
    (rb"PAR1\x15", "Parquet", "read it with read_parquet"),
    (rb"(?:[^\0]\0){4}", "UTF-16 with no byte order mark", 'pass encoding="utf-16-le"'),
    (rb"(?:\0[^\0]){4}", "UTF-16 with no byte order mark", 'pass encoding="utf-16-be"'),
)
_ANY_NOT_TEXT: Final = re.compile(b"|".join(pattern for pattern, _, _ in _NOT_TEXT))
# In these, a byte below 128 always stands for its ASCII character.
_CUTTABLE: Final = ("utf-8", "ascii", "iso8859-", "cp125", "cp437", "cp850", "mac-roman", "koi8-", "euc_")
_LINE_BREAK: Final = re.compile(rb"[\r\n]")


class TextFile:
    """Offsets count bytes after any decompression. A line ends with LF, CRLF or CR."""

    def __init__(self, stream: BinaryIO, file: File, encoding: str | None, errors: str) -> None:
        self.name = printable(file.name)
        self.size = file.size
        self._errors = errors
        self._descriptor = stream.fileno()
        self._gzipped = os.pread(self._descriptor, len(_GZIP), 0) == _GZIP
        if self._gzipped:
            import gzip

            stream = cast(BinaryIO, gzip.GzipFile(fileobj=stream))
        self._stream = stream
        head = self.read(0, 16)
        marked = (pair for pair in _MARKS if head.startswith(pair[0]))
        mark, self._encoding = next(marked, (b"", encoding or "utf-8"))
        self.first = len(mark)
        """Where the first line starts."""
        if not mark and not self._encoding.startswith(("utf-16", "utf-32")) and _ANY_NOT_TEXT.match(head):
            kind, way_out = next(rest for pattern, *rest in _NOT_TEXT if re.match(pattern, head))
            raise OperatorFailed(f"{self.name} is {kind}\n{way_out}")

    @property
    def cuttable(self) -> bool:
        return not self._gzipped and self._encoding.startswith(_CUTTABLE)

    def read(self, offset: int, count: int) -> bytes:
        if not self._gzipped:
            return os.pread(self._descriptor, count, offset)
        import gzip

        try:
            self._stream.seek(offset)
            return self._stream.read(count)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            problem = "is cut short" if isinstance(error, EOFError) else f"is damaged ({error})"
            raise OperatorFailed(f"{self.name}: this gzip file {problem}\ncopy or make it again") from None

    def find(self, character: re.Pattern[bytes], offset: int) -> int:
        """Where it next occurs, or else the file's end."""
        while data := self.read(offset, PROBE_BYTES):
            if found := character.search(data):
                return offset + found.start()
            offset += len(data)
        return self.size

    def line_end(self, offset: int) -> int:
        """The offset after the line that holds this byte."""
        end = self.find(_LINE_BREAK, max(offset, self.first))
        return min(end + (2 if self.read(end, 2) == b"\r\n" else 1), self.size)

    def blocks(self, start: int, stop: int) -> Iterator[str]:
        """Each ends where a line does, or where the file does."""
        held: list[str] = []
        length = 0
        for text in self._decode(start, None if stop == self.size else stop, self._errors):
            # A CR at the very end may be half of a CRLF.
            end = text.rfind("\n") + 1 or text.rfind("\r", 0, -1) + 1
            if end:
                yield "".join([*held, text[:end]])
                held, length = [], 0
            held.append(text[end:])
            length += len(text) - end
            if length > limits.LINE_LENGTH:
                raise OperatorFailed(
                    f"{self.name} has a line of more than {limits.LINE_LENGTH:,} characters, the limit\n"
                    "save it with one record on each line"
                )
        if length:
            yield "".join(held)

    def failure(self, start: int, line: int, problem: str) -> OperatorFailed:
        """An error in the line that is the `line`th from the offset `start`."""
        return OperatorFailed(f"{self.name}:{self.count_lines(0, start) + line}: {problem}")

    def count_lines(self, start: int, stop: int) -> int:
        count, last = 0, ""
        for text in self._decode(start, stop, "replace"):
            count += text.count("\n") + text.count("\r") - (last + text).count("\r\n")
            last = text[-1:] or last
        return count

    def _decode(self, start: int, stop: int | None, errors: str) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder(self._encoding)(errors)
        offset = max(start, self.first)
        while True:
            count = BLOCK_BYTES if stop is None else max(min(BLOCK_BYTES, stop - offset), 0)
            data = self.read(offset, count)
            offset += len(data)
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                raise self.failure(
                    offset - len(error.object) + error.start,
                    1,
                    f"byte 0x{error.object[error.start]:02x} is not valid {self._encoding}\n"
                    'name its encoding, as in encoding="cp1252" or "latin-1", or pass errors="replace"',
                ) from None
            yield text
            if not data:
                return


class LineSource(FileSource):
    """A source of text, which can be cut after any line."""

    def __init__(self, paths: Paths, *, encoding: str | None = None, errors: str = "strict") -> None:
        super().__init__(paths)
        self._encoding = None if encoding is None else _codec(encoding)
        self._errors = errors
        choices = ("strict", "replace", "ignore", "backslashreplace", "surrogateescape")
        if errors not in choices:
            raise InvalidRequest(f"errors={errors!r} is unknown: choose from {', '.join(choices)}")

    def _text(self, stream: BinaryIO, file: File) -> TextFile:
        return TextFile(stream, file, self._encoding, self._errors)

    def _lines_between(self, stream: BinaryIO, file: File, start: int, stop: int) -> int:
        return self._text(stream, file).count_lines(start, stop)

    def _boundaries(self, stream: BinaryIO, file: File, wanted: Sequence[int]) -> Iterator[int]:
        text = self._text(stream, file)
        position = 0
        for offset in wanted if text.cuttable else ():
            if offset > position:
                position = text.line_end(offset - 1)
                yield position


def split_lines(block: str) -> list[str]:
    """Unlike `str.splitlines`, this leaves form feeds and Unicode's separators inside their lines."""
    if "\r" in block:
        block = block.replace("\r\n", "\n").replace("\r", "\n")
    lines = block.split("\n")
    if not lines[-1]:
        lines.pop()
    return lines


def _codec(encoding: str) -> str:
    try:
        "".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise InvalidRequest(
            f'encoding={encoding!r} is unknown: try "utf-8", "cp1252" or "latin-1"'
        ) from None
    name = codecs.lookup(encoding).name
    # A byte order mark is looked for in any case, so these say only what a file without one is.
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(name, name)
