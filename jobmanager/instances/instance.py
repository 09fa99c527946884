"""An Instance: one registration of one TaskManager."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Final, NewType

from slotyard.resources import VCORE, Resources

InstanceId = NewType("InstanceId", str)


class InstanceState(StrEnum):
    DISCONNECTED = "DISCONNECTED"
    """Registered, with no control stream. Its tasks are presumed to run on."""
    ALIVE = "ALIVE"
    DEAD = "DEAD"


TRANSITIONS: Final[Mapping[InstanceState, frozenset[InstanceState]]] = {
    InstanceState.DISCONNECTED: frozenset({InstanceState.ALIVE, InstanceState.DEAD}),
    InstanceState.ALIVE: frozenset({InstanceState.DISCONNECTED, InstanceState.DEAD}),
    InstanceState.DEAD: frozenset(),
}


@dataclass(frozen=True, slots=True)
class Location:
    resource_id: str
    """The node's name. It outlasts the TaskManager's restarts."""
    fqdn: str = ""
    host: str = ""
    address: str = ""
    data_port: int = 0
    certificate: str = ""


@dataclass(frozen=True, slots=True)
class Hardware:
    cpu_cores: int = 0
    physical_memory: int = 0
    free_memory: int = 0
    platform: str = ""


@dataclass(frozen=True, slots=True)
class Gpu:
    id: str
    type: str = ""
    memory: int = 0


@dataclass(frozen=True, slots=True)
class Probation:
    cause: str
    term: int
    """From 1. Each is twice as long as the one before."""
    until: float
    """On the wall clock, for the journal."""


@dataclass(frozen=True, slots=True)
class Drain:
    user: str
    reason: str = ""

    def __str__(self) -> str:
        return f"drained by {self.user}" + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True, slots=True)
class Registration:
    """What a TaskManager says about itself."""

    location: Location
    hardware: Hardware
    capacity: Resources
    labels: Mapping[str, str]
    incarnation: str
    """Tells one process from another of the same name."""
    directory: str = ""
    gpus: tuple[Gpu, ...] = ()
    """They are not in `capacity`."""
    enforcement: str = ""
    probation: Probation | None = None
    """Only in the journal's copy: the latest that the JobManager imposed."""
    version: str = ""
    python: str = ""


@dataclass(slots=True, eq=False)
class Instance:
    id: InstanceId
    registration: Registration
    last_heard: float
    state: InstanceState = InstanceState.DISCONNECTED
    latest_stream: int = 0
    clock_skew: float = 0
    cause_of_death: str = ""
    fault: str = ""
    """What its own probe has found."""
    probation: Probation | None = None
    drain: Drain | None = None
    stopping: bool = False

    @property
    def trouble(self) -> str:
        """Why it is set aside, if it is."""
        if self.stopping:
            return "its TaskManager is stopping"
        if self.fault or not self.probation:
            return self.fault
        return f"several users' tasks failed to launch there, and launched elsewhere: {self.probation.cause}"

    @property
    def name(self) -> str:
        return self.registration.location.resource_id

    @property
    def slots(self) -> int:
        return self.registration.capacity[VCORE] // 1000
