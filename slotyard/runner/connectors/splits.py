"""Cuts large files and packs small ones into splits of even weight, and opens their pieces again."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, groupby, pairwise
from operator import itemgetter
from typing import BinaryIO, Final, NamedTuple

import msgspec

from slotyard import limits
from slotyard.runner.connectors.base import Records
from slotyard.runner.connectors.listing import File, Inputs, Paths, printable, this_node
from slotyard.runner.connectors.streaming import Unreadable
from slotyard.runner.deployment import Split
from slotyard.runner.program import OperatorFailed

SPLITS_PER_SUBTASK: Final = 16
WORTH_A_SPLIT: Final = 64 * limits.KIB
"""Splits are smaller than this only where a subtask would otherwise have none."""
GZIP_RATIO: Final = 4
FINGERPRINT_BYTES: Final = 32 * limits.KIB


class Piece(msgspec.Struct, array_like=True, gc=False):
    """Whole records of one file, as it was when listed."""

    name: bytes
    size: int
    modified: int
    start: int
    stop: int

    @property
    def file(self) -> File:
        return File(os.fsdecode(self.name), self.size, self.modified)


class Rows(NamedTuple):
    records: list[object]
    lines: Sequence[int]
    """For each record, or for what is unreadable, its line or row in the piece, counted from 1."""
    unreadable: Unreadable | None = None


_decode_pieces: Final = msgspec.msgpack.Decoder(list[Piece]).decode


class FileSource(ABC):
    def __init__(self, paths: Paths) -> None:
        self._inputs = Inputs(paths)
        self.label = self._inputs.label

    @abstractmethod
    def _boundaries(self, stream: BinaryIO, file: File, wanted: Sequence[int]) -> Iterator[int]:
        """Ascending offsets near the wanted ones at which a piece can start. There may be none."""

    @abstractmethod
    def _records(self, stream: BinaryIO, piece: Piece) -> Iterator[list[object]]: ...

    def _rows(self, stream: BinaryIO, piece: Piece) -> Iterator[Rows]:
        """The records with their places. It goes on past one that it cannot decode."""
        line = 1
        for records in self._records(stream, piece):
            yield Rows(records, range(line, line := line + len(records)))

    @abstractmethod
    def _lines_between(self, stream: BinaryIO, file: File, start: int, stop: int) -> int: ...

    def _files(self) -> list[File]:
        return self._inputs.files()

    def files(self, *, watched: bool) -> list[File]:
        return self._inputs.present() if watched else self._files()

    def would_read(self, path: str) -> bool:
        return self._inputs.would_read(path)

    def identity(self, file: File) -> bytes:
        """The same however its path is spelled. Links are not followed, since nodes' mounts may differ."""
        return os.fsencode(os.path.normpath(self._inputs.path(file.name)))

    def pieces(self, file: File, count: int) -> Generator[Piece, None, None]:
        """At most `count`. The same file is always cut in the same places."""
        with self._open(file) as stream:
            wanted = [file.size * number // count for number in range(1, count)]
            start = 0
            for stop in chain(self._boundaries(stream, file, wanted) if wanted else (), [file.size]):
                if stop > start:
                    yield Piece(os.fsencode(file.name), file.size, file.modified, start, stop)
                    start = stop

    def rows(self, piece: Piece) -> Generator[Rows, None, None]:
        with self._open(piece.file) as stream:
            yield from self._rows(stream, piece)

    def lines_between(self, file: File, start: int, stop: int) -> int:
        """Both offsets are where pieces start."""
        with self._open(file) as stream:
            return self._lines_between(stream, file, start, stop)

    def fingerprint(self, file: File) -> int:
        """Of its two ends. It tells a copy, which has a new modification time, from another file."""
        with self._open(file) as stream:
            tail = os.pread(stream.fileno(), FINGERPRINT_BYTES, max(file.size - FINGERPRINT_BYTES, 0))
            return zlib.crc32(stream.read(FINGERPRINT_BYTES) + tail)

    def head(self, file: File, size: int) -> int | None:
        """A checksum of how it began when it had `size` bytes. It may be growing, or may have gone."""
        try:
            with open(self._inputs.path(file.name), "rb") as stream:
                return zlib.crc32(stream.read(min(size, FINGERPRINT_BYTES)))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise OperatorFailed(
                f"cannot read {printable(file.name)} on {this_node()}: {error.strerror or error}"
            ) from None

    def list_splits(self, width: int) -> list[Split]:
        files = self._files()
        total = sum(map(_weight, files))
        each = min(total // (width * WORTH_A_SPLIT), SPLITS_PER_SUBTASK, 2 * limits.PARALLELISM // width)
        count = min(width * max(each, 1), total)
        splits = [_pack(list(group)) for _, group in groupby(self._place(files, total, count), itemgetter(0))]
        if sum(len(split.data) for split in splits) > limits.SPLIT_BYTES:
            raise OperatorFailed(
                f"{self.label} has {len(files):,} files, and their list passes the limit of "
                f"{limits.SPLIT_BYTES // limits.MIB} MiB\njoin small files, or read them in several flows"
            )
        return splits

    def read(self, split: bytes) -> Iterator[Records]:
        for piece in _decode_pieces(zlib.decompress(split)):
            file = piece.file
            origin = printable(file.name)
            with self._open(file) as stream:
                for records in self._records(stream, piece):
                    if records:
                        yield Records(origin, records)

    def _place(self, files: list[File], total: int, count: int) -> Iterator[tuple[int, int, Piece]]:
        """Lays the files end to end across `count` equal splits. Yields split, weight and piece."""
        position = 0
        for file in files:
            weight = _weight(file)
            crossed = range(position * count // total + 1, -(-(position + weight) * count // total))
            cuts: list[int] = []
            if crossed and weight * count * 4 > total:
                wanted = [(split * total // count - position) * file.size // weight for split in crossed]
                with self._open(file) as stream:
                    cuts = sorted(set(self._boundaries(stream, file, wanted)) - {0, file.size})
            for start, stop in pairwise([0, *cuts, file.size]):
                share = weight * (stop - start) // file.size if cuts else weight
                middle = 2 * position + (weight * (start + stop) // file.size if cuts else weight)
                piece = Piece(os.fsencode(file.name), file.size, file.modified, start, stop)
                yield middle * count // (2 * total), share, piece
            position += weight

    @contextmanager
    def _open(self, file: File) -> Iterator[BinaryIO]:
        path = self._inputs.path(file.name)
        try:
            with open(path, "rb") as stream:
                _check_unchanged(stream, file)
                try:
                    yield stream
                except OperatorFailed:
                    # A change explains whatever else is wrong with the file.
                    _check_unchanged(stream, file)
                    raise
                _check_unchanged(stream, file)
        except FileNotFoundError:
            raise OperatorFailed(
                f"{printable(path)} is missing on {this_node()}, though it was there when the job began\n"
                "keep inputs in place until the job ends, on a file system that all nodes share"
            ) from None
        except OSError as error:
            raise OperatorFailed(
                f"cannot read {printable(path)} on {this_node()}: {error.strerror or error}"
            ) from None


def _weight(file: File) -> int:
    return max(file.size * (GZIP_RATIO if file.name.endswith(".gz") else 1), 1)


def _pack(placed: list[tuple[int, int, Piece]]) -> Split:
    pieces = msgspec.msgpack.encode([piece for _, _, piece in placed])
    return Split(sum(weight for _, weight, _ in placed), zlib.compress(pieces))


def _check_unchanged(stream: BinaryIO, file: File) -> None:
    status = os.fstat(stream.fileno())
    if status.st_size != file.size:
        change = f"has {status.st_size:,} bytes, and had {file.size:,}"
    elif status.st_mtime_ns != file.modified:
        change = "has another modification time than"
    else:
        return
    raise OperatorFailed(
        f"{printable(file.name)} changed: on {this_node()} it {change} when the job began\n"
        "run the job once nothing writes to it; copies on several nodes must keep its time, as with `cp -p`"
    ) from None
