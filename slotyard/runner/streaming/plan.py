"""What a client tells runners about a streaming dataflow. It is pickled in place of a batch flow's `Plan`."""

from enum import Enum, auto
from typing import NamedTuple


class StreamRole(Enum):
    SOURCE = auto()
    """Its code is a streaming source."""
    SINK = auto()
    """Its code is a streaming sink."""
    COLLECT = auto()
    """It has no code. The client reads what it gathers with `read_collected`."""
    OPERATOR = auto()
    """Its code is a `MakeOperator`. An edge's producer ends in one of `senders`."""


class StreamStep(NamedTuple):
    name: str
    """State is matched by it. It is unique among the steps that have a `state`."""
    label: str
    """For errors, as in "map-2 (job.py:14)"."""
    role: StreamRole
    code: bytes
    feeds: list[int]
    """Later steps of its chain, by position."""
    sides: dict[str, list[int]]
    """Those that read each of its side outputs."""
    state: str
    """The kind of state that it keeps, as in "count" or "read_text", or "" for none.

    Sources, sinks and `collect` all have one. Only a step of the same kind can restore it.
    """
    skips_unreadable: bool = False
    """For a source. If its side output "bad" is read, what it cannot decode goes there in any case."""


class StreamPlan(NamedTuple):
    chains: list[list[StreamStep]]
    """By vertex. Each is a tree, with its root first."""
    hooks: dict[str, bytes]
    checkpoint_dir: str
    """An absolute path. The job makes a folder of its own in it."""
    restore_from: str = ""
    """An absolute path, or nothing."""
    allow_dropped_state: bool = False
    max_parallelism: int = 0
    """The number of key groups. 0: that of the restored state, or else the default for the parallelism."""
