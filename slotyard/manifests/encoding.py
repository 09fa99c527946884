"""A Workload as the journal keeps it. It is not checked again, so a stricter release still runs it."""

from typing import Final

import msgspec

from slotyard.errors import Refused
from slotyard.manifests.model import Workload

_FORMAT: Final = b"1"


def encode(workload: Workload) -> bytes:
    return _FORMAT + b" " + msgspec.json.encode(workload)


def decode(data: bytes) -> Workload:
    version, _, body = data.partition(b" ")
    if version != _FORMAT:
        raise Refused(f"a manifest has format version {version.decode()}\nupgrade Slotyard to read it")
    return msgspec.json.decode(body, type=Workload)
