"""The producer's end of a streaming edge: gathers elements into frames, and limits the work in flight.

Credit bounds bytes, but a few kilobytes can be minutes of work for a slow operator. So each subpartition also
has a window of records, which follows how long its consumer takes to get through them.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import Final, NamedTuple

from slotyard import limits
from slotyard.runner.deployment import encode
from slotyard.runner.exchange.frames import HEADER_BYTES
from slotyard.runner.exchange.pipelined import PipelinedPartition
from slotyard.runner.streaming.base import Batch
from slotyard.runner.streaming.elements import Element, End, Idle, Records, Watermark
from slotyard.runner.streaming.senders import sliced

QUEUE_SECONDS: Final = 0.2
"""How long a record should wait on one edge, at most."""
_FIRST_WINDOW: Final = 4
_FRAME_BYTES: Final = 64 * limits.KIB


class _Flight(NamedTuple):
    end: int
    """Where its frame ends in the subpartition's bytes."""
    records: int
    queued: int
    """The records that were in flight once it had been sent."""
    sent: float


class Window:
    """How many records may be in flight on one subpartition."""

    def __init__(self) -> None:
        self.size = _FIRST_WINDOW
        self.in_flight = 0
        self._flights: deque[_Flight] = deque()
        self._written = 0

    def sent(self, size: int, records: int, now: float) -> None:
        self._written += size
        if records:
            self.in_flight += records
            self._flights.append(_Flight(self._written, records, self.in_flight, now))

    def taken(self, bytes_behind: int, now: float) -> None:
        while self._flights and self._flights[0].end <= self._written - bytes_behind:
            flight = self._flights.popleft()
            self.in_flight -= flight.records
            fitting = max(int(flight.queued * QUEUE_SECONDS / max(now - flight.sent, 1e-6)), 1)
            if fitting < flight.queued:
                self.size = min(self.size, fitting)
            else:
                self.size = max(self.size, min(fitting, 2 * flight.queued))


@dataclass(slots=True)
class _Lane:
    window: Window = field(default_factory=Window)
    elements: list[Element] = field(default_factory=list)
    records: int = 0
    size: int = 0


class EdgeOutlet:
    def __init__(
        self, partition: PipelinedPartition, is_unanimous: Callable[[], bool] = lambda: False
    ) -> None:
        self._is_unanimous = is_unanimous
        self._reaches_all = partition.consumers > 1
        self.width = len(partition.sizes)
        self._partition = partition
        self._lanes = [_Lane() for _ in range(self.width)]
        self._filled: set[int] = set()
        self._blocked = 0.0
        self._blocked_since = inf
        partition.on_taken = self._on_taken

    def blocked_seconds(self) -> float:
        """How long it has waited for its consumers. Any thread may ask."""
        return self._blocked + max(monotonic() - self._blocked_since, 0)

    def put(self, subpartition: int, batch: Batch) -> None:
        lane, done, count = self._lanes[subpartition], 0, len(batch.records)
        while done < count:
            if lane.window.in_flight + lane.records >= lane.window.size:
                self._await_room(lane.window)
            # Frames are acknowledged whole, so several must fit in the window for a steady flow.
            most = lane.window.size // 4 + 1
            length = min(count - done, most)
            element = Records.of(batch if length == count else sliced(batch, slice(done, done + length)))
            done += length
            lane.elements.append(element)
            lane.records += length
            lane.size += len(element.pickled)
            self._filled.add(subpartition)
            if lane.size >= _FRAME_BYTES or lane.records >= most:
                self._send(subpartition)

    def advance(self, watermark: float) -> None:
        # The end of input has an element of its own. As a watermark, it would overtake idle channels.
        if watermark < inf:
            self.signal(Watermark(watermark))

    def set_idle(self, is_idle: bool) -> None:
        self.signal(Idle(is_idle, self._is_unanimous(), self._reaches_all))

    def end(self) -> None:
        self.signal(End(self._is_unanimous(), self._reaches_all))

    def signal(self, element: Element) -> None:
        for lane in self._lanes:
            if lane.elements and type(lane.elements[-1]) is type(element) is Watermark:
                lane.elements.pop()
            lane.elements.append(element)
        self._filled.update(range(self.width))

    def flush(self) -> None:
        for subpartition in list(self._filled):
            self._send(subpartition)

    def _send(self, subpartition: int) -> None:
        lane = self._lanes[subpartition]
        frame, records = encode(lane.elements), lane.records
        lane.elements, lane.records, lane.size = [], 0, 0
        self._filled.remove(subpartition)
        with self._partition.lock:
            lane.window.sent(HEADER_BYTES + len(frame), records, monotonic())
            self._partition.put(subpartition, frame)
        if not self._partition.has_room():
            self._wait(self._partition.has_room)

    def _await_room(self, window: Window) -> None:
        self.flush()
        self._wait(lambda: window.in_flight < window.size)

    def _wait(self, condition: Callable[[], bool]) -> None:
        self._blocked_since = monotonic()
        self._partition.wait_until(condition)
        self._blocked, self._blocked_since = self.blocked_seconds(), inf

    def _on_taken(self, subpartition: int) -> None:
        self._lanes[subpartition].window.taken(self._partition.untaken(subpartition), monotonic())
