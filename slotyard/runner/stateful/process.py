"""`process`: a user's function with state and timers for each key."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from math import inf
from typing import Generic, Literal, TypeVar, cast

from slotyard.runner.program import OperatorFailed
from slotyard.runner.stateful.event_time import seconds_of
from slotyard.runner.stateful.guarded import Guarded, Timed, keys_of, times_of
from slotyard.runner.stateful.keyed_state import detached, save, saved_entries, saved_watermark
from slotyard.runner.stateful.timers import Timers
from slotyard.runner.streaming.base import Batch, State, StreamPlace

K = TypeVar("K")
S = TypeVar("S")
Clock = Literal["event", "processing"]
_Saved = tuple[object, list[tuple[str, float]]]
"""A key's state, and the clock and time of each of its timers."""


class KeyContext(Generic[K, S]):
    """One key, during one call of a `process` function.

    `state` is None at first, and assigning None clears it. `time` is the record's event time, if it has one,
    or the time that the timer was set for. `timer` is the clock of the timer that is firing, if one is.
    """

    __slots__ = ("_schedule", "key", "state", "time", "timer", "watermark")

    def __init__(
        self,
        schedule: "_Schedule",
        key: K,
        state: S | None,
        time: float | None,
        timer: Clock | None,
        watermark: float,
    ) -> None:
        self._schedule = schedule
        self.key = key
        self.state = state
        self.time = time
        self.timer = timer
        self.watermark = watermark

    def set_timer(self, at: float | datetime, time: Clock = "event") -> None:
        """Has `on_timer` called for this key once the watermark, or the node's clock, reaches `at`."""
        timers, seconds = self._schedule.timers_for(time), seconds_of(at)
        if not self._schedule.is_closed:
            timers.add(seconds, self.key)

    def cancel_timer(self, at: float | datetime, time: Clock = "event") -> None:
        """Does nothing if this key has no such timer."""
        self._schedule.timers_for(time).remove(seconds_of(at), self.key)


class _Schedule:
    def __init__(self, has_callback: bool, timed: bool) -> None:
        self.timers = {"event": Timers(), "processing": Timers()}
        self.is_closed = False
        """The input has ended. A timer that sets the next would keep the job from ever finishing."""
        self._has_callback = has_callback
        self._timed = timed

    def timers_for(self, clock: str) -> Timers:
        if clock not in self.timers:
            raise OperatorFailed(f'a timer\'s time is "event" or "processing", not {clock!r}')
        if not self._has_callback:
            raise OperatorFailed("a timer needs a function to call; give process an on_timer")
        if clock == "event" and not self._timed:
            raise OperatorFailed(
                'these records have no event times; give each source an event_time, or use time="processing"'
            )
        return self.timers[clock]


_Context = KeyContext[object, object]


class Process(Guarded):
    def __init__(
        self,
        function: Callable[[object, _Context], object],
        on_timer: Callable[[_Context], object] | None,
        timed: bool,
        skips: bool,
        place: StreamPlace,
    ) -> None:
        super().__init__(skips, place)
        self._function = function
        self._on_timer = on_timer
        self._timed = timed
        self._schedule = _Schedule(on_timer is not None, timed)
        self._states: dict[object, object] = {}
        self._watermark = -inf
        """The last that was finite."""

    def restore(self, state: State) -> None:
        self._watermark = saved_watermark(state)
        with self.blame():
            for key, saved in saved_entries(state):
                value, timers = cast("_Saved", saved)
                self._keep(key, value)
                for clock, time in timers:
                    self._schedule.timers_for(clock).add(time, key)

    def snapshot(self) -> State:
        entries: dict[object, _Saved] = {key: (value, []) for key, value in self._states.items()}
        for clock, timers in self._schedule.timers.items():
            for time, key in timers:
                entries.setdefault(key, (None, []))[1].append((clock, time))
        with self.blame():
            return save(entries, self.place.key_groups, self._watermark)

    def push(self, batch: Batch) -> None:
        self.emit_timed(self._process(batch), batch.origin)
        self.emit_timed(self._fire("event", self._watermark))

    def advance(self, watermark: float) -> None:
        if watermark == inf:
            self._schedule.is_closed = True
            self.emit_timed(self._fire("event", inf))
            self.emit_timed(self._fire("processing", inf))
        else:
            self._watermark = max(self._watermark, watermark)
            self.emit_timed(self._fire("event", self._watermark))
        super().advance(watermark)

    def due(self) -> float:
        return self._schedule.timers["processing"].earliest()

    def tick(self, now: float) -> None:
        self.emit_timed(self._fire("processing", now))

    def _process(self, batch: Batch) -> Iterator[Timed]:
        for key, record, time in zip(keys_of(batch), batch.records, times_of(batch), strict=True):
            context = _Context(self._schedule, key, self._states.get(key), time, None, self._watermark)
            try:
                for result in _results(self._function(record, context)):
                    yield detached(result), time
            except (Exception, SystemExit) as error:
                self.reject(error, record, batch.origin)
            else:
                self._keep(key, context.state)

    def _fire(self, clock: Clock, until: float) -> Iterator[Timed]:
        """A timer that fails has no record to blame, so it always fails the job."""
        watermark = inf if self._schedule.is_closed else self._watermark
        for time, key in self._schedule.timers[clock].take(until):
            assert self._on_timer
            context = _Context(self._schedule, key, self._states.get(key), time, clock, watermark)
            with self.blame(f"a timer for {time}"):
                results = [detached(result) for result in _results(self._on_timer(context))]
            self._keep(key, context.state)
            stamp = time if clock == "event" else max(self._watermark, 0.0) if self._timed else None
            yield from ((result, stamp) for result in results)

    def _keep(self, key: object, state: object) -> None:
        if state is None:
            self._states.pop(key, None)
        else:
            self._states[key] = state


def _results(returned: object) -> Iterable[object]:
    if returned is None:
        return ()
    # These are nearly always meant as one record.
    is_one = isinstance(returned, str | bytes | dict) or (isinstance(returned, tuple) and returned)
    if is_one or not isinstance(returned, Iterable):
        raise OperatorFailed(
            f"the function returned a {type(returned).__name__}; yield records, or return a list or None"
        )
    return returned
