"""Works out which subtasks a failure invalidates."""

from collections.abc import Callable, Iterable, Sequence

from jobmanager.execution.regions import Regions
from jobmanager.execution.topology import Group, Pattern, Topology


def invalidated(
    topology: Topology, regions: Regions, failed: Iterable[int], is_lost: Callable[[int, int], bool]
) -> set[int]:
    """The failed regions, those that made partitions which they cannot read again, and the readers of both.

    A reader counts even if it has finished, since data that is computed again may differ. `is_lost` takes an
    edge and a producer. The caller leaves out what has yet to be scheduled.
    """
    members: set[int] = set()
    inputs = _Unvisited(topology, topology.inputs, topology.group_of_consumer)
    outputs = _Unvisited(topology, topology.outputs, topology.group_of_producer)
    pending = list(failed)
    while pending:
        if (next_one := pending.pop()) in members:
            continue
        members.update(region := regions.of(next_one))
        for subtask in region:
            vertex = topology.vertex_of(subtask)
            for edge, producers, _ in inputs.visit(vertex, subtask):
                once = not topology.edges[edge].exchange.rereadable
                pending += (each for each in producers if once or is_lost(edge, each))
            for group in outputs.visit(vertex, subtask):
                pending += group.consumers
    return members


class _Unvisited:
    """The groups on one side of the subtasks, each given out once."""

    def __init__(
        self, topology: Topology, edges: Sequence[Sequence[int]], group_of: Callable[[int, int], Group]
    ) -> None:
        self._topology = topology
        self._edges = edges
        self._group_of = group_of
        self._whole_edges: set[int] = set()
        self._groups: set[Group] = set()

    def visit(self, vertex: int, subtask: int) -> list[Group]:
        found = []
        for number in self._edges[vertex]:
            if number in self._whole_edges:
                continue
            edge, parallelism = self._topology.edges[number], self._topology.parallelism
            if not (parallelism[edge.producer] and parallelism[edge.consumer]):
                continue
            if edge.pattern is not Pattern.POINTWISE:
                self._whole_edges.add(number)
            if (group := self._group_of(number, subtask)) not in self._groups:
                self._groups.add(group)
                found.append(group)
        return found
