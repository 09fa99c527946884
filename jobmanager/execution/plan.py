"""What a job asks for, checked and ready to schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NewType

from slotyard.indexes import Indexes
from slotyard.resources import Resources

JobId = NewType("JobId", int)


@dataclass(frozen=True, slots=True)
class VertexPlan:
    name: str
    resources: Resources
    indexes: Indexes | None
    """None for an open vertex, which gains a subtask with each call."""
    entries: Sequence[bytes] = ()
    require: frozenset[tuple[str, str]] = frozenset()
    one_per_node: bool = False
    throttle: int = 0
    retries: int = 0
    no_requeue: bool = False
    idle_timeout: float = 0
    descriptor: bytes = b""
    """What every subtask's deployment shares. Only TaskManagers look inside."""

    def index_of(self, subtask: int) -> int:
        return subtask if self.indexes is None else self.indexes[subtask]

    def arguments_of(self, subtask: int) -> bytes:
        """What a command's deployment adds for one subtask: its index and, after a NUL, its entry."""
        index = self.index_of(subtask)
        return b"%d\0%b" % (index, self.entries[subtask]) if self.entries else b"%d" % index


@dataclass(frozen=True, slots=True)
class JobLabel:
    """What listings show of a job. Only a resize changes it, and then it overrides the job's spec."""

    name: str
    user: str
    command: list[str] = field(default_factory=list)
    resources: dict[str, int] = field(default_factory=dict)
    code: str = "none"
    directory: str = ""
    retry_of: int = 0
    groups: tuple[str, ...] = ()
    priority: int = 0
    gang: int = 0
    parallelism: int = 0
    time_limit: float = 0
    memory_max: int = 0
    gpu_type: str = ""
    multiplier: float = 0
    bound_to: int = 0
    """The shim's allocation that it runs in, or 0."""
    application: str = ""
    """That allocation's. Any other job is an application itself."""


@dataclass(frozen=True, slots=True)
class JobPlan:
    label: JobLabel
    vertex: VertexPlan
    max_fails: int | None = None
    queue: str = ""
    """The one that it asks for."""
