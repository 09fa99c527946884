"""Says what a slot is to do for a dataflow, and checks what it answers."""

from collections.abc import Mapping, Sequence

import msgspec

from jobmanager.execution.attempt import Execution
from jobmanager.execution.graph import ExecutionGraph
from jobmanager.execution.topology import Exchange, Group, Pattern
from jobmanager.scheduling.dataflow.layout import Layout
from jobmanager.scheduling.dataflow.results import Located, Results
from jobmanager.scheduling.dataflow.splits import SplitCoordinator
from slotyard.runner import deployment
from slotyard.states import JobState


class Descriptors:
    def __init__(
        self, graph: ExecutionGraph, layout: Layout, results: Results, splits: SplitCoordinator
    ) -> None:
        self._graph = graph
        self._layout = layout
        self._topology = layout.topology
        self._results = results
        self._splits = splits
        self._outputs = [list(map(self._output, edges)) for edges in layout.topology.outputs]

    def work_for(self, bundle: Sequence[Execution], inputs: Mapping[Group, Located]) -> deployment.Work:
        layout, graph, vertex = self._layout, self._graph, self._graph.vertex_of(bundle[0].subtask)
        if vertex is layout.prepare:
            sources = (number for number, edges in enumerate(self._topology.inputs) if not edges)
            return deployment.Prepare({each: len(layout.chains[each].plan.subtasks) for each in sources})
        if vertex is layout.commit:
            return deployment.Commit(self._committables())
        if vertex is layout.clean_up:
            return deployment.CleanUp(graph.state is JobState.CANCELLING, graph.error)
        return deployment.Run([self._subtask(execution, inputs) for execution in bundle])

    def restores_state(self, bundle: Sequence[Execution]) -> bool:
        return False

    def read_report(self, bundle: Sequence[Execution], value: bytes) -> deployment.Report | None:
        """None if it makes no sense. User code can write to any descriptor of its runner."""
        try:
            report = msgspec.msgpack.decode(value, type=deployment.Report)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None
        if not self._layout.is_operator(bundle[0].subtask):
            return msgspec.structs.replace(report, subtasks=[deployment.SubtaskResult()])
        if len(report.subtasks) != len(bundle):
            return None
        for execution, result in zip(bundle, report.subtasks, strict=True):
            outputs = self._outputs[self._topology.vertex_of(execution.subtask)]
            measured = {output.edge: output.subpartitions for output in outputs if output.measured}
            result.sizes = {edge: sizes for edge, sizes in result.sizes.items() if edge in measured}
            if {
                edge: len(sizes) for edge, sizes in result.sizes.items() if min(sizes, default=-1) >= 0
            } != measured:
                return None
        return report

    def _subtask(self, execution: Execution, inputs: Mapping[Group, Located]) -> deployment.Subtask:
        topology, vertex = self._topology, self._topology.vertex_of(execution.subtask)
        index, parallelism = execution.subtask - topology.firsts[vertex], topology.parallelism[vertex]
        cuts = self._layout.chains[vertex].cuts or range(parallelism + 1)
        gates = []
        for group in topology.read_by(execution.subtask):
            edge = topology.edges[group.edge]
            start, stop = (cuts[index], cuts[index + 1]) if edge.pattern is Pattern.ALL_TO_ALL else (0, 1)
            pipelined = edge.exchange is Exchange.PIPELINED
            gates.append(deployment.Input(group.edge, pipelined, start, stop, inputs[group].producers))
        splits = self._splits.splits_for(vertex, index, parallelism)
        return deployment.Subtask(
            vertex, index, parallelism, execution.attempt, gates, self._outputs[vertex], splits
        )

    def _output(self, number: int) -> deployment.Output:
        """It is cut for the most consumers that there may be, so it is the same whenever it is written."""
        edge = self._topology.edges[number]
        width, shuffled = self._width(edge.consumer), edge.pattern is Pattern.ALL_TO_ALL
        return deployment.Output(
            number,
            edge.exchange is Exchange.PIPELINED,
            width if shuffled else 1,
            width if edge.pattern is Pattern.BROADCAST else 1,
            shuffled and not self._layout.plan.parallelism[edge.consumer],
        )

    def _width(self, vertex: int) -> int:
        return len(self._layout.chains[vertex].plan.subtasks)

    def _committables(self) -> list[deployment.Committable]:
        return [
            deployment.Committable(vertex, index, data)
            for vertex, chain in enumerate(self._layout.chains)
            for index, subtask in enumerate(chain.subtasks)
            if (data := self._results.by_subtask[subtask].produced.committable)
        ]


def read_failure(bundle: Sequence[Execution], value: bytes) -> deployment.Failure:
    """A runner that crashes leaves none."""
    try:
        failure = msgspec.msgpack.decode(value, type=deployment.Failure)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return deployment.Failure()
    return failure if 0 <= failure.position < len(bundle) else deployment.Failure()
