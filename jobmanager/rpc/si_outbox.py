"""The responses of one type that are on their way to a resource manager. They outlast its streams."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Final, Generic, TypeVar

_Response = TypeVar("_Response")

_ITEMS_PER_MESSAGE: Final = 500
_ITEMS: Final = 200_000


@dataclass(slots=True)
class _Batch(Generic[_Response]):
    message: _Response
    items: int = 0
    field: int = 0
    sealed: bool = False


class Outbox(Generic[_Response]):
    def __init__(self, make: type[_Response]) -> None:
        self.name = make.__name__
        self.streams: list[object] = []
        """Those that are open. The last is the one that is written to."""
        self.closed = False
        self._make = make
        self._batches: deque[_Batch[_Response]] = deque()
        self._items = 0
        self._writing = False
        self._changed = asyncio.Event()

    @property
    def full(self) -> bool:
        return self._items >= _ITEMS and not self.closed

    def next_item(self, field: int) -> _Response:
        """The message to add one item to, in the field of that number.

        Items stay in order for a reader who takes a message's fields in the order of their numbers.
        """
        batch = self._batches[-1] if self._batches else None
        if batch is None or batch.sealed or batch.items >= _ITEMS_PER_MESSAGE or field < batch.field:
            self._batches.append(batch := _Batch(self._make()))
            self.notify()
        batch.items += 1
        batch.field = field
        self._items += 1
        return batch.message

    def put(self, message: _Response) -> None:
        """Adds a message that nothing may join."""
        self._batches.append(_Batch(message, sealed=True))
        self.notify()

    def begin_write(self, stream: object) -> _Response | None:
        """One write at a time over all streams, so that a message whose write fails is not overtaken."""
        if self._writing or not self._batches or self.streams[-1] is not stream:
            return None
        self._writing = self._batches[0].sealed = True
        return self._batches[0].message

    def end_write(self, written: bool) -> None:
        self._writing = False
        if written:
            self._items -= self._batches.popleft().items
        self.notify()

    def close(self) -> None:
        self.closed = True
        self.notify()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def changed(self) -> None:
        await self._changed.wait()
