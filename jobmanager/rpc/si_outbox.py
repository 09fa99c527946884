"""The responses of one type that are on their way to a resource manager. They outlast its streams."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Final, Generic, TypeVar

_Response = TypeVar("_Response")

_ITEMS_PER_MESSAGE: Final = 1000
_MESSAGES: Final = 200


class Outbox(Generic[_Response]):
    def __init__(self, make: Callable[[], _Response]) -> None:
        self.streams: list[object] = []
        """Those that are open. The last is the one that is written to."""
        self.closed = False
        self._make = make
        self._messages: deque[_Response] = deque()
        self._items = 0
        self._part = 0
        self._changed = asyncio.Event()

    @property
    def full(self) -> bool:
        return len(self._messages) > _MESSAGES

    def next_item(self, part: int = 0) -> _Response:
        """The message to add one item to. Its parts are read in order, so `part` may only rise."""
        if not self._messages or self._items >= _ITEMS_PER_MESSAGE or part < self._part:
            self._messages.append(self._make())
            self._items = 0
            self.notify()
        self._items += 1
        self._part = part
        return self._messages[-1]

    def put(self, message: _Response) -> None:
        self._messages.append(message)
        self._items = _ITEMS_PER_MESSAGE
        self.notify()

    def take(self, stream: object) -> _Response | None:
        if not self._messages or self.streams[-1] is not stream:
            return None
        self.notify()
        return self._messages.popleft()

    def put_back(self, message: _Response) -> None:
        if not self._messages:
            self._items = _ITEMS_PER_MESSAGE
        self._messages.appendleft(message)

    def close(self) -> None:
        self.closed = True
        self.notify()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def changed(self) -> None:
        await self._changed.wait()
