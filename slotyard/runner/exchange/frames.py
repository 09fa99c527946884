"""Frames in a stream of bytes, on disk and on the wire alike: each has a checksum, and a mark ends them."""

import struct
from collections.abc import Iterator
from typing import Final
from zlib import crc32

from slotyard import limits
from slotyard.runner.exchange.errors import ExchangeFailed

_ONES: Final = 0xFFFFFFFF
_HEADER: Final = struct.Struct("<III")
"""The length, its complement, and the CRC-32 of what follows. So a damaged length is never waited for."""
HEADER_BYTES: Final = _HEADER.size
END: Final = _HEADER.pack(_ONES, 0, 0x21444E45)


class Damaged(Exception):
    """The bytes are not those that were written."""


def header(frame: bytes) -> bytes:
    if (size := len(frame)) > limits.VALUE_BYTES:
        raise ExchangeFailed(
            f"a batch of records takes {size:,} bytes, and the limit is {limits.VALUE_BYTES:,}; "
            "pass so large a value through a file instead"
        )
    return _HEADER.pack(size, size ^ _ONES, crc32(frame))


class Cutter:
    """Takes a stream in chunks of any size."""

    def __init__(self) -> None:
        self._held: list[bytes] = []
        self._lacking = 0

    def feed(self, chunk: bytes) -> Iterator[bytes | None]:
        """The frames that are now whole, and None for each end mark. Raises Damaged."""
        self._held.append(chunk)
        self._lacking -= len(chunk)
        if self._lacking > 0:
            return
        data, self._held, at = b"".join(self._held), [], 0
        while (lacking := at + HEADER_BYTES - len(data)) <= 0:
            size, complement, checksum = _HEADER.unpack_from(data, at)
            if size ^ complement != _ONES or (size == _ONES and not data.startswith(END, at)):
                raise Damaged("a frame's header is wrong")
            if size == _ONES:
                at += HEADER_BYTES
                yield None
                continue
            if (lacking := at + HEADER_BYTES + size - len(data)) > 0:
                break
            frame = data[at + HEADER_BYTES : (at := at + HEADER_BYTES + size)]
            if crc32(frame) != checksum:
                raise Damaged("a frame's checksum is wrong")
            yield frame
        self._held, self._lacking = [data[at:]] if at < len(data) else [], lacking
