"""The allocations that a shim holds on TaskManagers, and the jobs that it has bound to them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from jobmanager.core.decisions import Revoked
from jobmanager.core.objects import Allocation
from jobmanager.execution.plan import JobId

UNCONFIRMED_SECONDS: Final = 10.0
"""How long the core waits for a shim to confirm a release, before it frees its own nodes regardless."""


class Binding(NamedTuple):
    """The latest job of one container."""

    allocation: int
    container: str
    run: int
    job: JobId


@dataclass(slots=True)
class _Held:
    allocation: Allocation
    latest: dict[str, Binding] = field(default_factory=dict)
    jobs: set[JobId] = field(default_factory=set)
    """Those that have not ended."""
    when_vacant: Callable[[], None] | None = None


class Bindings:
    def __init__(self) -> None:
        self.unconfirmed: dict[int, tuple[Revoked, float]] = {}
        """By allocation, the revocations that the shim has yet to confirm, and when they were made."""
        self._held: dict[int, _Held] = {}

    def get(self, allocation: int) -> Allocation | None:
        return self._held[allocation].allocation if allocation in self._held else None

    def find(self, uuid: str) -> Allocation | None:
        """The allocation, if it is there and not on its way out."""
        allocation = self.get(int(uuid)) if uuid.isdecimal() and len(uuid) < 20 else None
        return allocation if allocation and not allocation.releasing else None

    def all(self) -> Iterable[Binding]:
        return [binding for held in self._held.values() for binding in held.latest.values()]

    def latest(self, allocation: int) -> dict[str, Binding]:
        return self._held[allocation].latest

    def jobs_in(self, allocation: int) -> list[JobId]:
        return sorted(self._held[allocation].jobs) if allocation in self._held else []

    def add(self, allocation: Allocation) -> None:
        self._held[allocation.id] = _Held(allocation)

    def remove(self, allocation: int) -> None:
        del self._held[allocation]
        self.unconfirmed.pop(allocation, None)

    def job_started(self, allocation: int, job: JobId) -> None:
        self._held[allocation].jobs.add(job)

    def job_ended(self, allocation: int, job: JobId) -> None:
        if held := self._held.get(allocation):
            held.jobs.discard(job)
            if held.when_vacant and not held.jobs:
                held.when_vacant()

    def when_vacant(self, allocation: int, action: Callable[[], None]) -> None:
        held = self._held[allocation]
        held.when_vacant = action
        if not held.jobs:
            action()
