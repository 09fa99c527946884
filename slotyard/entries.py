"""Reads the file of `--each-line`, however it was saved."""

import codecs
import os
from typing import IO

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.sizes import format_size

_WIDE = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_entries(path: str | os.PathLike[str]) -> list[str]:
    try:
        with open(path, "rb") as file:
            return entries_in(file, os.fspath(path))
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None


def entries_in(file: IO[bytes], name: str) -> list[str]:
    """Each line that is not blank, as it stands. Bytes that are not UTF-8 reach the command unchanged."""
    data = file.read(limits.JOB_BYTES + 1)
    if len(data) > limits.JOB_BYTES:
        raise InvalidRequest(f"{name} passes the limit of {format_size(limits.JOB_BYTES)} on a job's size")
    entries = []
    for number, line in enumerate(lines_in(data, name), start=1):
        if b"\0" in line:
            raise InvalidRequest(
                f"{name}:{number}: the line holds a NUL byte; save the file as UTF-8 text, one entry a line"
            )
        if len(line) > limits.ENTRY_BYTES:
            raise InvalidRequest(
                f"{name}:{number}: the line passes the limit of {limits.ENTRY_BYTES:,} bytes on an entry"
            )
        if line.strip():
            entries.append(os.fsdecode(line))
    if not entries:
        raise InvalidRequest(f"{name} has no lines, so the array is empty")
    return entries


def lines_in(data: bytes, name: str) -> list[bytes]:
    """The lines of a text file, with UTF-16 and UTF-32 turned into UTF-8."""
    for mark, encoding in _WIDE:
        if data.startswith(mark):
            try:
                data = data.decode(encoding).encode()
            except UnicodeError as error:
                raise InvalidRequest(f"{name} starts as {encoding.upper()}, but is not: {error}") from None
            break
    # Files that were joined have a byte order mark at the start of each part.
    return [line.removeprefix(codecs.BOM_UTF8) for line in data.splitlines()]
