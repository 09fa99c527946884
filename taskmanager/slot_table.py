"""Which tasks a slot holds, and how far each has got. Pure.

A task is staged until its files are on the node and its slot has a worker, then queued under a ticket, and
claimed once the worker has read that ticket. Only the ticket pipe knows which are claimed, so the methods
that need to know take the tickets that were drained from it.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Final, NamedTuple

_TICKETS: Final = 1 << 32

Task = tuple[int, int, bytes, int]
"""Subtask, attempt id, arguments, and the position of its callee in its deployment."""
AttemptKey = tuple[int, int]
"""Subtask and attempt id."""
Queued = tuple[int, int, int]
"""Ticket, subtask and attempt id."""


class SlotState(Enum):
    ACTIVE = auto()
    RELEASING = auto()
    FREE = auto()


TRANSITIONS: Final[Mapping[SlotState, frozenset[SlotState]]] = {
    SlotState.ACTIVE: frozenset({SlotState.RELEASING}),
    SlotState.RELEASING: frozenset({SlotState.FREE}),
    SlotState.FREE: frozenset(),
}


class Callee(NamedTuple):
    code: bytes
    blobs: Sequence[str]


@dataclass(slots=True, eq=False)
class Deployment:
    tasks: list[Task]
    callees: Sequence[Callee] = ()

    def blobs_of(self, task: Task) -> Sequence[str]:
        return self.callees[task[3]].blobs if self.callees else ()

    @property
    def blobs(self) -> set[str]:
        """What its remaining tasks need."""
        if not any(callee.blobs for callee in self.callees):
            return set()
        return {name for used in {task[3] for task in self.tasks} for name in self.callees[used].blobs}


@dataclass(slots=True)
class Revocation:
    returned: list[AttemptKey] = field(default_factory=list)
    """They will not start."""
    reissue: list[int] = field(default_factory=list)
    """Tickets to put back in the pipe."""
    running: Queued | None = None
    """The last that was claimed. Any before it have ended, and their outcomes are on the way."""


class SlotTasks:
    def __init__(self) -> None:
        self.state = SlotState.ACTIVE
        self.staged: deque[Deployment] = deque()
        self.queued: deque[Queued] = deque()
        self._next_ticket = 0

    def __bool__(self) -> bool:
        return bool(self.staged or self.queued)

    def transition(self, state: SlotState) -> None:
        assert state in TRANSITIONS[self.state], f"{self.state} -> {state}"
        self.state = state

    def held(self) -> list[AttemptKey]:
        staged = [(task[0], task[1]) for deployment in self.staged for task in deployment.tasks]
        return [(subtask, attempt) for _, subtask, attempt in self.queued] + staged

    def hand_over(self) -> tuple[Deployment, range]:
        """Queues the first staged deployment, and returns it with its tickets."""
        deployment = self.staged.popleft()
        if self._next_ticket + len(deployment.tasks) > _TICKETS:
            self._next_ticket = 0
        tickets = range(self._next_ticket, self._next_ticket + len(deployment.tasks))
        self._next_ticket = tickets.stop
        self.queued.extend(
            [(ticket, task[0], task[1]) for ticket, task in zip(tickets, deployment.tasks, strict=True)]
        )
        return deployment, tickets

    def complete(self, tickets: Sequence[int]) -> list[Queued]:
        """Takes out the tasks that these outcomes are for. A worker runs its tasks in order."""
        if len(tickets) > len(self.queued):
            raise ValueError("more outcomes than tasks")
        done = [self.queued.popleft() for _ in tickets]
        if [task[0] for task in done] != list(tickets):
            self.queued.extendleft(reversed(done))
            raise ValueError("an outcome out of turn")
        return done

    def revoke(self, unclaimed: Collection[int], wanted: Callable[[int], bool]) -> Revocation:
        """Takes out the tasks that are not claimed, and whose subtask is `wanted`."""
        tail = [self.queued.pop() for _ in unclaimed][::-1]
        revocation = Revocation(running=self.queued[-1] if self.queued else None)
        for ticket, subtask, attempt in tail:
            if wanted(subtask):
                revocation.returned.append((subtask, attempt))
            else:
                self.queued.append((ticket, subtask, attempt))
                revocation.reissue.append(ticket)
        revocation.returned += self.unstage(lambda task, _: wanted(task[0]))
        return revocation

    def unstage(self, wanted: Callable[[Task, Deployment], bool]) -> list[AttemptKey]:
        taken = []
        for deployment in self.staged:
            taken += [(task[0], task[1]) for task in deployment.tasks if wanted(task, deployment)]
            deployment.tasks = [task for task in deployment.tasks if not wanted(task, deployment)]
        self.staged = deque(deployment for deployment in self.staged if deployment.tasks)
        return taken
