"""Text files, with one record on each line."""

from collections.abc import Iterator
from typing import BinaryIO, cast

from slotyard.runner.connectors.lines import LineSource, split_lines
from slotyard.runner.connectors.splits import Piece
from slotyard.runner.connectors.staging import Encoder, FileSink, Unwritable


class TextSource(LineSource):
    """Yields lines without their endings."""

    def _records(self, stream: BinaryIO, piece: Piece) -> Iterator[list[object]]:
        blocks = self._text(stream, piece.file).blocks(piece.start, piece.stop)
        return cast(Iterator[list[object]], map(split_lines, blocks))


class TextSink(FileSink):
    """Writes each record as `print` would."""

    suffix = ".txt"

    def _encoder(self, stream: BinaryIO) -> Encoder:
        return _TextEncoder(stream)


class _TextEncoder(Encoder):
    def write(self, records: list[object]) -> None:
        try:
            text = "\n".join(cast(list[str], records))
        except TypeError:
            text = "\n".join(map(_as_text, records))
        self._stream.write(text.encode() + b"\n")


def _as_text(value: object) -> str:
    if isinstance(value, bytes | bytearray):
        raise Unwritable(f"{value!r:.100} is bytes, not text\ndecode it first")
    return str(value)
