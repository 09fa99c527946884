"""Gives a source's records their event times."""

from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from numbers import Real
from typing import Final

from slotyard.runner.operators.base import Function
from slotyard.runner.program import OperatorFailed
from slotyard.runner.stateful.guarded import Guarded
from slotyard.runner.streaming.base import Batch, StreamPlace
from slotyard.runner.streaming.watermarks import Watermarks

_FURTHEST: Final = 1e11
"""In seconds it is the year 5138, and in milliseconds 1973. One such time would make all others late."""


class EventTime(Watermarks):
    def __init__(
        self, function: Function, delay: float, idle: float | None, skips: bool, place: StreamPlace
    ) -> None:
        super().__init__(delay, idle, place)
        self._guard = Guarded(skips, place)
        self._time_of = lambda record: seconds_of(function(record))

    def push(self, batch: Batch) -> None:
        times, good = self._guard.apply(self._time_of, batch)
        if times:
            super().push(replace(good, times=times))


def seconds_of(time: object) -> float:
    """A datetime with no zone is in UTC, since the nodes' zones may differ."""
    if type(time) is float or type(time) is int:
        seconds = float(time)
    elif isinstance(time, datetime):
        return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    elif isinstance(time, Real | Decimal) and not isinstance(time, bool):
        seconds = float(time)
    else:
        raise OperatorFailed(
            f"a time is a datetime or a number of seconds since 1970, not a {type(time).__name__}; "
            "convert text with float or datetime.fromisoformat"
        )
    if not -_FURTHEST < seconds < _FURTHEST:
        raise OperatorFailed(f"{time} is not a time in seconds since 1970; divide milliseconds by 1000")
    return seconds
