"""What the scheduler hears from nodes, and the time at which it hears it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jobmanager.execution.attempt import Detail
from slotyard.resources import Resources


class Now(NamedTuple):
    steady: float
    """For timeouts: it never steps, and stands still while the JobManager is paused."""
    wall: float
    """For timestamps."""


@dataclass(frozen=True, slots=True)
class Attempts:
    """Some attempts of one slot."""

    allocation: int
    subtasks: Sequence[int]
    attempts: Sequence[int]


@dataclass(frozen=True, slots=True)
class Started:
    attempts: Attempts
    at: float


@dataclass(frozen=True, slots=True)
class Returned:
    """Attempts that their node confirms never started."""

    attempts: Attempts


@dataclass(frozen=True, slots=True)
class Outcomes:
    id: int
    job: int
    attempts: Attempts
    started: Sequence[float]
    ended: Sequence[float]
    clock_offset: float = 0
    """Turns `started` and `ended` into the JobManager's wall time."""
    values: Sequence[bytes] = ()
    details: Mapping[int, Detail] = field(default_factory=dict)
    peak_memory: Sequence[int] = ()
    cpu_seconds: Sequence[float] = ()

    def usage(self, row: int) -> tuple[int | None, float | None]:
        peak = self.peak_memory[row] if self.peak_memory else -1
        cpu = self.cpu_seconds[row] if self.cpu_seconds else -1
        return None if peak < 0 else peak, None if cpu < 0 else cpu


@dataclass(frozen=True, slots=True)
class SlotResized:
    allocation: int
    generation: int
    granted: Resources
    refusal: str = ""


@dataclass(frozen=True, slots=True)
class MemoryShort:
    allocation: int
    limit: int


@dataclass(frozen=True, slots=True)
class ForeignGpus:
    ids: Sequence[str]


@dataclass(frozen=True, slots=True)
class Fitness:
    fault: str
    """Why the node can take no work, by its own probe. Empty when it can again."""


@dataclass(frozen=True, slots=True)
class Freed:
    allocation: int


@dataclass(frozen=True, slots=True)
class SlotUse:
    """What a slot has used in the `seconds` since its node last told. Nothing is told twice."""

    allocation: int
    seconds: float
    cpu_timed: float
    cpu_seconds: float
    memory_timed: float = 0
    byte_seconds: float = 0
    cpus: float = 0
    """Like `memory`, the latest reading."""
    memory: int | None = None
    peak_memory: int = 0


@dataclass(frozen=True, slots=True)
class Heartbeat:
    allocations: Sequence[int]
    follows: int
    wall_clock: float
    uses: Sequence[SlotUse] = ()


@dataclass(frozen=True, slots=True)
class PortLeased:
    allocation: int
    port: int
    address: str
    error: str = ""


@dataclass(frozen=True, slots=True)
class SlotEvent:
    """From the runner of a streaming dataflow, or to it."""

    allocation: int
    attempt: int
    data: bytes


@dataclass(frozen=True, slots=True)
class Stopping:
    """The node has begun to end its tasks, and opens no more slots."""


@dataclass(frozen=True, slots=True)
class Leaving:
    """It has ended them."""


@dataclass(slots=True)
class Account:
    """All that a node holds, which opens each control stream."""

    held: dict[int, Attempts] = field(default_factory=dict)
    outcomes: list[Outcomes] = field(default_factory=list)
    foreign_gpus: Sequence[str] = ()
    fault: str = ""
    lifetime: float = float("inf")
    """The seconds that the node has left, as inside a Slurm job."""


NodeEvent = (
    Started
    | Returned
    | Outcomes
    | Freed
    | Heartbeat
    | PortLeased
    | SlotResized
    | MemoryShort
    | ForeignGpus
    | Fitness
    | SlotEvent
    | SlotUse
    | Stopping
    | Leaving
)
