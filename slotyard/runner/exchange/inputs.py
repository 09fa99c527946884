"""Reads a subtask's inputs: from this node's disk, and over channels that it grants credit."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NamedTuple

import msgspec

from slotyard import limits
from slotyard.runner.deployment import Input, Producers
from slotyard.runner.exchange.errors import ExchangeFailed, InputLost
from slotyard.runner.exchange.frames import Cutter, Damaged
from slotyard.runner.exchange.link import Link, Mailbox
from slotyard.runner.exchange.messages import Broken, Credit, Delivery, Open
from slotyard.runner.exchange.partition_file import Unreadable, read_partitions
from slotyard.runner.program import Frame

IN_FLIGHT_BYTES: Final = 4 * limits.MIB
"""The credit that the channels which a subtask reads at one time share, within the next two bounds."""
_LEAST_CREDIT: Final = 16 * limits.KIB
_MOST_PIPELINED_CREDIT: Final = 512 * limits.KIB

_PRODUCERS: Final = msgspec.msgpack.Decoder(Producers)


class _Producer(NamedTuple):
    number: int
    attempt: int
    node: str


@dataclass(slots=True)
class _Channel:
    request: Open
    cutter: Cutter = field(default_factory=Cutter)
    owed: int = 0
    """Bytes that have been taken, and not yet granted again."""


class Inputs:
    def __init__(self, link: Link, node: str, partitions: Path) -> None:
        self._link = link
        self._node = node
        self._partitions = partitions

    def read_blocking(self, source: Input) -> Generator[Frame, None, None]:
        """Asks each node for all that it has at once, and takes the producers in their order."""
        producers = _producers(source)
        by_node: dict[str, list[_Producer]] = {}
        for producer in producers:
            by_node.setdefault(producer.node, []).append(producer)
        local = [(each.number, each.attempt) for each in by_node.pop(self._node, ())]
        chunks = read_partitions(self._partitions, source.edge, local, source.start, source.stop)
        streams = {self._node: _cut(chunks)}
        credit = max(IN_FLIGHT_BYTES // max(len(by_node), 1), _LEAST_CREDIT)
        requests = [_request(source, some, source.start, source.stop, credit) for some in by_node.values()]
        try:
            for request in requests:
                streams[request.node] = _cut(self._fetch(_Channel(request), self._open([request])))
            for index, _, node in producers:
                try:
                    while (data := next(streams[node])) is not None:
                        yield Frame(source.edge, index, data)
                except Damaged as error:
                    raise _missing(source.edge, index, node, f"is damaged: {error}") from None
                except Unreadable as error:
                    raise _missing(source.edge, error.index, node, str(error)) from None
        finally:
            chunks.close()
            self._close(requests)

    def read_pipelined(self, sources: Sequence[Input]) -> Generator[Frame, None, None]:
        """Takes whatever arrives first, since a producer that feeds two inputs may be held up on either."""
        requests = pipelined_requests(sources)
        mailbox = self._open(requests)
        channels = {request.channel: _Channel(request) for request in requests}
        while channels:
            delivery = _take(mailbox)
            if not (channel := channels.get(delivery.channel)):
                continue  # Its producer went away after its end mark.
            request = channel.request
            if isinstance(delivery, Broken):
                raise broke_off(request, delivery.message)
            self._took(channel, len(delivery.chunk))
            try:
                for data in channel.cutter.feed(delivery.chunk):
                    if data is not None:
                        yield Frame(request.edge, request.indexes[0], data)
                    else:
                        self._grant(channels.pop(request.channel))
                        self._close([request])
            except Damaged as error:
                raise broke_off(request, str(error)) from None

    def _fetch(self, channel: _Channel, mailbox: Mailbox) -> Iterator[bytes]:
        while not isinstance(delivery := _take(mailbox), Broken):
            self._took(channel, len(delivery.chunk))
            yield delivery.chunk
        if delivery.missing is not None:
            raise Unreadable(delivery.missing, delivery.message)
        raise InputLost(delivery.message, unreachable=channel.request.node)

    def _open(self, requests: Sequence[Open]) -> Mailbox:
        mailbox = Mailbox(deque(), self._link.condition())
        with self._link.lock:
            self._link.open(requests, mailbox)
        return mailbox

    def _took(self, channel: _Channel, size: int) -> None:
        channel.owed += size
        if channel.owed * 4 >= channel.request.credit:
            self._grant(channel)

    def _grant(self, channel: _Channel) -> None:
        if channel.owed:
            with self._link.lock:
                self._link.send(Credit(channel.request.channel, channel.owed))
            channel.owed = 0

    def _close(self, requests: Sequence[Open]) -> None:
        with self._link.lock, suppress(ExchangeFailed):  # Without the socket, they are closed already.
            for request in requests:
                self._link.close(request.channel)


def pipelined_requests(sources: Sequence[Input]) -> list[Open]:
    """One for each channel."""
    wanted = [
        (source, producer, subpartition)
        for source in sources
        for producer in _producers(source)
        for subpartition in range(source.start, source.stop)
    ]
    credit = min(max(IN_FLIGHT_BYTES // max(len(wanted), 1), _LEAST_CREDIT), _MOST_PIPELINED_CREDIT)
    return [_request(source, [producer], at, at + 1, credit) for source, producer, at in wanted]


def _producers(source: Input) -> list[_Producer]:
    listed = _PRODUCERS.decode(source.producers)
    return [
        _Producer(listed.first + position, attempt, listed.node_names[node])
        for position, (attempt, node) in enumerate(zip(listed.attempts, listed.nodes, strict=True))
    ]


def _request(source: Input, producers: Sequence[_Producer], start: int, stop: int, credit: int) -> Open:
    indexes, attempts = [each.number for each in producers], [each.attempt for each in producers]
    return Open(0, producers[0].node, source.edge, source.pipelined, indexes, attempts, start, stop, credit)


def _take(mailbox: Mailbox) -> Delivery:
    with mailbox.arrived:
        while not mailbox.deliveries:
            mailbox.arrived.wait()
        return mailbox.deliveries.popleft()


def _cut(chunks: Iterator[bytes]) -> Iterator[bytes | None]:
    cutter = Cutter()
    for chunk in chunks:
        yield from cutter.feed(chunk)
    raise Damaged("it has no end mark")


def _missing(edge: int, index: int, node: str, cause: str) -> InputLost:
    return InputLost(f"what upstream task {index} left on node {node} {cause}", missing=(edge, index))


def broke_off(request: Open, cause: str) -> InputLost:
    message = f"its input from upstream task {request.indexes[0]} on node {request.node} broke off: {cause}"
    return InputLost(message, unreachable=request.node, pipelined=True)
