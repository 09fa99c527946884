"""What a streaming edge carries. A frame is a list of these, in MessagePack."""

import pickle
from typing import Final

import msgspec

from slotyard.runner.operators.base import pack
from slotyard.runner.streaming.base import Batch


class Records(msgspec.Struct, tag=0, array_like=True, gc=False):
    pickled: bytes

    @staticmethod
    def of(batch: Batch) -> "Records":
        return Records(pack((batch.records, batch.origin, batch.times, batch.keys)))

    def batch(self, edge: int) -> Batch:
        records, origin, times, keys = pickle.loads(self.pickled)
        return Batch(records, origin, times, keys, edge=edge)


class Watermark(msgspec.Struct, tag=1, array_like=True, gc=False):
    time: float


class Idle(msgspec.Struct, tag=2, array_like=True, gc=False):
    is_idle: bool
    unanimous: bool
    """All subtasks of the sender's vertex say the same, though not at the same moment."""
    reaches_all: bool
    """All subtasks of the receiver's vertex hear it."""


class Barrier(msgspec.Struct, tag=3, array_like=True, gc=False):
    checkpoint: int
    pause: bool


class End(msgspec.Struct, tag=4, array_like=True, gc=False):
    """Only barriers follow."""

    unanimous: bool
    reaches_all: bool


Element = Records | Watermark | Idle | Barrier | End

FRAMES: Final["msgspec.msgpack.Decoder[list[Element]]"] = msgspec.msgpack.Decoder(list[Element])
