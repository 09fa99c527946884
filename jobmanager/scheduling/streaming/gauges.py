"""What the subtasks of a streaming job last said of themselves."""

from collections.abc import Collection
from typing import NamedTuple

from jobmanager.execution.topology import Topology
from slotyard.runner.events import Gauge

_MOST = 2**62


class Metrics(NamedTuple):
    records_per_second: float
    watermark: float | None
    back_pressure: float
    lag: int | None


class Gauges:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._latest: dict[int, Gauge] = {}
        self._drained: set[int] = set()

    @property
    def ready(self) -> bool:
        return len(self._latest) == sum(self._topology.parallelism)

    @property
    def drained(self) -> bool:
        return len(self._drained) == sum(self._topology.parallelism)

    @property
    def late(self) -> int:
        return _bounded(sum(each.late for each in self._latest.values()))

    @property
    def bad(self) -> int:
        return _bounded(sum(each.bad for each in self._latest.values()))

    def clear(self) -> None:
        self._latest, self._drained = {}, set()

    def note(self, subtask: int, gauge: Gauge) -> bool:
        """Says whether the subtask has become ready, or drained."""
        before, self._latest[subtask] = self._latest.get(subtask), gauge
        if gauge.drained:
            self._drained.add(subtask)
        return before is None or before.drained != gauge.drained

    def of_vertex(self, vertex: int) -> Metrics | None:
        own = [self._latest[each] for each in self._topology.subtasks(vertex) if each in self._latest]
        return _combine(own, own)

    def of_job(self) -> Metrics | None:
        sources = [each for each in self._latest.values() if not self._topology.inputs[each.vertex]]
        return _combine(self._latest.values(), sources)


def _combine(gauges: Collection[Gauge], counted: Collection[Gauge]) -> Metrics | None:
    if not gauges:
        return None
    # An idle source's watermark stands still, and holds nothing back, so what has inputs knows better.
    sources = {each.vertex for each in counted}
    followers = [each for each in gauges if each.watermark is not None and each.vertex not in sources]
    watermarks = [each.watermark for each in followers or gauges if each.watermark is not None]
    lags = [each.lag for each in counted if each.lag is not None]
    return Metrics(
        sum(each.records_per_second for each in counted),
        min(watermarks, default=None),
        max(each.back_pressure for each in gauges),
        _bounded(sum(lags)) if lags else None,
    )


def _bounded(count: int) -> int:
    return min(max(count, 0), _MOST)
