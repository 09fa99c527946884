"""A streaming job's checkpoints: who takes part in one, and what the journal keeps."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from jobmanager.execution.topology import Group, Topology


class Ending(StrEnum):
    """Why a round of tasks ends at a checkpoint."""

    NONE = ""
    RESCALE = "rescale"
    DRAINED = "drained"
    STOPPED = "stopped"

    @property
    def is_final(self) -> bool:
        return self in (Ending.DRAINED, Ending.STOPPED)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    id: int
    handle: bytes
    """Only runners look inside."""
    path: str
    size: int
    completed: float
    seconds: float


@dataclass(frozen=True, slots=True)
class StreamState:
    """The journal stores it by these field names. Writing `latest` is that checkpoint's commit point."""

    key_groups: int = 0
    round: int = -1
    """The number that all of its operators' latest attempts share."""
    parallelism: tuple[int, ...] = ()
    """Of each chain in that round."""
    ending: Ending = Ending.NONE
    restored_from: str = ""
    last_triggered: int = 0
    latest: Checkpoint | None = None
    checkpoints: int = 0
    rescales: int = 0
    last_rescale: str = ""
    last_restart: str = ""
    late: int = 0
    bad: int = 0


class CheckpointPlan(NamedTuple):
    trigger: list[int]
    wait_for: list[int]
    fully_finished: list[int]
    """Vertices."""


def plan_checkpoint(topology: Topology, finished: Collection[int] = ()) -> CheckpointPlan:
    """A barrier starts at each running subtask that has no running producer."""
    plan, is_over = CheckpointPlan([], [], []), dict[Group, bool]()
    for vertex in topology.order:
        running = [subtask for subtask in topology.subtasks(vertex) if subtask not in finished]
        plan.wait_for.extend(running)
        plan.fully_finished.extend([] if running else [vertex])
        for subtask in running:
            groups = topology.read_by(subtask)
            for group in (each for each in groups if each not in is_over):
                is_over[group] = all(producer in finished for producer in group.producers)
            if all(is_over[group] for group in groups):
                plan.trigger.append(subtask)
    return plan
