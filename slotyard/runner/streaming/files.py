"""The files of a checkpoint: one part for each subtask, and the metadata that makes them whole.

Each begins with a header that gives the format's version. A part then has its operators' state as plain
blobs, and last an index of them. Checksums form a chain from the JobManager's handle through the metadata and
the indexes to every blob.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple, TypeVar
from zlib import crc32

import msgspec

from slotyard.files import sync_directory
from slotyard.runner.deployment import encode
from slotyard.runner.streaming.base import State

VERSION: Final = 1
METADATA: Final = "metadata"
_MAGIC: Final = b"slotyard-state"
_HEADER: Final = _MAGIC + struct.pack("<H", VERSION)
_CHECKSUM: Final = struct.Struct("<I")
_T = TypeVar("_T")


class Damage(Exception):
    """A file is not as it was written. Its text names the file."""


class Extent(msgspec.Struct, array_like=True, gc=False):
    offset: int
    size: int
    checksum: int


class Entry(msgspec.Struct):
    """Where one operator's state is in a part."""

    kind: str
    keyed: dict[int, Extent]
    items: list[Extent]
    union: list[Extent]

    @property
    def extents(self) -> list[Extent]:
        return [*self.keyed.values(), *self.items, *self.union]


class Tally(msgspec.Struct):
    """What a subtask's gauge goes on from."""

    late: int
    bad: int
    watermark: float


class Part(msgspec.Struct):
    vertex: int
    index: int
    entries: Extent
    """A `dict[str, Entry]`, by operator's name."""
    tally: Tally

    @property
    def size(self) -> int:
        return self.entries.offset + self.entries.size


class Metadata(msgspec.Struct):
    run: str
    attempt: int
    checkpoint: int
    key_groups: int
    parts: list[Part]
    """By vertex, and then by index."""


class Handle(msgspec.Struct):
    """How the JobManager names a checkpoint."""

    path: bytes
    checksum: int

    @property
    def directory(self) -> Path:
        return Path(os.fsdecode(self.path))


class Saved(NamedTuple):
    kind: str
    state: State


def part_path(directory: Path, vertex: int, index: int) -> Path:
    return directory / f"state-{vertex}-{index}"


def write_part(path: Path, states: Mapping[str, Saved]) -> Extent:
    """Returns where its index is."""
    with _created(path) as file:

        def put(blob: bytes) -> Extent:
            return Extent(file.tell(), file.write(blob), crc32(blob))

        entries = {
            name: Entry(
                kind,
                {group: put(blob) for group, blob in state.keyed.items()},
                list(map(put, state.items)),
                list(map(put, state.union)),
            )
            for name, (kind, state) in states.items()
        }
        return put(encode(entries))


def read_entries(directory: Path, part: Part) -> dict[str, Entry]:
    path = part_path(directory, part.vertex, part.index)
    (index,) = read_blobs(path, [part.entries])
    return _decoded(path, index, dict[str, Entry])


def read_blobs(path: Path, extents: Iterable[Extent]) -> Iterator[bytes]:
    with _opened(path) as file:
        for extent in extents:
            file.seek(extent.offset)
            blob = file.read(extent.size)
            if len(blob) != extent.size:
                raise Damage(f"{path} has been cut short")
            if crc32(blob) != extent.checksum:
                raise Damage(f"{path} does not match its checksum")
            yield blob


def write_metadata(directory: Path, metadata: Metadata) -> Handle:
    body, unfinished = encode(metadata), directory / f".{METADATA}"
    with _created(unfinished) as file:
        file.write(_CHECKSUM.pack(crc32(body)) + body)
    unfinished.replace(directory / METADATA)
    sync_directory(directory)
    sync_directory(directory.parent)
    return Handle(bytes(directory), crc32(body))


def read_metadata(directory: Path) -> tuple[Metadata, Handle]:
    with _opened(path := directory / METADATA) as file:
        checksum, body = file.read(_CHECKSUM.size), file.read()
    if checksum != _CHECKSUM.pack(crc32(body)):
        raise Damage(f"{path} does not match its checksum")
    return _decoded(path, body, Metadata), Handle(bytes(directory), crc32(body))


@contextmanager
def _created(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        file.write(_HEADER)
        yield file
        file.flush()
        os.fsync(file.fileno())
    sync_directory(path.parent)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            header = file.read(len(_HEADER))
            if len(header) != len(_HEADER) or not header.startswith(_MAGIC):
                raise Damage(f"{path} does not begin as Slotyard's state does")
            if header != _HEADER:
                version = int.from_bytes(header[len(_MAGIC) :], "little")
                raise Damage(f"{path} is in format {version}, and this Slotyard reads format {VERSION}")
            yield file
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise Damage(f"{path} is missing") from None


def _decoded(path: Path, data: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise Damage(f"{path} cannot be decoded: {error}") from None
