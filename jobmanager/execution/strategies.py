"""A scheduling strategy says when subtasks are ready. The scheduler then finds them slots."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple, Protocol

from jobmanager.execution.regions import Regions
from jobmanager.execution.topology import Exchange, Group, Pattern, Topology
from slotyard.scheduler_names import Strategy

_LARGE_GROUP: Final = 64


class Batch(NamedTuple):
    subtasks: Sequence[int]
    together: bool
    """All get their slots before any is deployed. Otherwise each is a batch by itself, and all have one vertex."""


class SchedulingStrategy(Protocol):
    """Each method returns what has become ready, producers first."""

    def start(self, finished: Iterable[int] = ()) -> list[Batch]:
        """`finished` had done so before the JobManager restarted."""

    def finished(self, subtask: int) -> list[Batch]: ...

    def withdraw(self, subtasks: Iterable[int]) -> None:
        """These are going to restart, so what they wrote no longer counts."""

    def restart(self, subtasks: Iterable[int]) -> list[Batch]: ...

    def vertex_added(self, vertex: int) -> list[Batch]:
        """Its parallelism has been decided."""


def strategy_named(name: Strategy, topology: Topology, regions: Regions) -> SchedulingStrategy:
    match name:
        case Strategy.EAGER:
            return Eager(topology)
        case Strategy.LAZY_FROM_SOURCES:
            return LazyFromSources(topology)
        case Strategy.VERTEXWISE:
            return PipelinedRegion(topology, Regions(topology, merge=False))
        case Strategy.PIPELINED_REGION:
            return PipelinedRegion(topology, regions)


class Eager:
    """Everything at once."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology

    def start(self, finished: Iterable[int] = ()) -> list[Batch]:
        everything = [each for vertex in self._topology.order for each in self._topology.subtasks(vertex)]
        return [] if set(finished).issuperset(everything) else [Batch(everything, True)]

    def finished(self, subtask: int) -> list[Batch]:
        return []

    def withdraw(self, subtasks: Iterable[int]) -> None:
        pass

    def restart(self, subtasks: Iterable[int]) -> list[Batch]:
        return [Batch(sorted(subtasks, key=self._topology.rank_of), True)]

    def vertex_added(self, vertex: int) -> list[Batch]:
        return [Batch(self._topology.subtasks(vertex), True)]


class _Marks:
    """A flag for each subtask. Asking again and again about one large group costs its size only once."""

    def __init__(self, size: int) -> None:
        self.flags = bytearray(size)
        self._cursors: dict[range, int] = {}

    def clear(self, subtasks: Iterable[int]) -> None:
        self._cursors.clear()
        for subtask in subtasks:
            self.flags[subtask] = 0

    def unmarked(self, among: range) -> Iterator[int]:
        at = self.flags.find(0, self._cursors.get(among, among.start), among.stop)
        if len(among) > _LARGE_GROUP:
            self._cursors[among] = among.stop if at < 0 else at
        while at >= 0:
            yield at
            at = self.flags.find(0, at + 1, among.stop)

    def mark_runs(self, among: range) -> Iterator[range]:
        """Marks them all, and gives the runs that were not marked."""
        while (start := self.flags.find(0, among.start, among.stop)) >= 0:
            stop = self.flags.find(1, start, among.stop)
            run = range(start, among.stop if stop < 0 else stop)
            self.flags[run.start : run.stop] = b"\1" * len(run)
            yield run
            among = range(run.stop, among.stop)


