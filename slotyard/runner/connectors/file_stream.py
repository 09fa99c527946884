"""Reads files as a stream that can resume at any record and any parallelism, and watches for new ones.

Where a file is cut, and who reads each piece, depend on that file alone. So subtasks agree without talking,
even when they list a directory at different moments.
"""

import os
import time
import zlib
from collections import deque
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Final

import msgspec

from slotyard import limits
from slotyard.runner.connectors.listing import File, printable, this_node
from slotyard.runner.connectors.splits import FileSource, Piece, Rows
from slotyard.runner.connectors.streaming import Polled, decode_states
from slotyard.runner.program import OperatorFailed, Setting

PIECE_BYTES: Final = limits.MIB
MOST_PIECES: Final = 4096
UNFINISHED: Final = (".tmp", ".part", ".partial", ".crdownload")
"""A watch passes over names with these endings, since such files are about to be renamed."""

_DONE: Final = -1
_PIECES_PER_POLL: Final = 8
"""Passing over a piece of a CSV file means following its quotes, and no poll may take long."""


class _Progress(msgspec.Struct, array_like=True):
    path: bytes
    size: int
    modified: int
    fingerprint: int
    head: int | None
    pieces: int
    read: dict[int, int]
    """For each of the subtask's pieces, how many records have been read, or `_DONE`."""

    @property
    def finished(self) -> bool:
        return all(count == _DONE for count in self.read.values())


class _Positions(msgspec.Struct, tag="files"):
    files: list[_Progress]


class FileStream:
    def __init__(self, source: FileSource, watch: float | None, piece_bytes: int = PIECE_BYTES) -> None:
        """`watch` is the seconds between listings."""
        self.source = source
        self.watch = watch
        self.piece_bytes = piece_bytes
        self.label = source.label

    def check(self) -> None:
        self.source.files(watched=self.watch is not None)

    def open_reader(
        self, index: int, parallelism: int, restored: Sequence[bytes], setting: Setting
    ) -> "FileReader":
        return FileReader(self, index, parallelism, decode_states(restored, _Positions, self.label))


