"""An Execution: one attempt at one subtask, and how it can end."""

from dataclasses import dataclass
from typing import NamedTuple

from slotyard.states import TaskState


class Execution:
    """Only its vertex assigns `state`."""

    # One of these is made for every call, so it is a plain class with the cheapest possible constructor.
    __slots__ = (
        "allocation",
        "arguments",
        "attempt",
        "callee",
        "failures",
        "losses",
        "memory",
        "state",
        "subtask",
        "timestamps",
        "version",
        "withdrawn",
    )

    def __init__(self, subtask: int, attempt: int, arguments: bytes | None, callee: bytes, at: float) -> None:
        self.subtask = subtask
        self.attempt = attempt
        self.arguments = arguments
        """None for an adopted call, until its client sends it again."""
        self.callee = callee
        self.state = TaskState.CREATED
        self.timestamps = {self.state: at}
        self.version = 0
        """Rises when the attempt is taken off a slot, which makes work begun before that stale."""
        self.allocation = 0
        """The slot that it is assigned to, or 0."""
        self.failures = 0
        """Earlier attempts that failed, which use up retries."""
        self.losses = 0
        """Earlier attempts that lost their node, which do not."""
        self.memory = 0
        """What its slot must have, since an earlier attempt ran out of less."""
        self.withdrawn = False
        """Its client wants it cancelled, provided that it has not started."""


@dataclass(frozen=True, slots=True)
class Detail:
    """What an outcome says beyond "it finished"."""

    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    stderr: str = ""
    blob: str = ""
    logged: bool = False
    unstarted: bool = False
    blob_bytes: int = 0
    memory_limit: int = 0


class EndedAttempt(NamedTuple):
    """An attempt as the journal keeps it."""

    job: int
    subtask: int
    number: int
    state: str
    final: bool
    """No other attempt follows, so its outcome counts."""
    node: str
    reason: str
    message: str
    exit_code: int | None
    stderr: str
    started: float | None
    ended: float
    peak_memory: int | None = None
    cpu_seconds: float | None = None
    next_memory: int = 0
    """What the next attempt is to have, where that is more than the job asks for."""
    value: bytes = b""
    """What a dataflow's task has produced."""
