"""What a client tells runners about a dataflow. Users' code stays pickled until a subtask needs it."""

from enum import Enum, auto
from typing import NamedTuple


class Role(Enum):
    SOURCE = auto()
    """Its code is a `Source`."""
    SINK = auto()
    """Its code is a `Sink`."""
    OPERATOR = auto()
    """Its code makes an `Operator` from a `Place`. So does a holder's."""
    HOLDER = auto()
    """It keeps records, so it has a share of the memory budget."""


class Step(NamedTuple):
    label: str
    """For errors, as in "map-2 (job.py:14)"."""
    role: Role
    code: bytes
    feeds: list[int]
    """Later steps of its chain, by position."""


class Plan(NamedTuple):
    chains: list[list[Step]]
    """By vertex. Each is a tree, with its root first."""
    hooks: dict[str, bytes]
    budget: int
    """Bytes for each slot. 0: the default."""
