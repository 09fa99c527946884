"""A scheduling strategy says when subtasks are ready. The scheduler then finds them slots."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final, NamedTuple, Protocol

from jobmanager.execution.regions import Regions
from jobmanager.execution.topology import Exchange, Group, Pattern, Topology
from slotyard.scheduler_names import Strategy

_LARGE_GROUP: Final = 64


class Batch(NamedTuple):
    subtasks: Sequence[int]
    together: bool
    """All get their slots before any is deployed. Otherwise they are of one vertex, and each goes alone."""


class SchedulingStrategy(Protocol):
    """Each method returns what has become ready, producers first."""

    def start(self, finished: Iterable[int] = ()) -> list[Batch]:
        """`finished` had done so before the JobManager restarted. A part-finished region runs whole."""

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
        ordered = self._topology.in_order(subtasks)
        return [Batch(ordered, True)] if ordered else []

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

    def has_all(self, among: range) -> bool:
        if len(among) <= _LARGE_GROUP:
            return self.flags.find(0, among.start, among.stop) < 0
        at = self.flags.find(0, self._cursors.get(among, among.start), among.stop)
        self._cursors[among] = among.stop if at < 0 else at
        return at < 0

    def has_any(self, among: range) -> bool:
        return self.flags.find(1, among.start, among.stop) >= 0

    def unmarked(self, among: range) -> Iterator[int]:
        at = among.start - 1
        while (at := self.flags.find(0, at + 1, among.stop)) >= 0:
            yield at

    def mark_runs(self, among: range) -> Iterator[range]:
        """Marks them all, and gives the runs that were not marked."""
        while (start := self.flags.find(0, among.start, among.stop)) >= 0:
            stop = self.flags.find(1, start, among.stop)
            run = range(start, among.stop if stop < 0 else stop)
            self.flags[run.start : run.stop] = b"\1" * len(run)
            yield run
            among = range(run.stop, among.stop)


class PipelinedRegion:
    """A region is ready once every partition that it reads from outside itself is.

    A blocking partition is ready when its producer has finished, and any other when it is scheduled.
    """

    def __init__(self, topology: Topology, regions: Regions) -> None:
        self._topology = topology
        self._regions = regions
        self._finished = _Marks(topology.size)
        self._scheduled = _Marks(topology.size)
        self._enough: Callable[[Iterable[bool]], bool] = all
        self._awaited: dict[int, list[Group]] = {}
        """What each waiting region of several has not yet seen ready, by its first member."""

    def start(self, finished: Iterable[int] = ()) -> list[Batch]:
        done = set(finished)
        for first in {self._regions.of(subtask)[0] for subtask in done}:
            if done.issuperset(region := self._regions.of(first)):
                for member in region:
                    self._finished.flags[member] = self._scheduled.flags[member] = 1
        return self._schedule(map(self._topology.subtasks, self._topology.order))

    def finished(self, subtask: int) -> list[Batch]:
        self._finished.flags[subtask] = 1
        woken = list(self._woken_by(subtask))
        return self._schedule(woken) if woken else []

    def withdraw(self, subtasks: Iterable[int]) -> None:
        self._finished.clear(subtasks)
        self._awaited.clear()

    def restart(self, subtasks: Iterable[int]) -> list[Batch]:
        again = list(subtasks)
        self.withdraw(again)
        self._scheduled.clear(again)
        return self._schedule(run for _, members in self._topology.by_vertex(again) for run in _runs(members))

    def vertex_added(self, vertex: int) -> list[Batch]:
        return self._schedule([self._topology.subtasks(vertex)])

    def _woken_by(self, producer: int) -> Iterator[range]:
        for group in self._topology.written_by(producer):
            if self._marks_for(group.edge) is self._finished:
                group = self._as_awaited(group)
                # A region can hold some of a pointwise group's producers, and wait only for the others.
                consumer = self._topology.edges[group.edge].consumer
                partly = self._is_pointwise(group.edge) and not self._regions.are_single(consumer)
                if partly or self._is_consumable(group):
                    yield group.consumers

    def _schedule(self, candidates: Iterable[range]) -> list[Batch]:
        batches: list[Batch] = []
        while ordered := sorted(filter(None, candidates), key=lambda run: self._topology.rank_of(run.start)):
            ready = [batch for among in ordered for batch in self._take_ready(among)]
            batches += ready
            candidates = {among for batch in ready for among in self._early_readers(batch)}
        return batches

    def _take_ready(self, among: range) -> Iterator[Batch]:
        topology, vertex = self._topology, self._topology.vertex_of(among.start)
        if not all(topology.parallelism[topology.edges[edge].producer] for edge in topology.inputs[vertex]):
            return
        if self._regions.are_single(vertex):
            yield from (Batch(run, False) for run in self._take_runs(topology.inputs[vertex], among))
            return
        for subtask in self._scheduled.unmarked(among):
            if self._is_ready(region := self._regions.of(subtask)):
                for member in region:
                    self._scheduled.flags[member] = 1
                yield Batch(region, len(region) > 1)

    def _take_runs(self, edges: Sequence[int], among: range) -> Iterator[range]:
        """Tests a run of subtasks as one, and halves it only if they may differ: an array stays a range."""
        inputs = [self._as_awaited(self._topology.span(edge, among)) for edge in edges]
        if not inputs or self._enough(map(self._is_consumable, inputs)):
            yield from self._scheduled.mark_runs(among)
        elif len(among) > 1 and self._enough(map(self._may_serve_some, inputs)):
            half = len(among) // 2
            yield from self._take_runs(edges, among[:half])
            yield from self._take_runs(edges, among[half:])

    def _is_ready(self, region: Sequence[int]) -> bool:
        if (awaited := self._awaited.get(region[0])) is None:
            awaited = self._awaited[region[0]] = list(self._from_outside(region))
        while awaited and self._is_consumable(awaited[-1]):
            awaited.pop()
        if not awaited:
            del self._awaited[region[0]]
        return not awaited

    def _from_outside(self, region: Sequence[int]) -> Iterator[Group]:
        topology, inside = self._topology, set(region)
        for vertex, members in topology.by_vertex(region):
            for edge in topology.inputs[vertex]:
                if topology.edges[edge].exchange is Exchange.PIPELINED:
                    continue
                if self._is_pointwise(edge):
                    for group in {topology.group_of_consumer(edge, member) for member in members}:
                        outside = [each for each in group.producers if each not in inside]
                        yield from (group._replace(producers=run) for run in _runs(outside))
                # An all-to-all edge that starts and ends in a region makes a cycle, so lies wholly within it.
                elif (group := topology.group_of_consumer(edge, members[0])).producers.start not in inside:
                    yield group

    def _is_consumable(self, group: Group) -> bool:
        return self._marks_for(group.edge).has_all(group.producers)

    def _may_serve_some(self, span: Group) -> bool:
        if self._is_pointwise(span.edge):
            return self._marks_for(span.edge).has_any(span.producers)
        return self._is_consumable(span)

    def _as_awaited(self, group: Group) -> Group:
        return group

    def _marks_for(self, edge: int) -> _Marks:
        return self._finished if self._topology.edges[edge].exchange is Exchange.BLOCKING else self._scheduled

    def _is_pointwise(self, edge: int) -> bool:
        return self._topology.edges[edge].pattern is Pattern.POINTWISE

    def _early_readers(self, batch: Batch) -> Iterator[range]:
        """Those outside the batch that may start now that it is scheduled."""
        topology = self._topology
        parts: Sequence[tuple[int, Sequence[int]]] = [(topology.vertex_of(batch.subtasks[0]), batch.subtasks)]
        for vertex, members in topology.by_vertex(batch.subtasks) if batch.together else parts:
            for number in topology.outputs[vertex]:
                edge = topology.edges[number]
                within = batch.together and edge.exchange is Exchange.PIPELINED
                early = self._marks_for(number) is self._scheduled
                if early and not within and topology.parallelism[edge.consumer]:
                    for member in members if self._is_pointwise(number) else members[:1]:
                        yield topology.group_of_producer(number, member).consumers


class LazyFromSources(PipelinedRegion):
    """A subtask is ready with its inputs, and a blocking input only once its whole result has finished."""

    def __init__(self, topology: Topology, any_input: bool = False) -> None:
        """A deployment says where all of its inputs are, so a real job cannot start on `any_input`."""
        super().__init__(topology, Regions(topology, merge=False))
        self._enough = any if any_input else all

    def _marks_for(self, edge: int) -> _Marks:
        return self._finished

    def _as_awaited(self, group: Group) -> Group:
        topology, edge = self._topology, self._topology.edges[group.edge]
        if edge.exchange is Exchange.PIPELINED:
            return group
        return Group(group.edge, topology.subtasks(edge.producer), topology.subtasks(edge.consumer))


def _runs(rising: Sequence[int]) -> Iterator[range]:
    first = 0
    for at in range(1, len(rising) + 1):
        if at == len(rising) or rising[at] != rising[at - 1] + 1:
            yield range(rising[first], rising[at - 1] + 1)
            first = at