class FileReader:
    def __init__(self, stream: FileStream, index: int, parallelism: int, restored: list[_Positions]) -> None:
        self._stream = stream
        self._source = stream.source
        self._index = index
        self._parallelism = parallelism
        self._known: dict[bytes, _Progress] = {}
        self._queue: deque[File] = deque()
        self._settling: set[File] = set()
        self._arrived: list[File] = []
        """Its share of the files that are settling, but for any that keep changing."""
        self._next_listing = 0.0
        self._polls: Generator[Polled, None, None] | None = None
        self._most = 0
        files = self._files()
        self._restore(restored, files)
        self._list(files)

    @property
    def ended(self) -> bool:
        return self._stream.watch is None and not self._queue

    def poll(self, most: int) -> Polled | None:
        if not self._queue and self._stream.watch is not None and time.monotonic() >= self._next_listing:
            self._list(self._files())
        if not self._queue:
            return None
        self._most = most
        self._polls = self._polls or self._read(self._queue[0])
        if polled := next(self._polls, None):
            return polled
        name = printable(self._queue.popleft().name)
        self._polls = None
        return Polled(name, [], str)

    def splits(self) -> Collection[str]:
        # The file that is last in line holds the watermark back for all before it, which may be thousands.
        ends = [self._queue[0], self._queue[-1]] if self._queue else []
        return {printable(file.name) for file in (*ends, *self._arrived[-1:])}

    def idle(self) -> Collection[str]:
        return ()

    def lag(self) -> int | None:
        return None if self._queue else 0

    def snapshot(self, checkpoint: int) -> bytes:
        return msgspec.msgpack.encode(_Positions(list(self._known.values())))

    def completed(self, checkpoint: int) -> None:
        pass

    def close(self) -> None:
        if self._polls:
            self._polls.close()

    def _share(self, path: bytes, pieces: int) -> range:
        return range((self._index - zlib.crc32(path)) % self._parallelism, pieces, self._parallelism)

    def _files(self) -> dict[bytes, File]:
        files = self._source.files(watched=self._stream.watch is not None)
        return {self._source.identity(file): file for file in files}

    def _restore(self, restored: list[_Positions], files: dict[bytes, File]) -> None:
        """Subtasks list at different moments, so some may have saved a file that others had forgotten."""
        versions: dict[tuple[bytes, int, int], _Progress] = {}
        for saved in (file for positions in restored for file in positions.files):
            if mine := self._share(saved.path, saved.pieces):
                blank = msgspec.structs.replace(saved, read={})
                progress = versions.setdefault((saved.path, saved.size, saved.fingerprint), blank)
                progress.read.update({piece: saved.read[piece] for piece in mine if piece in saved.read})
        gone = []
        for (path, _, _), progress in versions.items():
            if path in files and self._is_same(files[path], progress):
                # Pieces that no state lists belong to a subtask that had not yet found the file.
                progress.read = dict.fromkeys(self._share(path, progress.pieces), 0) | progress.read
                self._known[path] = progress
            else:
                gone.append(progress)
        for progress in gone:
            # An unfinished one takes the place of any other, so that the listing reports it.
            if not progress.finished or progress.path not in self._known:
                self._known[progress.path] = progress

    def _list(self, files: dict[bytes, File]) -> None:
        watch = self._stream.watch
        self._next_listing = time.monotonic() + (watch or 0)
        for path in self._known.keys() - files.keys():
            if not self._known[path].finished:
                raise OperatorFailed(
                    f"{printable(os.fsdecode(path))} is missing on {this_node()}, and was not yet read to "
                    "its end\nput it back, and keep each input in place until a checkpoint after it has "
                    "been read"
                )
            if watch is not None:
                del self._known[path]
        settled, self._settling, self._arrived = self._settling, set(), []
        seen = {file.name for file in settled}
        for path, file in files.items():
            progress = self._recall(path, file)
            if not progress and (watch is None or file in settled):
                progress = self._admit(path, file)
            if not progress and watch is not None and not file.name.endswith(UNFINISHED):
                self._settling.add(file)
                if file.name not in seen and self._share(path, self._pieces(file)):
                    self._arrived.append(file)
            if progress and not progress.finished:
                self._queue.append(file)

    def _pieces(self, file: File) -> int:
        return min(-(-file.size // self._stream.piece_bytes), MOST_PIECES)

    def _admit(self, path: bytes, file: File) -> _Progress | None:
        pieces = self._pieces(file)
        if not (mine := self._share(path, pieces)):
            return None
        head, fingerprint = self._source.head(file, file.size), self._source.fingerprint(file)
        progress = _Progress(
            path, file.size, file.modified, fingerprint, head, pieces, dict.fromkeys(mine, 0)
        )
        self._known[path] = progress
        return progress

    def _is_same(self, file: File, progress: _Progress) -> bool:
        return file.size == progress.size and (
            file.modified == progress.modified or self._source.fingerprint(file) == progress.fingerprint
        )

    def _recall(self, path: bytes, file: File) -> _Progress | None:
        """None for a new file, which in a watch may have the name of a finished one."""
        if not (progress := self._known.get(path)):
            return None
        if self._is_same(file, progress):
            progress.modified = file.modified
            return progress
        replaceable = self._stream.watch is not None and progress.finished
        # One that begins as before was appended to, and reading it as new would repeat its records.
        if replaceable and self._source.head(file, progress.size) != progress.head:
            del self._known[path]
            return None
        raise OperatorFailed(
            f"{printable(file.name)} changed after the job began to read it: it has {file.size:,} bytes, and "
            f"had {progress.size:,}\nput it back as it was, and add records as new files; write each under a "
            "name that starts with a dot, and rename it once it is whole"
        )

    def _read(self, file: File) -> Generator[Polled, None, None]:
        progress = self._known[self._source.identity(file)]
        name, lines = printable(file.name), _Lines(self._source, file)
        with closing(self._source.pieces(file, progress.pieces)) as pieces:
            for number, piece in enumerate(pieces):
                if progress.read.get(number, _DONE) != _DONE:
                    with closing(self._source.rows(piece)) as runs:
                        for rows in _runs_from(runs, progress.read[number]):
                            yield from self._deal(rows, progress.read, number, name, lines, piece)
                    progress.read[number] = _DONE
                if progress.finished:
                    break
                if number % _PIECES_PER_POLL == _PIECES_PER_POLL - 1:
                    yield Polled(name, [], str)
        # A file may turn out to have fewer pieces, as when it is gzipped.
        progress.read = dict.fromkeys(progress.read, _DONE)

    def _deal(
        self, rows: Rows, read: dict[int, int], number: int, name: str, lines: "_Lines", piece: Piece
    ) -> Iterator[Polled]:
        """Positions move before each yield, since a snapshot may come before the next poll."""
        start = 0
        while True:
            stop = start + self._most
            places = rows.lines[start:stop]
            read[number] += len(places)
            locate = partial(lines.locate, piece.start, places)
            yield Polled(name, rows.records[start:stop], locate, rows.unreadable)
            if (start := stop) >= len(rows.lines):
                return


def _runs_from(runs: Iterator[Rows], skipped: int) -> Iterator[Rows]:
    """Runs that are passed over come out empty, so that no poll takes long."""
    for rows in runs:
        if skipped:
            count = len(rows.lines)
            rows = Rows(rows.records[skipped:], rows.lines[skipped:])
            skipped = max(skipped - count, 0)
        yield rows


class _Lines:
    """Counts the lines before a piece only for an error, and goes on from the piece that last needed it."""

    def __init__(self, source: FileSource, file: File) -> None:
        self._source = source
        self._file = file
        self._offset = 0
        self._before = 0

    def locate(self, start: int, places: Sequence[int], index: int) -> str:
        name = printable(self._file.name)
        if start < self._offset:
            self._offset = self._before = 0
        if start > self._offset:
            try:
                self._before += self._source.lines_between(self._file, self._offset, start)
            except OperatorFailed:  # The file has gone, which must not hide the error that is being reported.
                return f"{name}, line {places[index]} from byte {start}"
            self._offset = start
        return f"{name}:{self._before + places[index]}"
