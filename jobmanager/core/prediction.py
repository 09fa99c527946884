"""Predicts run times from each user's recent work, and turns them into places in line.

A prediction only orders those who wait. Reservations and kills go by time limits.
"""

from collections import OrderedDict, deque
from collections.abc import Mapping
from math import inf
from typing import Final, NamedTuple

from jobmanager.core.objects import Allocation, Ask
from slotyard.resources import Resources

_USERS: Final = 10_000
_RUNS_PER_USER: Final = 8
_RUNS_IN_MEANS: Final = 1000
_FADING: Final = 0.6
"""The weight of a run, against that of the one after it."""
_OTHER_LIMIT: Final = 0.25
_OTHER_SIZE: Final = 0.5
_PRIOR: Final = 0.1
"""The weight of the time limit, or of everyone's mean where there is none."""
_SHORT: Final = 10.0
"""Where runs take no longer than this on average, waits are too short to be worth a change of order."""
LONGEST_HANDICAP: Final = 64
"""In mean run times."""
HALF_HANDICAP: Final = 4
"""Work of so many times the mean area gets half of the longest handicap."""


class _Run(NamedTuple):
    seconds: float
    duration: float
    need: Resources


class Predictor:
    """All of its scales are the partition's own means, so it suits jobs of minutes and of days alike."""

    def __init__(self, capacity: Mapping[str, int]) -> None:
        self._capacity = capacity
        self._runs: OrderedDict[str, deque[_Run]] = OrderedDict()
        self._count = 0
        self._mean_seconds = 0.0
        self._mean_area = 0.0
        """An area is seconds times a share of the partition."""

    def learn(self, allocation: Allocation, now: float) -> None:
        """Call when an ask's last allocation goes, so that an array or a gang counts as one run."""
        ask, user = allocation.ask, allocation.application.user
        seconds = allocation.pace if allocation.pace < inf else now - allocation.since
        runs = self._runs.pop(user, None) or deque(maxlen=_RUNS_PER_USER)
        runs.append(_Run(seconds, ask.terms.shape.duration, ask.need))
        self._runs[user] = runs
        if len(self._runs) > _USERS:
            self._runs.popitem(last=False)
        self._count = min(self._count + 1, _RUNS_IN_MEANS)
        self._mean_seconds += (seconds - self._mean_seconds) / self._count
        self._mean_area += (seconds * self._share(ask.need) - self._mean_area) / self._count

    def run_time(self, ask: Ask) -> float:
        """A mean of its user's runs, in which the later and the more alike count for more."""
        duration, need = ask.terms.shape.duration, ask.need
        total, weights, fading = _PRIOR * (duration or self._mean_seconds), _PRIOR, 1.0
        for run in reversed(self._runs.get(ask.application.user, ())):
            weight = fading * (1 if run.duration == duration else _OTHER_LIMIT)
            weight *= 1 if run.need == need else _OTHER_SIZE
            total += weight * min(run.seconds, duration or run.seconds)
            weights += weight
            fading *= _FADING
        return total / weights

    def handicap(self, ask: Ask, count: int) -> float:
        """The seconds by which the ask counts as later than it is. They are bounded, so none starves."""
        if self._mean_seconds <= _SHORT:
            return 0
        area = self.run_time(ask) * self._share(ask.terms.shape.resources) * count
        longest = LONGEST_HANDICAP * (self._mean_seconds - _SHORT)
        return area and longest * area / (area + HALF_HANDICAP * self._mean_area)

    def _share(self, need: Resources) -> float:
        capacity = self._capacity
        return max((amount / capacity[name] for name, amount in need.items() if name in capacity), default=0)
