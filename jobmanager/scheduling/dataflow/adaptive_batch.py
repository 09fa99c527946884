"""The adaptive batch scheduler's part: gives each vertex its subtasks once its input has been measured."""

from collections.abc import Iterator

from jobmanager.execution.batch_parallelism import InputBytes, decide, even_cuts
from jobmanager.execution.topology import Pattern
from jobmanager.scheduling.dataflow.layout import Layout
from jobmanager.scheduling.dataflow.results import Results
from jobmanager.scheduling.dataflow.splits import SplitCoordinator


class AdaptiveBatch:
    def __init__(self, layout: Layout, results: Results, splits: SplitCoordinator) -> None:
        self._layout = layout
        self._topology = layout.topology
        self._results = results
        self._splits = splits

    def restore(self) -> None:
        for vertex, chain in enumerate(self._layout.chains):
            if chain.cuts:
                self._layout.open(vertex, len(chain.cuts) - 1)

    def decide(self) -> Iterator[int]:
        """Opens each vertex that it can, producers first, and gives it. Call once the splits are listed."""
        for vertex in self._topology.order:
            if self._topology.parallelism[vertex] or not self._layout.has_producers(vertex):
                continue
            if cuts := self._cuts_for(vertex):
                self._layout.chains[vertex].cuts = cuts
                self._layout.open(vertex, len(cuts) - 1)
                yield vertex

    def _cuts_for(self, vertex: int) -> list[int]:
        topology, fellows = self._topology, self._joined_forward(vertex)
        parallelism = self._layout.plan.parallelism[vertex] or max(
            topology.parallelism[each] for each in fellows
        )
        if not parallelism and not topology.inputs[vertex]:
            parallelism = max(self._wanted_by_source(each) for each in fellows if not topology.inputs[each])
        if parallelism:
            return even_cuts(len(self._layout.chains[vertex].plan.subtasks), parallelism)
        if all(self._results.is_complete(topology.edges[edge].producer) for edge in topology.inputs[vertex]):
            return decide(list(map(self._measure, topology.inputs[vertex])), self._layout.plan.bounds).cuts
        return []

    def _joined_forward(self, vertex: int) -> list[int]:
        """The vertices that share its decision."""
        topology, found = self._topology, [vertex]
        for each in found:
            for edge in map(topology.edges.__getitem__, topology.inputs[each] + topology.outputs[each]):
                if edge.pattern is Pattern.POINTWISE:
                    found += {edge.producer, edge.consumer}.difference(found)
        return found

    def _wanted_by_source(self, vertex: int) -> int:
        bounds, splits = self._layout.plan.bounds, len(self._splits.listed.get(vertex, ()))
        wanted = min(-(-self._splits.weight(vertex) // bounds.bytes_per_task), splits)
        return min(max(wanted, bounds.least), bounds.most)

    def _measure(self, number: int) -> InputBytes:
        edge = self._topology.edges[number]
        producers = self._topology.subtasks(edge.producer)
        rows = [self._results.by_subtask[each].produced.sizes.get(number, [0]) for each in producers]
        return InputBytes(edge.pattern, len(producers), [sum(column) for column in zip(*rows, strict=True)])
