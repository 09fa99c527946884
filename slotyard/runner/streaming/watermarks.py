"""Where watermarks come from, and how those of several inputs become one."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from time import time

from slotyard.runner.streaming.base import Batch, Splits, StreamOperator, StreamPlace
from slotyard.runner.streaming.elements import End, Idle

Signal = float | bool
"""A watermark, or whether the stream is now idle."""


class Valve:
    """Lets through the least watermark of the channels that count. Each method returns what to pass on."""

    def __init__(self, channels: int) -> None:
        self.output = -inf
        self._marks = [-inf] * channels
        self._active = set(range(channels))
        self._aligned = set(range(channels))
        """Those that are active, and not behind the output."""

    def advance(self, channel: int, watermark: float) -> list[Signal]:
        if channel not in self._active or watermark <= self._marks[channel]:
            return []
        self._marks[channel] = watermark
        if watermark >= self.output:
            self._aligned.add(channel)
        return self._rise(self._least())

    def set_idle(self, channel: int, is_idle: bool) -> list[Signal]:
        if is_idle != (channel in self._active):
            return []
        if not is_idle:
            self._active.add(channel)
            if self._marks[channel] >= self.output:
                self._aligned.add(channel)
            return [False] if len(self._active) == 1 else []
        self._active.remove(channel)
        self._aligned.discard(channel)
        signals = []
        if self._marks[channel] == self.output:
            signals = self._rise(self._least() if self._active else max(self._marks))
        return signals if self._active else [*signals, True]

    def _least(self) -> float:
        return min((self._marks[channel] for channel in self._aligned), default=-inf)

    def _rise(self, watermark: float) -> list[Signal]:
        if watermark <= self.output:
            return []
        self.output = watermark
        return [watermark]


class Confluence:
    """A subtask's valve, with rules that keep records from becoming late after idleness."""

    def __init__(self, edges: Sequence[int]) -> None:
        """`edges` has each channel's."""
        self._valve = Valve(len(edges))
        self._edges = edges
        self._marks = [-inf] * len(edges)
        self._unended = set(range(len(edges)))
        self._idle: set[int] = set()
        self._alike: set[int] = set()
        """The edges over which the other subtasks of this vertex hear what this one does."""

    @property
    def ended(self) -> bool:
        return not self._unended

    def is_unanimous(self) -> bool:
        return bool(self._edges) and self._alike.issuperset(self._edges)

    def advance(self, channel: int, watermark: float) -> list[Signal]:
        self._marks[channel] = watermark
        return self._valve.advance(channel, watermark)

    def set_idle(self, channel: int, element: Idle) -> list[Signal]:
        """Unanimous senders wake together, and are idle only once each has caught up with the rest."""
        group = self._group(channel, element)
        if element.is_idle:
            self._idle.add(channel)
            return self._rest(group)
        self._idle.discard(channel)
        signals = []
        for each in group:
            # It holds the watermark where that is, or a quicker channel would make all of its records late.
            signals += self._valve.set_idle(each, False) + self._valve.advance(each, self._valve.output)
        return signals

    def end(self, channel: int, element: End) -> list[Signal]:
        self._unended.remove(channel)
        group = self._group(channel, element)
        return [] if self.ended else self._valve.set_idle(channel, True) + self._rest(group)

    def _group(self, channel: int, element: Idle | End) -> list[int]:
        edge = self._edges[channel]
        if element.unanimous or element.reaches_all:
            self._alike.add(edge)
        candidates = self._unended if element.unanimous else self._unended & {channel}
        return [each for each in candidates if self._edges[each] == edge]

    def _rest(self, group: list[int]) -> list[Signal]:
        if not self._idle.issuperset(group) or len({self._marks[each] for each in group}) > 1:
            return []
        return [signal for each in group for signal in self._valve.set_idle(each, True)]


@dataclass(slots=True)
class _Split:
    heard: float
    """When it last had records, by the clock."""
    latest: float = -inf
    """Until it has begun, the latest time that was seen before it was found."""
    has_begun: bool = False
    is_idle: bool = False


class Watermarks(StreamOperator):
    """Keeps the watermark `delay` behind the latest event time of the split that is furthest behind.

    A split that has waited `idle` seconds for records is left out. With none left, the stream is idle.
    """

    def __init__(self, delay: float, idle: float | None, place: StreamPlace) -> None:
        super().__init__(place)
        self._delay = delay
        self._patience = inf if idle is None else idle
        self._splits: dict[str, _Split] = {}
        self._starved: frozenset[str] = frozenset()
        self._latest = self._output = -inf
        self._is_idle = False

    def push(self, batch: Batch) -> None:
        assert batch.times
        split = self._splits.setdefault(batch.split, _Split(0))
        split.latest = max(max(batch.times), split.latest if split.has_begun else -inf)
        split.has_begun, split.is_idle = True, False
        self._latest = max(self._latest, split.latest)
        self._become(is_idle=False)
        self.place.out.emit(batch)
        split.heard = time()  # Only now, so that time spent under back-pressure does not count.
        self._update()

    def set_splits(self, splits: Splits) -> None:
        now = time()
        self._splits = {name: self._splits.get(name) or _Split(now, self._latest) for name in splits.open}
        self._starved = splits.starved
        self._update()

    def advance(self, watermark: float) -> None:
        if watermark == inf:
            self._output = inf
            self.place.out.advance(inf)

    def set_idle(self, is_idle: bool) -> None:
        self._become(is_idle)

    def due(self) -> float:
        if self._patience == inf:
            return inf
        waiting = (self._splits[name] for name in self._starved)
        return min((each.heard for each in waiting if not each.is_idle), default=inf) + self._patience

    def tick(self, now: float) -> None:
        for name in self._starved:
            self._splits[name].is_idle |= self._splits[name].heard + self._patience <= now
        self._update()

    def _update(self) -> None:
        active = [each.latest for each in self._splits.values() if not each.is_idle]
        if active:
            self._become(is_idle=False)
        if (watermark := min(active, default=self._latest) - self._delay) > self._output:
            self._output = watermark
            self.place.out.advance(watermark)
        self._become(is_idle=not active)

    def _become(self, is_idle: bool) -> None:
        if is_idle != self._is_idle:
            self._is_idle = is_idle
            self.place.out.set_idle(is_idle)