class PipelinedRegion:
    """A region is ready once every partition that it reads from outside itself is."""

    def __init__(self, topology: Topology, regions: Regions) -> None:
        self._topology = topology
        self._regions = regions
        self._finished = _Marks(topology.size)
        self._scheduled = _Marks(topology.size)
        self._inputs: dict[int, list[Group]] = {}
        """For each region of several, by its first member."""

    def start(self, finished: Iterable[int] = ()) -> list[Batch]:
        for subtask in finished:
            self._finished.flags[subtask] = 1
            self._scheduled.flags[subtask] = all(
                map(self._finished.flags.__getitem__, self._regions.of(subtask))
            )
        return self._schedule(map(self._topology.subtasks, self._topology.order))

    def finished(self, subtask: int) -> list[Batch]:
        self._finished.flags[subtask] = 1
        return self._schedule(self._woken_by(subtask))

    def withdraw(self, subtasks: Iterable[int]) -> None:
        self._finished.clear(subtasks)

    def restart(self, subtasks: Iterable[int]) -> list[Batch]:
        ordered = sorted(subtasks, key=self._topology.rank_of)
        self._finished.clear(ordered)
        self._scheduled.clear(ordered)
        return self._schedule(range(subtask, subtask + 1) for subtask in ordered)

    def vertex_added(self, vertex: int) -> list[Batch]:
        return self._schedule([self._topology.subtasks(vertex)])

    def _woken_by(self, producer: int) -> Iterator[range]:
        for group in self._topology.written_by(producer):
            # A region can hold some of a pointwise group's producers, and wait only for the others.
            partly = self._is_pointwise(group.edge) and not self._regions.are_single(
                self._topology.edges[group.edge].consumer
            )
            if partly or self._is_consumable(group):
                yield group.consumers

    def _schedule(self, candidates: Iterable[range]) -> list[Batch]:
        batches: list[Batch] = []
        while ready := [batch for among in candidates if among for batch in self._take_ready(among)]:
            batches += sorted(ready, key=lambda batch: self._topology.rank_of(batch.subtasks[0]))
            candidates = dict.fromkeys(among for batch in ready for among in self._hybrid_readers(batch))
        return batches

    def _take_ready(self, among: range) -> Iterator[Batch]:
        vertex = self._topology.vertex_of(among.start)
        if self._regions.are_single(vertex) and not any(
            map(self._is_pointwise, self._topology.inputs[vertex])
        ):
            # They all have the same inputs, so an array stays a range.
            if self._is_ready((among.start,)):
                yield from (Batch(run, False) for run in self._scheduled.mark_runs(among))
            return
        tested = set()
        for subtask in self._scheduled.unmarked(among):
            region = self._regions.of(subtask)
            if region[0] not in tested and self._is_ready(region):
                for member in region:
                    self._scheduled.flags[member] = 1
                yield Batch(region, len(region) > 1)
            elif len(region) > 1:
                tested.add(region[0])

    def _is_ready(self, region: Sequence[int]) -> bool:
        if len(region) == 1:
            return all(map(self._is_consumable, self._topology.read_by(region[0])))
        if region[0] not in self._inputs:
            groups = (group for member in region for group in self._topology.read_by(member))
            self._inputs[region[0]] = list(dict.fromkeys(groups))
        return all(
            self._regions.of(producer) is region
            for group in self._inputs[region[0]]
            for producer in self._marks_for(group.edge).unmarked(group.producers)
        )

    def _is_consumable(self, group: Group) -> bool:
        return next(self._marks_for(group.edge).unmarked(group.producers), None) is None

    def _marks_for(self, edge: int) -> _Marks:
        return self._finished if self._topology.edges[edge].exchange is Exchange.BLOCKING else self._scheduled

    def _is_pointwise(self, edge: int) -> bool:
        return self._topology.edges[edge].pattern is Pattern.POINTWISE

    def _hybrid_readers(self, batch: Batch) -> Iterator[range]:
        topology = self._topology
        outputs = topology.outputs[topology.vertex_of(batch.subtasks[0])]
        if batch.together or any(self._marks_for(edge) is self._scheduled for edge in outputs):
            for subtask in batch.subtasks:
                for group in topology.written_by(subtask):
                    if self._marks_for(group.edge) is self._scheduled:
                        yield group.consumers


class LazyFromSources(PipelinedRegion):
    """A subtask is ready with its inputs, and a blocking input only once the whole of its result has finished."""

    def __init__(self, topology: Topology, any_input: bool = False) -> None:
        """A deployment says where all of its inputs are, so a real job cannot start on `any_input`."""
        super().__init__(topology, Regions(topology, merge=False))
        self._enough = any if any_input else all

    def _woken_by(self, producer: int) -> Iterator[range]:
        for group in map(self._widened, self._topology.written_by(producer)):
            if self._is_consumable(group):
                yield group.consumers

    def _is_ready(self, region: Sequence[int]) -> bool:
        groups = self._topology.read_by(region[0])
        return not groups or self._enough(self._is_consumable(self._widened(group)) for group in groups)

    def _marks_for(self, edge: int) -> _Marks:
        return self._finished

    def _widened(self, group: Group) -> Group:
        topology, edge = self._topology, self._topology.edges[group.edge]
        if edge.exchange is Exchange.PIPELINED:
            return group
        return Group(group.edge, topology.subtasks(edge.producer), topology.subtasks(edge.consumer))
