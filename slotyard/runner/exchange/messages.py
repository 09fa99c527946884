"""What a runner and its TaskManager say on their socket, which carries many channels each way.

A consumer opens a channel under a number of its own choosing, and grants credit in bytes. The producer's
side sends no more than that, so every hop can always take what arrives, and a stalled channel holds up no
other. A consumer pauses a channel by granting it nothing.
"""

from typing import Final

import msgspec

from slotyard import limits

MOST_CREDIT: Final = 4 * limits.MIB
"""What one channel may have outstanding."""

PartitionId = tuple[int, int, int]
"""Edge, producer's index, and attempt id."""


class Open(msgspec.Struct, tag=0, array_like=True, gc=False):
    """Asks for each producer's frames and end mark, in turn. If pipelined: of one, and one subpartition."""

    channel: int
    node: str
    edge: int
    pipelined: bool
    indexes: list[int]
    attempts: list[int]
    start: int
    stop: int
    credit: int


class Credit(msgspec.Struct, tag=1, array_like=True, gc=False):
    """The consumer has taken this many more bytes."""

    channel: int
    amount: int


class Close(msgspec.Struct, tag=2, array_like=True, gc=False):
    """The consumer wants no more."""

    channel: int


class Data(msgspec.Struct, tag=3, array_like=True, gc=False):
    channel: int
    chunk: bytes


class Broken(msgspec.Struct, tag=4, array_like=True, gc=False):
    """No more will come."""

    channel: int
    message: str
    missing: int | None = None
    """The index of a blocking partition that cannot be read."""


class Offer(msgspec.Struct, tag=5, array_like=True, gc=False):
    """All of the pipelined partitions that the runner now serves."""

    partitions: list[PartitionId]


Request = Open | Credit | Close
Delivery = Data | Broken
Message = Request | Delivery | Offer

DECODER: Final["msgspec.msgpack.Decoder[Message]"] = msgspec.msgpack.Decoder(Message)
