"""The consumer's end of a subtask's edges: takes elements in turn, and aligns barriers."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Final

from slotyard.runner.deployment import Input
from slotyard.runner.exchange.errors import InputLost
from slotyard.runner.exchange.frames import HEADER_BYTES, Cutter, Damaged
from slotyard.runner.exchange.inputs import broke_off, pipelined_requests
from slotyard.runner.exchange.link import Link, Mailbox
from slotyard.runner.exchange.messages import Broken, Credit, Open
from slotyard.runner.streaming.elements import FRAMES, Barrier, Element

_GRANT_SECONDS: Final = 0.01


class Aligner:
    """Holds back each channel that has delivered a barrier, until all have."""

    def __init__(self, channels: int) -> None:
        self.held: set[int] = set()
        self._channels = channels
        self._current = 0
        self._over = 0
        """No checkpoint up to this one is still wanted."""

    def arrive(self, channel: int, checkpoint: int) -> bool:
        """Whether the checkpoint is to be taken now."""
        if checkpoint <= self._over:
            return False
        if checkpoint > self._current:
            self.abandon(checkpoint - 1)
            self._current = checkpoint
        self.held.add(channel)
        if len(self.held) < self._channels:
            return False
        self.abandon(checkpoint)
        return True

    def abandon(self, up_to: int) -> None:
        self._over = max(self._over, up_to)
        if self._current <= self._over:
            self.held.clear()


@dataclass(slots=True)
class _Channel:
    request: Open
    cutter: Cutter = field(default_factory=Cutter)
    frames: deque[bytes] = field(default_factory=deque)
    elements: deque[Element] = field(default_factory=deque)
    """What is left of the frame that was begun last."""
    received: int = 0
    begun: int = 0
    granted: int = 0
    """These three count bytes from the channel's start."""
    granted_at: float = 0


class Gate:
    """Credit is granted only for what has been worked through, so a channel that is held back stalls."""

    def __init__(self, link: Link, inputs: Sequence[Input], mailbox: Mailbox) -> None:
        requests = pipelined_requests(inputs)
        with link.lock:
            link.open(requests, mailbox)
        self.edges = [request.edge for request in requests]
        """By channel."""
        self.lost: InputLost | None = None
        self._link = link
        self._mailbox = mailbox
        self._channels = [_Channel(request) for request in requests]
        self._numbers = {request.channel: number for number, request in enumerate(requests)}
        self._aligner = Aligner(len(requests))
        self._turns: dict[int, None] = {}
        """The channels that have something and are not held back, with the next one first."""

    def take(self) -> tuple[int, Element] | None:
        """A channel and its next element, if any has come. A barrier is returned once all have sent it."""
        self._collect()
        while self._turns:
            channel = self._channels[number := next(iter(self._turns))]
            if not channel.elements:
                frame = channel.frames.popleft()
                channel.begun += HEADER_BYTES + len(frame)
                channel.elements.extend(FRAMES.decode(frame))
            element = channel.elements.popleft()
            del self._turns[number]
            if not isinstance(element, Barrier) or self._arrive(number, element):
                return number, element
            self.done(number)
        return None

    def done(self, number: int) -> None:
        """The element that was taken from this channel has been dealt with."""
        channel = self._channels[number]
        self._enrol(number)
        if channel.elements:
            return
        if not channel.frames:
            self._grant(channel, channel.received)
        elif monotonic() - channel.granted_at >= _GRANT_SECONDS:
            self._grant(channel, channel.begun)

    def abandon(self, up_to: int) -> None:
        self._aligner.abandon(up_to)
        self._enrol_all()

    def close(self) -> None:
        with self._link.lock:
            for channel in self._numbers:
                self._link.close(channel)

    def _arrive(self, number: int, barrier: Barrier) -> bool:
        held = len(self._aligner.held)
        is_whole = self._aligner.arrive(number, barrier.checkpoint)
        if len(self._aligner.held) <= held:
            self._enrol_all()
        return is_whole

    def _enrol_all(self) -> None:
        for number in range(len(self._channels)):
            self._enrol(number)

    def _enrol(self, number: int) -> None:
        channel = self._channels[number]
        if (channel.elements or channel.frames) and number not in self._aligner.held:
            self._turns[number] = None

    def _collect(self) -> None:
        while self._mailbox.deliveries:
            delivery = self._mailbox.deliveries.popleft()
            channel = self._channels[number := self._numbers[delivery.channel]]
            if isinstance(delivery, Broken):
                self.lost = self.lost or broke_off(channel.request, delivery.message)
                continue
            channel.received += len(delivery.chunk)
            try:
                channel.frames.extend(filter(None, channel.cutter.feed(delivery.chunk)))
            except Damaged as error:
                raise broke_off(channel.request, str(error)) from None
            self._enrol(number)
            if not (channel.frames or channel.elements):
                self._grant(channel, channel.received)  # A frame may be larger than the credit.

    def _grant(self, channel: _Channel, up_to: int) -> None:
        if up_to > channel.granted:
            with self._link.lock:
                self._link.send(Credit(channel.request.channel, up_to - channel.granted))
            channel.granted, channel.granted_at = up_to, monotonic()
