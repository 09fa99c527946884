"""Where watermarks come from, and how those of several inputs become one."""

from dataclasses import dataclass
from math import inf
from time import time

from slotyard.runner.streaming.base import Batch, Splits, StreamOperator, StreamPlace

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
