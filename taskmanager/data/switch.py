"""Joins each channel's consumer, a runner or another node, to what it reads: a file, a runner or a node.

Credit passes from end to end, so the switch buffers nothing itself.
"""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from msgspec.structs import replace

from slotyard.runner.exchange.messages import (
    MOST_CREDIT,
    Broken,
    Close,
    Credit,
    Data,
    Delivery,
    Open,
    PartitionId,
    Request,
)
from slotyard.runner.exchange.partition_file import CHUNK_BYTES, Unreadable
from taskmanager.data.store import PartitionStore


class Feed(Protocol):
    """The producing side of one channel."""

    def grant(self, amount: int) -> None: ...

    def close(self) -> None: ...


@dataclass(slots=True, eq=False)
class Channel:
    job: int
    request: Open
    deliver: Callable[[Delivery], None]
    credit: int
    """What may still be sent."""
    feed: Feed | None = None
    """None while a pipelined partition has yet to be offered."""

    @property
    def partition(self) -> tuple[int, PartitionId]:
        return self.job, (self.request.edge, self.request.indexes[0], self.request.attempts[0])

    def put(self, chunk: bytes) -> None:
        if len(chunk) > self.credit:
            raise ValueError("more bytes were sent than there was credit for")
        self.credit -= len(chunk)
        self.deliver(Data(self.request.channel, chunk))

    def fail(self, message: str, missing: int | None = None) -> None:
        self.deliver(Broken(self.request.channel, message, missing))


class Upstream:
    """The channels that one runner, or one other node, feeds. They have numbers of its own."""

    def __init__(self, send: Callable[[int, Request], None]) -> None:
        """`send` takes the job too."""
        self.send = send
        self.channels: dict[int, Channel] = {}
        self._numbers = count(1)

    def attach(self, channel: Channel) -> None:
        number = next(self._numbers)
        self.channels[number], channel.feed = channel, _Relay(self, channel.job, number)
        self.send(channel.job, replace(channel.request, channel=number, credit=channel.credit))

    def receive(self, delivery: Delivery) -> None:
        """Raises ValueError if it breaks the rules."""
        if isinstance(delivery, Data):
            if channel := self.channels.get(delivery.channel):
                channel.put(delivery.chunk)
        elif channel := self.channels.pop(delivery.channel, None):
            channel.fail(delivery.message, delivery.missing)
            self.send(channel.job, Close(delivery.channel))

    def fail(self, message: str) -> None:
        channels, self.channels = self.channels, {}
        for channel in channels.values():
            channel.fail(message)


@dataclass(frozen=True, slots=True)
class _Relay:
    upstream: Upstream
    job: int
    number: int

    def grant(self, amount: int) -> None:
        if self.number in self.upstream.channels:
            self.upstream.send(self.job, Credit(self.number, amount))

    def close(self) -> None:
        if self.upstream.channels.pop(self.number, None):
            self.upstream.send(self.job, Close(self.number))


class _FileFeed:
    def __init__(self, channel: Channel, chunks: Iterator[bytes]) -> None:
        self._channel = channel
        self._chunks = chunks
        self._granted = asyncio.Event()
        self._task = asyncio.create_task(self._send())

    def grant(self, amount: int) -> None:
        self._granted.set()

    def close(self) -> None:
        self._task.cancel()
        # Letting go closes the file, once any thread that is reading it has returned. The feed itself is in a
        # cycle, so it lasts until the next collection.
        self._chunks = iter(())

    async def _send(self) -> None:
        channel = self._channel
        try:
            while data := await asyncio.to_thread(self._gather):
                while data:
                    while not channel.credit:
                        self._granted.clear()
                        await self._granted.wait()
                    chunk, data = data[: channel.credit], data[channel.credit :]
                    channel.put(chunk)
        except Unreadable as error:
            channel.fail(str(error), error.index)

    def _gather(self) -> bytes:
        """Many small partitions share a message, and a trip to a thread."""
        gathered, size = [], 0
        while size < CHUNK_BYTES and (chunk := next(self._chunks, None)):
            gathered.append(chunk)
            size += len(chunk)
        return b"".join(gathered)


class Switch:
    def __init__(self, node: str, store: PartitionStore, peer: Callable[[str], Upstream]) -> None:
        self.node = node
        self._store = store
        self._peer = peer
        self._offered: dict[tuple[int, PartitionId], Upstream] = {}
        self._early: dict[tuple[int, PartitionId], set[Channel]] = {}

    def connect(self, channel: Channel) -> None:
        if channel.request.node != self.node:
            self._peer(channel.request.node).attach(channel)
        elif not channel.request.pipelined:
            channel.feed = _FileFeed(channel, self._store.read(channel.job, channel.request))
        elif runner := self._offered.get(channel.partition):
            runner.attach(channel)
        else:
            self._early.setdefault(channel.partition, set()).add(channel)

    def disconnect(self, channel: Channel) -> None:
        if channel.feed:
            channel.feed.close()
        else:
            self._early[channel.partition].remove(channel)
            if not self._early[channel.partition]:
                del self._early[channel.partition]

    def offer(self, job: int, partition: PartitionId, runner: Upstream) -> None:
        self._offered[job, partition] = runner
        for channel in self._early.pop((job, partition), ()):
            runner.attach(channel)

    def withdraw(self, job: int, partition: PartitionId) -> None:
        self._offered.pop((job, partition), None)


class Downstream:
    """The channels that one runner, or one other node, reads."""

    def __init__(self, switch: Switch, deliver: Callable[[Delivery], None]) -> None:
        self._switch = switch
        self._deliver = deliver
        self._channels: dict[int, Channel] = {}

    def receive(self, job: int, request: Request) -> None:
        """Only an Open needs the job. Raises ValueError if it breaks the rules."""
        match request:
            case Open():
                if request.channel in self._channels or not 0 < len(request.indexes) == len(request.attempts):
                    raise ValueError("a channel was opened twice, or without its producers")
                channel = Channel(job, request, self._deliver, _checked(request.credit))
                self._channels[request.channel] = channel
                self._switch.connect(channel)
            case Credit() if granted := self._channels.get(request.channel):
                granted.credit = _checked(granted.credit + _checked(request.amount))
                if granted.feed:
                    granted.feed.grant(request.amount)
            case Close() if closed := self._channels.pop(request.channel, None):
                self._switch.disconnect(closed)

    def close(self) -> None:
        while self._channels:
            self._switch.disconnect(self._channels.popitem()[1])


def _checked(credit: int) -> int:
    if not 0 <= credit <= MOST_CREDIT:
        raise ValueError(f"a channel's credit must be from 0 to {MOST_CREDIT:,} bytes, not {credit:,}")
    return credit
