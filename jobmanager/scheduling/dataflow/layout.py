"""How a dataflow's subtasks are arranged: in vertices, regions and shared slots."""

from collections.abc import Sequence

from jobmanager.execution.graph import ExecutionGraph
from jobmanager.execution.regions import Regions
from jobmanager.execution.strategies import strategy_named
from jobmanager.execution.topology import Topology
from slotyard.scheduler_names import Strategy


class Layout:
    def __init__(self, graph: ExecutionGraph) -> None:
        assert graph.plan.dataflow
        self.plan = graph.plan.dataflow
        *self.chains, self.prepare, self.commit, self.clean_up = graph.vertices
        """The last three are outside the topology, and each has one subtask."""
        widths = [len(chain.plan.subtasks) for chain in self.chains]
        self.topology = Topology(widths, graph.plan.edges, [0] * len(widths))
        for vertex in self.topology.order:
            if (
                not self.plan.streaming
                and self.has_producers(vertex)
                and (parallelism := self.plan.parallelism[vertex])
            ):
                self.open(vertex, parallelism)
        self.prepare.open(1)
        self.commit.open(1)
        self.regions = Regions(self.topology, merge=not self.plan.streaming)
        self.strategy = strategy_named(graph.plan.strategy, self.topology, self.regions)
        self._eager = graph.plan.strategy is Strategy.EAGER

    def is_operator(self, subtask: int) -> bool:
        return subtask < self.topology.size

    def has_producers(self, vertex: int) -> bool:
        """Whether every vertex that it reads has its subtasks."""
        topology = self.topology
        return all(topology.parallelism[topology.edges[edge].producer] for edge in topology.inputs[vertex])

    def open(self, vertex: int, parallelism: int) -> None:
        self.topology.parallelism[vertex] = parallelism
        self.chains[vertex].open(parallelism)

    def everything(self) -> list[int]:
        return [each for vertex in self.topology.order for each in self.topology.subtasks(vertex)]

    def started_with(self, subtask: int) -> Sequence[int]:
        """All that get their slots together with it."""
        return self.everything() if self._eager else self.regions.of(subtask)
