"""A TaskManager's end of the socket to one dataflow runner, which reaches that runner's job and no other."""

import asyncio
from collections.abc import Callable

import structlog

from slotyard.runner.channel import FrameReader, frame
from slotyard.runner.exchange.messages import DECODER, Broken, Data, Event, Message, Offer, PartitionId
from taskmanager.data.switch import Downstream, Switch, Upstream

log = structlog.get_logger()


class RunnerLink(asyncio.Protocol):
    def __init__(self, switch: Switch, job: int, relay: Callable[[Event], None] | None = None) -> None:
        """`relay` takes what the runner has to tell the JobManager."""
        self._relay = relay
        self._switch = switch
        self._job = job
        self._frames = FrameReader(DECODER)
        self._reads = Downstream(switch, self._send)
        self._feeds = Upstream(lambda _, request: self._send(request))
        self._offered: list[PartitionId] = []

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._frames.feed(data):
                if isinstance(message, Offer):
                    self._offer(message.partitions)
                elif isinstance(message, Event):
                    if self._relay:
                        self._relay(message)
                elif isinstance(message, Data | Broken):
                    self._feeds.receive(message)
                else:
                    self._reads.receive(self._job, message)
        except ValueError as error:
            # User code can write to any descriptor of its runner.
            log.warning("runner_garbled", job=self._job, cause=str(error))
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._offer([])
        self._feeds.fail("the process that was writing it ended")
        self._reads.close()

    def _offer(self, partitions: list[PartitionId]) -> None:
        for partition in self._offered:
            self._switch.withdraw(self._job, partition)
        self._offered = partitions
        for partition in partitions:
            self._switch.offer(self._job, partition, self._feeds)

    def _send(self, message: Message) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))
