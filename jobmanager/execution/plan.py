"""What a job asks for, checked and ready to schedule."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NewType

from jobmanager.execution.batch_parallelism import Bounds
from jobmanager.execution.restarts import RestartPolicy
from jobmanager.execution.topology import Edge
from slotyard.indexes import Indexes
from slotyard.resources import Resources
from slotyard.scheduler_names import Strategy

JobId = NewType("JobId", int)


class JobKind(StrEnum):
    COMMAND = "command"
    STEPS = "steps"
    EXECUTOR = "executor"
    DATAFLOW = "dataflow"


@dataclass(frozen=True, slots=True)
class VertexLabel:
    """What listings show of a vertex. Only a resize changes it, and then it overrides the job's spec."""

    name: str
    resources: Resources
    command: tuple[str, ...] = ()
    throttle: int = 0
    time_limit: float = 0
    memory_max: int = 0
    gpu_type: str = ""
    gang: int = 0


@dataclass(frozen=True, slots=True)
class VertexPlan:
    label: VertexLabel
    indexes: Indexes | None
    """None for an open vertex, which gains a subtask with each call."""
    first: int = 0
    """The number of its first subtask, among all of the job's."""
    entries: Sequence[bytes] = ()
    require: frozenset[tuple[str, str]] = frozenset()
    one_per_node: bool = False
    retries: int = 0
    no_requeue: bool = False
    idle_timeout: float = 0
    descriptor: bytes = b""
    """What every subtask's deployment shares. Only TaskManagers look inside."""
    grace: float = 0

    @property
    def duration(self) -> float:
        """The longest that one task can hold its slot, or 0 if it has no time limit."""
        return self.label.time_limit and self.label.time_limit + self.grace

    @property
    def subtasks(self) -> range:
        """All that it may have, unless it is open."""
        return range(self.first, self.first + len(self.indexes or ()))

    def index_of(self, subtask: int) -> int:
        return subtask if self.indexes is None else self.indexes[subtask - self.first]

    def arguments_of(self, subtask: int) -> bytes:
        """What a command's deployment adds for one subtask: its index and, after a NUL, its entry."""
        index = self.index_of(subtask)
        return b"%d\0%b" % (index, self.entries[subtask - self.first]) if self.entries else b"%d" % index


@dataclass(frozen=True, slots=True)
class StreamingPlan:
    """The job's parallelism is its vertices' throttle."""

    adaptive: bool
    """It runs with fewer slots too."""
    interval: float
    timeout: float
    grace: float
    """How long it has to give up a slot that has been preempted."""
    own_restarts: bool = False
    """Its user chose the restart strategy."""
    resume: bytes = b""


@dataclass(frozen=True, slots=True)
class DataflowPlan:
    """The job's vertices are its chains of operators, and then prepare, commit and clean-up."""

    parallelism: Sequence[int]
    """Of each chain. 0: it follows the job's when streaming, and otherwise the bytes that it has to read."""
    bounds: Bounds
    restart: RestartPolicy
    full_restart: bool = False
    """A failure restarts every subtask, and not only what it invalidates."""
    slots_at_once: int = 1
    """What its widest region needs."""
    callee: bytes = b""
    """Tells a runner how to load the operators."""
    streaming: StreamingPlan | None = None


@dataclass(frozen=True, slots=True)
class JobLabel:
    """What listings show of a job."""

    name: str
    user: str
    kind: JobKind = JobKind.COMMAND
    code: str = "none"
    directory: str = ""
    retry_of: int = 0
    first_try: int = 0
    """Of a retry: the job that it goes back to through `retry_of`, which may have left the history."""
    groups: tuple[str, ...] = ()
    priority: int = 0
    multiplier: float = 0
    bound_to: int = 0
    """The shim's allocation that it runs in, or 0."""
    application: str = ""
    """That allocation's. Any other job is an application itself."""
    is_shell: bool = False
    """Its command runs in a terminal."""


@dataclass(frozen=True, slots=True)
class JobPlan:
    label: JobLabel
    vertices: Sequence[VertexPlan]
    max_fails: int | None = None
    queue: str = ""
    """The one that it asks for."""
    edges: Sequence[Edge] = ()
    strategy: Strategy = Strategy.PIPELINED_REGION
    dataflow: DataflowPlan | None = None
    after: frozenset[int] = frozenset()
    """The jobs that must finish before it starts."""
    after_any: frozenset[int] = frozenset()
    """Those that must only end."""
