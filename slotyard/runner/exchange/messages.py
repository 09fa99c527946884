"""What a runner and its TaskManager say on their socket, which carries many channels each way.

A consumer opens a channel under a number of its own choosing, and grants credit in bytes. The producer's
side sends no more than that, so every hop can always take what arrives, and a stalled channel holds up no
other. A consumer pauses a channel by granting it nothing.
"""

from typing import Annotated, Final

import msgspec

from slotyard import limits

MOST_CREDIT: Final = 4 * limits.MIB
"""What one channel may have outstanding."""

_Small = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_Attempt = Annotated[int, msgspec.Meta(ge=0)]
"""Checked as they are decoded, since one runner's bad number must not break a stream that jobs share."""

PartitionId = tuple[int, int, int]
"""Edge, producer's index, and attempt id."""


class Open(msgspec.Struct, tag=0, array_like=True, gc=False):
    """Asks for each producer's frames and end mark, in turn. If pipelined: of one, and one subpartition."""

    channel: int
    node: str
    edge: _Small
    pipelined: bool
    indexes: list[_Small]
    attempts: list[_Attempt]
    start: _Small
    stop: _Small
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
    missing: _Small | None = None
    """The index of a blocking partition that cannot be read."""


class Offer(msgspec.Struct, tag=5, array_like=True, gc=False):
    """All of the pipelined partitions that the runner now serves."""

    partitions: list[PartitionId]


class Event(msgspec.Struct, tag=6, array_like=True, gc=False):
    """Passes between a streaming dataflow's runner and the JobManager."""

    attempt: _Attempt
    data: bytes


Request = Open | Credit | Close
Delivery = Data | Broken
Message = Request | Delivery | Offer | Event

DECODER: Final["msgspec.msgpack.Decoder[Message]"] = msgspec.msgpack.Decoder(Message)
