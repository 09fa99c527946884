"""A scheduling strategy says when subtasks are ready. The scheduler then finds them slots."""

from collections.abc import Sequence
from typing import Protocol

from jobmanager.execution.attempt import Execution
from jobmanager.execution.vertex import ExecutionJobVertex
from slotyard.states import TaskState


class SchedulingStrategy(Protocol):
    def start(self, at: float) -> None: ...

    def tasks_added(self, batch: Sequence[Execution], at: float) -> None: ...

    def restart(self, batch: Sequence[Execution], at: float) -> None: ...


class PipelinedRegionStrategy:
    """A region is ready once its inputs are. Each subtask of a vertex with no edges is a region with none."""

    def __init__(self, vertex: ExecutionJobVertex) -> None:
        self._vertex = vertex

    def start(self, at: float) -> None:
        self._vertex.transition_untouched(TaskState.SCHEDULED, at)

    def tasks_added(self, batch: Sequence[Execution], at: float) -> None:
        self._vertex.make_ready(batch, at)

    def restart(self, batch: Sequence[Execution], at: float) -> None:
        self._vertex.make_ready(batch, at, first=True)
