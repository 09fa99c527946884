"""Tumbling, sliding and session windows. Inside, times are whole microseconds, so that bounds are exact."""

from bisect import bisect_right
from collections.abc import Iterator
from math import inf
from operator import itemgetter
from time import time as clock
from typing import Final, NamedTuple, cast

from slotyard.runner.stateful.accumulators import Accumulator
from slotyard.runner.stateful.guarded import LATE, Guarded, Timed, keys_of
from slotyard.runner.stateful.keyed_state import detached, save, saved_entries, saved_watermark
from slotyard.runner.stateful.timers import Timers
from slotyard.runner.streaming.base import Batch, State, StreamPlace

MICROSECONDS: Final = 1_000_000
_Held = list[tuple[int, object]]
"""A session's records and their times, where values cannot be merged."""


class Shape(NamedTuple):
    size: int
    """For sessions, the gap."""
    slide: int
    """0 for sessions."""
    in_event_time: bool


class _Windows(Guarded):
    def __init__(self, shape: Shape, accumulator: Accumulator, skips: bool, place: StreamPlace) -> None:
        super().__init__(skips, place)
        self.shape = shape
        self.accumulator = accumulator
        self.open: dict[object, dict[int, tuple[int, object]]] = {}
        """By key and then by end: a window's start and value."""
        self.timers = Timers()
        self.closed = -inf
        """No window that ends by then takes a record. It is saved, so that none is emitted twice."""

    def add(self, key: object, record: object, time: int) -> bool:
        """False if the record is late."""
        raise NotImplementedError

    def result(self, value: object) -> list[object]:
        """What a window that closes with this value yields, if anything."""
        return [value]

    def forget(self, key: object) -> None:
        """The key's earliest window has just left `open`."""

    def restore(self, state: State) -> None:
        self.closed = saved_watermark(state)
        with self.blame():
            self.open = cast("dict[object, dict[int, tuple[int, object]]]", dict(saved_entries(state)))
        for key, windows in self.open.items():
            for end in windows:
                self.timers.add(end, key)

    def snapshot(self) -> State:
        with self.blame():
            return save(self.open, self.place.key_groups, self.closed)

    def push(self, batch: Batch) -> None:
        if self.shape.in_event_time:
            assert batch.times, "the client refuses a window on records without times"
            times = [round(time * MICROSECONDS) for time in batch.times]
        else:
            # The clock may be set back, and another node's may have been ahead.
            times = [int(max(clock() * MICROSECONDS, self.closed))] * len(batch.records)
        late, late_times = [], []
        for key, record, time in zip(keys_of(batch), batch.records, times, strict=True):
            try:
                if not self.add(key, record, time):
                    late.append(record)
                    late_times.append(time / MICROSECONDS)
            except (Exception, SystemExit) as error:
                self.reject(error, record, batch.origin)
        if late:
            self.place.counts.late += len(late)
            self.place.out.emit_side(LATE, Batch(late, batch.origin, late_times))

    def advance(self, watermark: float) -> None:
        if self.shape.in_event_time or watermark == inf:
            self.emit_timed(self._close(watermark))
        super().advance(watermark)

    def due(self) -> float:
        return inf if self.shape.in_event_time else self.timers.earliest() / MICROSECONDS

    def tick(self, now: float) -> None:
        if not self.shape.in_event_time:
            self.emit_timed(self._close(now))

    def _close(self, seconds: float) -> Iterator[Timed]:
        if abs(seconds) != inf:
            self.closed = max(self.closed, round(seconds * MICROSECONDS))
        for time, key in self.timers.take(inf if seconds == inf else self.closed):
            end, windows = int(time), self.open[key]
            start, value = windows.pop(end)
            if not windows:
                del self.open[key]
            self.forget(key)
            stamp = None
            if self.shape.in_event_time:
                # A result belongs to its window's last instant, so a later window of the same size holds it.
                self.closed, stamp = max(self.closed, end), (end - 1) / MICROSECONDS
            for result in self.result(value):
                yield (key, start / MICROSECONDS, end / MICROSECONDS, result), stamp


class FixedWindows(_Windows):
    """They start at the multiples of the slide."""

    def add(self, key: object, record: object, time: int) -> bool:
        size, slide, _ = self.shape
        last = time - time % slide
        if last + size <= self.closed:
            return False
        accumulator, windows = self.accumulator, self.open.get(key, {})
        values = []
        for start in range(last, int(max(time, self.closed)) - size, -slide):
            own = detached(record) if size > slide and accumulator.keeps_records else record
            held = windows.get(start + size)
            values.append((start, accumulator.add(held[1], own) if held else accumulator.first(own)))
        # Only now, so that a bad record is in none of its windows.
        for entry in values:
            if (end := entry[0] + size) not in windows:
                self.open[key] = windows
                self.timers.add(end, key)
            windows[end] = entry
        return True


class Sessions(_Windows):
    """Records less than the gap apart share a session, which ends the gap after its last."""

    def __init__(self, shape: Shape, accumulator: Accumulator, skips: bool, place: StreamPlace) -> None:
        super().__init__(shape, accumulator, skips, place)
        self._ends: dict[object, list[int]] = {}
        """By key, in order. Closed sessions stay at the front for a while, as removing each would be slow."""

    def restore(self, state: State) -> None:
        super().restore(state)
        self._ends = {key: sorted(windows) for key, windows in self.open.items()}

    def forget(self, key: object) -> None:
        if key not in self.open:
            del self._ends[key]
        elif len(self._ends[key]) > 2 * (count := len(self.open[key])):
            del self._ends[key][:-count]

    def add(self, key: object, record: object, time: int) -> bool:
        windows, ends, end = self.open.get(key, {}), self._ends.get(key, []), time + self.shape.size
        first = bisect_right(ends, time, len(ends) - len(windows))
        met = [each for each in ends[first : first + 2] if windows[each][0] < end]
        if (end := max([end, *met])) <= self.closed:
            return False
        start = min(time, windows[met[0]][0]) if met else time
        value = self._joined([windows[each][1] for each in met], record, time)
        for each in met:
            del windows[each]
            self.timers.remove(each, key)
        windows[end] = start, value
        ends[first : first + len(met)] = [end]
        self.open[key], self._ends[key] = windows, ends
        self.timers.add(end, key)
        return True

    def _joined(self, values: list[object], record: object, time: int) -> object:
        """A record is as long as the gap, so it meets at most two sessions."""
        if not self.accumulator.merges:
            held, *others = cast("list[_Held]", values or [[]])
            held += [(time, record), *(entry for other in others for entry in other)]
            return held
        value = self.accumulator.add(values[0], record) if values else self.accumulator.first(record)
        return self.accumulator.merge(value, values[1]) if len(values) > 1 else value

    def result(self, value: object) -> list[object]:
        if self.accumulator.merges:
            return [value]
        folded: list[object] = []
        for _, record in sorted(cast("_Held", value), key=itemgetter(0)):
            try:
                folded = [
                    self.accumulator.add(folded[0], record) if folded else self.accumulator.first(record)
                ]
            except (Exception, SystemExit) as error:
                self.reject(error, record, "")
        return folded
