"""Channels' messages as they travel between nodes: whatever piles up during a write forms the next batch."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from slotyard import limits
from slotyard.runner.exchange.messages import Broken, Close, Credit, Data, Delivery, Open, Request
from slotyard.wire.v1 import data_pb2 as pb

_T = TypeVar("_T")


class Pile(Generic[_T]):
    def __init__(self) -> None:
        self._items: deque[tuple[_T, int]] = deque()
        self._added = asyncio.Event()

    def put(self, item: _T, size: int) -> None:
        self._items.append((item, size))
        self._added.set()

    async def take(self) -> list[_T]:
        while not self._items:
            self._added.clear()
            await self._added.wait()
        batch, room = [], limits.BATCH_BYTES
        while self._items and room > 0:
            item, size = self._items.popleft()
            batch.append(item)
            room -= size
        return batch


def weight(message: Request | Delivery) -> int:
    """About its bytes, and enough that a batch of small ones is quickly dealt with too."""
    if isinstance(message, Data):
        return 512 + len(message.chunk)
    return 512 + (16 * len(message.indexes) if isinstance(message, Open) else 0)


def requests_to_wire(requests: Sequence[tuple[int, Request]]) -> pb.ChannelRequests:
    batch = pb.ChannelRequests()
    for job, each in requests:
        match each:
            case Open():
                batch.opened.add(
                    channel=each.channel,
                    job=job,
                    edge=each.edge,
                    pipelined=each.pipelined,
                    indexes=each.indexes,
                    attempts=each.attempts,
                    start=each.start,
                    stop=each.stop,
                    credit=each.credit,
                )
            case Credit():
                batch.credits.add(channel=each.channel, amount=each.amount)
            case Close():
                batch.closed.append(each.channel)
    return batch


def requests_from_wire(batch: pb.ChannelRequests, node: str) -> Iterator[tuple[int, Request]]:
    for it in batch.opened:
        producers = it.indexes[:], it.attempts[:]
        yield it.job, Open(it.channel, node, it.edge, it.pipelined, *producers, it.start, it.stop, it.credit)
    for credit in batch.credits:
        yield 0, Credit(credit.channel, credit.amount)
    for channel in batch.closed:
        yield 0, Close(channel)


def deliveries_to_wire(deliveries: Sequence[Delivery]) -> pb.ChannelDeliveries:
    batch = pb.ChannelDeliveries()
    for each in deliveries:
        if isinstance(each, Data):
            batch.data.add(channel=each.channel, chunk=each.chunk)
        else:
            batch.broken.add(channel=each.channel, message=each.message, missing=each.missing)
    return batch


def deliveries_from_wire(batch: pb.ChannelDeliveries) -> Iterator[Delivery]:
    for data in batch.data:
        yield Data(data.channel, data.chunk)
    for each in batch.broken:
        yield Broken(each.channel, each.message, each.missing if each.HasField("missing") else None)
