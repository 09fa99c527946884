"""A TaskManager's end of one keeper: its two sockets and its ticket pipe."""

import asyncio
import os
import socket
from array import array
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Final, Generic, TypeVar

import msgspec
import structlog

from slotyard.runner.channel import Batch, FrameReader, Outcome, frame
from taskmanager.keeper.messages import Goodbye, Hello, Launch, Stop
from taskmanager.keepers import Keepers

log = structlog.get_logger()

_T = TypeVar("_T")
_OUTCOMES: Final = msgspec.msgpack.Decoder(Outcome)
_NEWS: Final["msgspec.msgpack.Decoder[Hello | Goodbye]"] = msgspec.msgpack.Decoder(Hello | Goodbye)


class _Messages(asyncio.Protocol, Generic[_T]):
    def __init__(
        self, frames: FrameReader[_T], deliver: Callable[[list[_T]], None], garbled: Callable[[], None]
    ) -> None:
        self.closed = asyncio.Event()
        self._frames = frames
        self._deliver = deliver
        self._garbled = garbled
        self._trusted = True

    def data_received(self, data: bytes) -> None:
        try:
            if self._trusted and (messages := self._frames.feed(data)):
                self._deliver(messages)
        except ValueError as error:
            # User code can write to any descriptor of its runner.
            log.warning("worker_garbled", cause=str(error))
            self._trusted = False
            self._garbled()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


class Worker:
    """Make one, await `start`, and await `ended` to release what it holds."""

    def __init__(self, keepers: Keepers, on_outcomes: Callable[[list[Outcome]], None]) -> None:
        self._keepers = keepers
        self._outcomes = _Messages(FrameReader(_OUTCOMES), on_outcomes, self.kill)
        self._news = _Messages(FrameReader(_NEWS), self._on_news, self.kill)
        self._pid: int | None = None
        self._goodbye: Goodbye | None = None

    async def start(self, launch: Launch) -> None:
        loop = asyncio.get_running_loop()
        with ExitStack() as theirs, ExitStack() as on_failure:
            (control, their_control), (data, their_data) = pairs = socket.socketpair(), socket.socketpair()
            for own, other in pairs:
                on_failure.enter_context(own)
                theirs.enter_context(other)
            self._tickets, issue = os.pipe()
            self._issue: int | None = issue
            os.set_blocking(self._tickets, False)
            self._keepers.request([their_control.fileno(), their_data.fileno(), self._tickets])
            on_failure.pop_all()
        self._control, _ = await loop.create_unix_connection(lambda: self._news, sock=control)
        self._data, _ = await loop.create_unix_connection(lambda: self._outcomes, sock=data)
        self._order(launch)

    def send(self, batch: Batch) -> None:
        if not self._data.is_closing():
            self._data.write(frame(batch))

    def issue(self, tickets: Iterable[int]) -> None:
        if self._issue is not None and (data := array("I", tickets).tobytes()):
            os.write(self._issue, data)

    def drain(self) -> list[int]:
        """Takes back the tickets that have not been claimed, in one atomic read."""
        try:
            return array("I", os.read(self._tickets, 1 << 16)).tolist()
        except BlockingIOError:
            return []

    def stop(self, ticket: int | None) -> None:
        self._order(Stop(ticket))

    def dismiss(self) -> None:
        """Tells the worker that no more tasks will come, so that it ends when it is idle."""
        if self._issue is not None:
            os.close(self._issue)
            self._issue = None
        self._half_close(self._data)

    def kill(self) -> None:
        """Has the keeper kill the slot's processes at once, as it would if this TaskManager died."""
        self.dismiss()
        self._half_close(self._control)

    async def ended(self) -> tuple[Goodbye | None, list[int]]:
        """Once its processes are gone: the keeper's last word, if any, and the unclaimed tickets."""
        await self._news.closed.wait()
        await self._keepers.keeper_ended(self._pid, cleanly=self._goodbye is not None)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._outcomes.closed.wait(), 5)
        self._data.abort()
        self.dismiss()
        unclaimed = self.drain()
        os.close(self._tickets)
        return self._goodbye, unclaimed

    def _order(self, order: Launch | Stop) -> None:
        # Once the socket has been half closed, the keeper is already killing everything.
        with suppress(RuntimeError):
            self._control.write(frame(order))

    @staticmethod
    def _half_close(transport: asyncio.Transport) -> None:
        if not transport.is_closing():
            transport.write_eof()

    def _on_news(self, messages: list[Hello | Goodbye]) -> None:
        for message in messages:
            if isinstance(message, Hello):
                self._pid = message.pid
                self._keepers.pids.add(message.pid)
            else:
                self._goodbye = message
