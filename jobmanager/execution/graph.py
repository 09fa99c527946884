"""The ExecutionGraph: a job's state and its vertices. It holds state, and the scheduler decides."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from jobmanager.execution import transitions
from jobmanager.execution.attempt import Detail, EndedAttempt, Execution
from jobmanager.execution.checkpoints import StreamState
from jobmanager.execution.consumption import JobUsage
from jobmanager.execution.failures import FailureGroup, Failures
from jobmanager.execution.plan import JobId, JobKind, JobLabel, JobPlan, VertexLabel
from jobmanager.execution.vertex import ExecutionJobVertex
from slotyard.states import JobState, TaskState

JobListener = Callable[[JobId, JobState, float], None]
"""Hears that this job entered this state at this time."""


@dataclass(frozen=True, slots=True)
class Hold:
    user: str
    reason: str = ""
    by_admin: bool = False
    """Only an admin may release it."""

    def __str__(self) -> str:
        return f"held by {self.user}" + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True, slots=True)
class VertexSummary:
    label: VertexLabel
    tasks: dict[str, int]
    cuts: list[int] = field(default_factory=list)
    skipped: str = ""


@dataclass(frozen=True, slots=True)
class JobSummary:
    """A job at one moment. The journal stores it by these field names."""

    id: JobId
    label: JobLabel
    queue: str
    state: JobState
    error: str
    timestamps: dict[str, float]
    vertices: list[VertexSummary]
    failures: list[FailureGroup] = field(default_factory=list)
    node_directories: dict[str, str] = field(default_factory=dict)
    preemptions: int = 0
    last_preemption: str = ""
    waiting_for: list[int] = field(default_factory=list)
    restarts: int = 0
    stream: StreamState | None = None
    held: Hold | None = None
    usage: JobUsage | None = None

    @property
    def tasks(self) -> dict[str, int]:
        return dict(sum((Counter(vertex.tasks) for vertex in self.vertices), Counter[str]()))

    @property
    def first_try(self) -> int:
        """Its own id, unless it is a retry."""
        return self.label.first_try or self.id


class ExecutionGraph:
    def __init__(self, job_id: JobId, plan: JobPlan, epoch: int, at: float, queue: str = "") -> None:
        self.id = job_id
        self.queue = queue
        self.plan = plan
        """As it was at the start. After a resize, only each vertex's own is current."""
        self.vertices = [ExecutionJobVertex(each, epoch, at, not plan.dataflow) for each in plan.vertices]
        self._firsts = [each.first for each in plan.vertices]
        self.state = JobState.CREATED
        self.timestamps = {self.state: at}
        self.error = ""
        self.failures = Failures()
        self.node_directories: dict[str, str] = {}
        self.preemptions, self.last_preemption = 0, ""
        self.waiting_for = set(plan.after | plan.after_any)
        self.restarts = 0
        self.stream = StreamState()
        """It means something only for a streaming job."""
        self.held: Hold | None = None
        self.usage = JobUsage()
        self._listeners: list[JobListener] = []

    @property
    def running(self) -> bool:
        return self.state is JobState.RUNNING or self.state is JobState.RESTARTING

    @property
    def stopping(self) -> bool:
        return self.state is JobState.FAILING or self.state is JobState.CANCELLING

    @property
    def unfinished(self) -> int:
        return sum(vertex.unfinished for vertex in self.vertices)

    def count(self, state: TaskState) -> int:
        return sum(vertex.counts[state] for vertex in self.vertices)

    def number_of(self, subtask: int) -> int:
        """The position of its vertex."""
        return max(0, bisect_right(self._firsts, subtask) - 1)

    def vertex_of(self, subtask: int) -> ExecutionJobVertex:
        return self.vertices[self.number_of(subtask)]

    def transition_tasks(self, batch: Sequence[Execution], state: TaskState, at: float) -> None:
        for vertex, executions in groupby(batch, lambda execution: self.vertex_of(execution.subtask)):
            vertex.transition(list(executions), state, at)

    def add_failure(self, subtask: int, cause: Detail | EndedAttempt, node: str) -> None:
        plan = self.vertex_of(subtask).plan
        name = plan.label.name if self.plan.label.kind in (JobKind.STEPS, JobKind.DATAFLOW) else ""
        self.failures.add(name, plan.index_of(subtask), cause.reason, cause.message, node, cause.stderr)

    def add_listener(self, listener: JobListener) -> None:
        self._listeners.append(listener)

    def transition(self, state: JobState, at: float, error: str | None = None) -> None:
        """Checks the table, stamps the time and tells the listeners. Nothing else assigns a job's state."""
        if state not in transitions.JOB[self.state]:
            raise transitions.IllegalTransition(f"job {self.id}: {self.state} -> {state}")
        # A wall clock that steps back must not make a duration negative.
        at = max(at, *self.timestamps.values())
        self.state = state
        if state is not JobState.RUNNING or state not in self.timestamps:
            self.timestamps[state] = at
        if error is not None:
            self.error = error
        for listener in self._listeners:
            listener(self.id, state, at)

    def restore(self, summary: JobSummary) -> None:
        """Takes up where an earlier JobManager's graph was."""
        self.state, self.error = summary.state, summary.error
        self.timestamps = {JobState(state): at for state, at in summary.timestamps.items()}
        self.node_directories = dict(summary.node_directories)
        self.preemptions, self.last_preemption = summary.preemptions, summary.last_preemption
        self.waiting_for, self.restarts = set(summary.waiting_for), summary.restarts
        self.stream, self.held = summary.stream or self.stream, summary.held
        for vertex, stored in zip(self.vertices, summary.vertices, strict=True):
            vertex.cuts, vertex.skipped = stored.cuts, stored.skipped

    def summary(self) -> JobSummary:
        return JobSummary(
            self.id,
            self.plan.label,
            self.queue,
            self.state,
            self.error,
            {state.value: at for state, at in self.timestamps.items()},
            [
                VertexSummary(
                    vertex.plan.label,
                    {state.value: count for state, count in vertex.counts.items() if count},
                    vertex.cuts,
                    vertex.skipped,
                )
                for vertex in self.vertices
            ],
            self.failures.groups(),
            dict(self.node_directories),
            self.preemptions,
            self.last_preemption,
            sorted(self.waiting_for),
            self.restarts,
            self.stream if self.plan.dataflow and self.plan.dataflow.streaming else None,
            self.held,
            self.usage if self.usage.total.seconds else None,
        )
