"""Says what a slot is to do for a streaming dataflow, and from which state."""

from collections.abc import Mapping, Sequence

import msgspec

from jobmanager.execution.attempt import Execution
from jobmanager.execution.checkpoints import Ending
from jobmanager.execution.topology import Group
from jobmanager.scheduling.dataflow.descriptors import Descriptors
from jobmanager.scheduling.dataflow.results import Located
from slotyard import limits
from slotyard.runner import deployment
from slotyard.states import JobState


class StreamDescriptors(Descriptors):
    prepared = deployment.Start(0, b"", "")

    @property
    def start(self) -> deployment.Start:
        latest = self._graph.stream.latest
        return (
            deployment.Start(self.prepared.key_groups, latest.handle, latest.path)
            if latest
            else self.prepared
        )

    def rescaled(self) -> None:
        self._outputs = [list(map(self._output, edges)) for edges in self._topology.outputs]

    def work_for(self, bundle: Sequence[Execution], inputs: Mapping[Group, Located]) -> deployment.Work:
        layout, graph, vertex = self._layout, self._graph, self._graph.vertex_of(bundle[0].subtask)
        assert layout.plan.streaming
        latest = graph.stream.latest.handle if graph.stream.latest else b""
        if vertex is layout.prepare:
            widest = max(vertex.plan.label.throttle, *layout.plan.parallelism)
            return deployment.Prepare({}, deployment.Beginning(widest, layout.plan.streaming.resume))
        if vertex is layout.commit:
            return deployment.Commit([], latest, graph.stream.ending is Ending.STOPPED)
        if vertex is layout.clean_up:
            return deployment.CleanUp(graph.state is JobState.CANCELLING, graph.error, latest)
        return deployment.Run([self._subtask(execution, inputs) for execution in bundle], self.start)

    def restores_state(self, bundle: Sequence[Execution]) -> bool:
        return self._layout.is_operator(bundle[0].subtask)

    def read_report(self, bundle: Sequence[Execution], value: bytes) -> deployment.Report | None:
        report = super().read_report(bundle, value)
        if report and bundle[0].subtask in self._layout.prepare.subtasks:
            return report if report.start and 1 <= report.start.key_groups <= limits.PARALLELISM else None
        # Tasks end only when they are told to.
        return report if self._graph.stream.ending or not self.restores_state(bundle) else None

    def _output(self, number: int) -> deployment.Output:
        return msgspec.structs.replace(super()._output(number), measured=False)

    def _width(self, vertex: int) -> int:
        return self._topology.parallelism[vertex]
