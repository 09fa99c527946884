"""Blobs on disk: files named by the SHA-256 of their content, which appear only when whole."""

import hashlib
import os
import re
from pathlib import Path
from types import TracebackType
from typing import Final, Self

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.sizes import format_size

CHUNK_BYTES: Final = 1 << 19


def blob_name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def check_blob_name(name: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", name):
        raise InvalidRequest(f"{name[:80]!r} is not a blob's name, which is 64 hexadecimal digits")
    return name


def check_value_size(what: str, size: int) -> None:
    if size > limits.VALUE_BYTES:
        raise InvalidRequest(
            f"{what} takes {size:,} bytes, and the limit on one value is {limits.VALUE_BYTES:,} "
            f"({format_size(limits.VALUE_BYTES)}); pass it through a file instead"
        )


class BlobWriter:
    """A context in which a blob is written. Leaving it without `finish` leaves nothing behind."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.size = 0
        self._partial = directory / f".partial-{os.urandom(8).hex()}"
        self._file = self._partial.open("wb")
        self._hash = hashlib.sha256()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._partial.unlink(missing_ok=True)
        self._file.close()

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)
        self.size += len(data)

    def finish(self, durable: bool = False) -> str:
        """Gives the blob its name, and returns it."""
        self._file.flush()
        if durable:
            os.fsync(self._file.fileno())
        name = self._hash.hexdigest()
        self._partial.replace(self._partial.with_name(name))
        return name
