"""A runner's end of the socket to its TaskManager, which all of its subtasks share."""

import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from slotyard.runner.channel import FrameReader, frame
from slotyard.runner.exchange.errors import ExchangeFailed
from slotyard.runner.exchange.messages import (
    DECODER,
    Broken,
    Close,
    Credit,
    Data,
    Delivery,
    Event,
    Message,
    Offer,
    Open,
    PartitionId,
)


class Subscriber(Protocol):
    def on_credit(self, amount: int) -> None: ...

    def on_close(self) -> None: ...


class Served(Protocol):
    def subscribe(self, request: Open) -> Subscriber | None:
        """None if the subpartition has all of its readers."""


@dataclass(frozen=True, slots=True)
class Mailbox:
    """Where some channels' deliveries wait. Their credit bounds it."""

    deliveries: deque[Delivery]
    arrived: threading.Condition


class Link:
    """`lock` guards every channel's state, and must be held for all methods but `condition`.

    A channel between two subtasks of this runner has a negative number, and never leaves the process.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.lock = threading.RLock()
        self.on_event: Callable[[Event], None] | None = None
        """It is called with the lock held."""
        self._socket = connection
        self._numbers = count(1)
        self._mailboxes: dict[int, Mailbox] = {}
        self._served: Mapping[PartitionId, Served] = {}
        self._subscribers: dict[int, Subscriber] = {}
        self._listener: threading.Thread | None = None

    def condition(self) -> threading.Condition:
        return threading.Condition(self.lock)

    def offer(self, partitions: Mapping[PartitionId, Served]) -> None:
        if partitions or self._served:
            self._served = partitions
            self.send(Offer(list(partitions)))

    def open(self, requests: Iterable[Open], mailbox: Mailbox) -> None:
        """Gives each request its channel's number, and sends them together."""
        remote = []
        for request in requests:
            here = (request.edge, request.indexes[0], request.attempts[0]) in self._served
            request.channel = -next(self._numbers) if here else next(self._numbers)
            self._mailboxes[request.channel] = mailbox
            if here:
                self._receive(request)
            else:
                remote.append(frame(request))
        if remote:
            self._write(b"".join(remote))

    def close(self, channel: int) -> None:
        if self._mailboxes.pop(channel, None):
            self.send(Close(channel))

    def send(self, message: Message) -> None:
        if not isinstance(message, Offer | Event) and message.channel < 0:
            self._receive(message)
        else:
            self._write(frame(message))

    def _write(self, data: bytes) -> None:
        if not self._listener:
            self._listener = threading.Thread(target=self._listen, name="slotyard-exchange", daemon=True)
            self._listener.start()
        try:
            self._socket.sendall(data)
        except OSError as error:
            raise ExchangeFailed(f"the runner has lost its socket to the TaskManager: {error}") from None

    def _listen(self) -> None:
        frames = FrameReader(DECODER)
        with suppress(OSError, ValueError, ExchangeFailed):
            while data := self._socket.recv(1 << 18):
                messages = frames.feed(data)
                with self.lock:
                    for message in messages:
                        self._receive(message)
        with self.lock:
            # Later writes must fail too, since nothing would hear their answers.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            for channel in list(self._mailboxes):
                self._receive(Broken(channel, "the runner has lost its socket to the TaskManager"))
            for channel in list(self._subscribers):
                self._receive(Close(channel))

    def _receive(self, message: Message) -> None:
        match message:
            case Data() | Broken() if mailbox := self._mailboxes.get(message.channel):
                mailbox.deliveries.append(message)
                mailbox.arrived.notify()
            case Credit() if subscriber := self._subscribers.get(message.channel):
                subscriber.on_credit(message.amount)
            case Close() if subscriber := self._subscribers.pop(message.channel, None):
                subscriber.on_close()
            case Event() if self.on_event:
                self.on_event(message)
            case Open():
                served = self._served.get((message.edge, message.indexes[0], message.attempts[0]))
                if served and (subscriber := served.subscribe(message)):
                    self._subscribers[message.channel] = subscriber
                else:
                    self.send(Broken(message.channel, "another attempt has already read it"))
