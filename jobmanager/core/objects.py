"""The core's nouns: application, ask, allocation, node and reservation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NewType

from slotyard.resources import Resources

ApplicationId = NewType("ApplicationId", str)
AllocationId = NewType("AllocationId", int)


@dataclass(frozen=True, slots=True)
class Shape:
    """What one allocation needs. Asks of one shape fit the same nodes."""

    resources: Resources
    constraints: frozenset[tuple[str, str]] = frozenset()
    """Labels that the node must have."""


@dataclass(slots=True, eq=False)
class Application:
    id: ApplicationId
    user: str
    queue: str
    asks: dict[str, Ask] = field(default_factory=dict)
    allocated: Resources = field(default_factory=Resources)
    releasing: Resources = field(default_factory=Resources)
    """The part of `allocated` that is on its way back."""
    next_turn: float = float("-inf")
    """When it may next recall a slot on the sole ground that it holds nothing."""


@dataclass(slots=True, eq=False)
class Ask:
    application: Application
    key: str
    shape: Shape
    count: int = 0
    """The allocations wanted in all, those already held included."""
    allocations: dict[AllocationId, Allocation] = field(default_factory=dict)
    reservations: list[Reservation] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return max(0, self.count - len(self.allocations))


@dataclass(slots=True, eq=False)
class Allocation:
    id: AllocationId
    ask: Ask
    node: Node
    requested: Resources
    granted: Resources
    since: float
    releasing: bool = False
    """Recalled, or being given back. It stays charged until it is released."""
    worth_keeping_until: float = float("-inf")
    """Until then it is still earning back the time that it took to warm up."""
    reused: bool = False
    """It has passed a task boundary, so it can be expected to pass another."""


@dataclass(slots=True, eq=False)
class Reservation:
    """Room for one allocation of an ask, held on a node as it comes free."""

    ask: Ask
    node: Node
    since: float
    covered: bool = False
    """Enough has been recalled to fill it."""


@dataclass(slots=True, eq=False)
class Node:
    id: str
    capacity: Resources
    labels: Mapping[str, str]
    schedulable: bool = False
    allocated: Resources = field(default_factory=Resources)
    allocations: dict[AllocationId, Allocation] = field(default_factory=dict)
    reservations: list[Reservation] = field(default_factory=list)

    @property
    def free(self) -> Resources:
        return self.capacity - self.allocated

    def has_labels(self, shape: Shape) -> bool:
        return all(self.labels.get(label) == value for label, value in shape.constraints)

    def could_run(self, shape: Shape) -> bool:
        """Whether the shape would fit if the node were empty."""
        return self.has_labels(shape) and shape.resources.fits_in(self.capacity)

    def room(self, before: Reservation | None = None) -> Resources:
        """What is free, less what is reserved (ahead of `before`, if given)."""
        room = self.free
        for reservation in self.reservations:
            if reservation is before:
                break
            room -= reservation.ask.shape.resources
        return room

    def admits(self, shape: Shape) -> bool:
        return self.schedulable and self.has_labels(shape) and shape.resources.fits_in(self.room())
