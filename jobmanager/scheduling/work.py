"""What a job's scheduler needs of the part that runs its tasks."""

from collections.abc import Sequence
from typing import Protocol

from jobmanager.core.explain import Explanation
from jobmanager.scheduling.events import Now
from jobmanager.scheduling.records import StoredJob
from jobmanager.scheduling.slot_pool import SlotPool
from jobmanager.scheduling.slot_reports import Reports
from slotyard.states import JobState


class Work(Protocol):
    @property
    def done(self) -> bool:
        """No task is left to run."""

    @property
    def has_timer(self) -> bool:
        """Whether time alone can change something."""

    @property
    def waiting(self) -> bool:
        """Whether a task is ready, and has no slot."""

    def restore(self, stored: StoredJob, now: Now) -> None:
        """Takes what has ended already. It comes before `start`."""

    def start(self, now: Now) -> None: ...

    def pool(self, number: int) -> SlotPool: ...

    def reports(self, pool: SlotPool) -> Reports: ...

    def cancel_tasks(self, subtasks: Sequence[int], now: Now) -> None: ...

    def limit_slots(self, vertex: int, count: int) -> None: ...

    def declare_needs(self, now: Now) -> None:
        """Stops what should stop, and tells the core how many slots it could use."""

    def advance(self, now: Now) -> None:
        """Fills the slots, and gives back those that are not needed."""

    def why_held_up(self) -> Explanation | None:
        """A cause for waiting that is the job's own, and not the core's."""

    def last_break(self) -> str:
        """What made its tasks start over, if anything did."""

    def conclude(self, now: Now) -> tuple[JobState, str]:
        """Once it is done: FINISHED, FAILING or CANCELLING, and why. A job that is stopping ignores it."""
