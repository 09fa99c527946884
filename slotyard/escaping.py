"""Carries any bytes of a path, an argument or a variable in the wire's UTF-8 text."""

import os
import re
from typing import Final

from slotyard.errors import InvalidRequest

_SURROGATE: Final = re.compile("[\udc80-\udcff]")
_ESCAPE: Final = re.compile(rb"\0([89a-fA-F][0-9a-fA-F])")


def escape(text: str) -> str:
    """Text from the operating system, as valid UTF-8. It cannot hold NUL, so NUL marks other bytes."""
    if "\0" in text:
        raise _holds_nul(text)
    if text.isascii():
        return text
    try:
        text = os.fsencode(text).decode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{text[:60]!r} cannot be passed to a program: {error.reason}") from None
    return _SURROGATE.sub(lambda match: f"\0{ord(match[0]) & 0xFF:02x}", text)


def unescape(text: str) -> bytes:
    data = text.encode()
    if b"\0" in data:
        data = _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), data)
        if b"\0" in data:
            raise _holds_nul(text)
    return data


def _holds_nul(text: str) -> InvalidRequest:
    return InvalidRequest(f"{text[:60]!r} holds a NUL character, which no argument, path or variable can")
