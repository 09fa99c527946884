"""Where a dataflow's operators meet the runner that hosts them and moves their bytes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from slotyard.runner.deployment import CleanUp, Commit, Prepare, Report, Subtask


class Writer(Protocol):
    """One partition."""

    def write(self, subpartition: int, frame: bytes) -> None:
        """The frame arrives whole and in order. A pipelined one is sent at once, or waits for credit."""


class Frame(NamedTuple):
    edge: int
    producer: int
    data: bytes


class Exchange(Protocol):
    """One subtask's partitions. The runner finishes those that it writes, once the subtask has returned."""

    @property
    def writers(self) -> Mapping[int, Writer]:
        """By edge."""

    def read(self) -> Iterator[Frame]:
        """Every input: blocking ones by edge and then by producer, and pipelined ones as they arrive."""


@dataclass(frozen=True, slots=True)
class Setting:
    """What one piece of work has around it."""

    run: str
    """Names the job among those of all clusters. It is safe in a file's name."""
    attempt: int
    """The attempt's id. No other attempt at the same work has it."""
    spill: Path
    """An empty directory on the node's disk, which is removed afterwards."""
    memory: int
    """The slot's limit in bytes, or 0."""
    sharers: int
    """How many subtasks run in the slot."""


class Program(Protocol):
    """A loaded dataflow. `run` is called from a thread for each subtask."""

    def prepare(self, work: Prepare, setting: Setting) -> Report: ...

    def run(self, subtask: Subtask, exchange: Exchange, collected: BinaryIO, setting: Setting) -> bytes:
        """Returns its committable. The client gets all subtasks' `collected`, joined in any order."""

    def commit(self, work: Commit, setting: Setting) -> Report: ...

    def clean_up(self, work: CleanUp, setting: Setting) -> Report: ...


class OperatorFailed(Exception):
    """Its text is what users are told. Its cause, if it has one, supplies the traceback."""


class Unrecoverable(OperatorFailed):
    """No restart could help."""
