"""The ExecutionGraph: a job's state and its vertex. It holds state, and the scheduler decides."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jobmanager.execution import transitions
from jobmanager.execution.failures import FailureGroup, Failures
from jobmanager.execution.plan import JobId, JobLabel, JobPlan
from jobmanager.execution.vertex import ExecutionJobVertex
from slotyard.states import JobState

JobListener = Callable[[JobId, JobState, float], None]
"""Hears that this job entered this state at this time."""


@dataclass(frozen=True, slots=True)
class JobSummary:
    """A job at one moment. The journal stores it by these field names."""

    id: JobId
    label: JobLabel
    queue: str
    state: JobState
    error: str
    timestamps: dict[str, float]
    tasks: dict[str, int]
    failures: list[FailureGroup] = field(default_factory=list)
    node_directories: dict[str, str] = field(default_factory=dict)
    preemptions: int = 0
    last_preemption: str = ""


class ExecutionGraph:
    def __init__(self, job_id: JobId, plan: JobPlan, epoch: int, at: float, queue: str = "") -> None:
        self.id = job_id
        self.queue = queue
        self.plan = plan
        self.vertex = ExecutionJobVertex(plan.vertex, epoch, at)
        self.state = JobState.CREATED
        self.timestamps = {self.state: at}
        self.error = ""
        self.failures = Failures()
        self.node_directories: dict[str, str] = {}
        self.preemptions, self.last_preemption = 0, ""
        self._listeners: list[JobListener] = []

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

    def summary(self) -> JobSummary:
        return JobSummary(
            self.id,
            self.plan.label,
            self.queue,
            self.state,
            self.error,
            {state.value: at for state, at in self.timestamps.items()},
            {state.value: count for state, count in self.vertex.counts.items() if count},
            self.failures.groups(),
            dict(self.node_directories),
            self.preemptions,
            self.last_preemption,
        )
