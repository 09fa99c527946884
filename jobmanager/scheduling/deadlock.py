"""Finds the tasks that wait for a job which cannot start, because waiting tasks hold what it needs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from jobmanager.core.containers import Tally
from jobmanager.core.objects import Application, Ask, Reservation, Terms
from jobmanager.core.partition import Partition
from jobmanager.core.pools import Account, Pool
from jobmanager.scheduling.scheduler import DefaultScheduler
from jobmanager.scheduling.slot import Slot, SlotState
from jobmanager.scheduling.slot_source import application_of


class Deadlock(NamedTuple):
    slots: set[Slot]
    """No job that their tasks wait for can go on."""
    starved: set[DefaultScheduler]
    """Those of the jobs that hold nothing."""


def find_deadlock(awaited: Mapping[Slot, Collection[DefaultScheduler]], partition: Partition) -> Deadlock:
    """Supposes that every waiting slot is stuck, and clears those with a job that can go on even so."""
    stuck = {slot for slot in awaited if slot.state is SlotState.ACTIVE and not slot.preemption}
    while stuck:
        rest = _Rest(stuck, partition)
        jobs = {job for slot in stuck for job in awaited[slot]}
        stopped = {job for job in jobs if rest.stops(job)}
        still = {slot for slot in stuck if stopped.issuperset(awaited[slot])}
        if still == stuck:
            return Deadlock(stuck, {job for job in stopped if not job.slots})
        stuck = still
    return Deadlock(set(), set())


class _Rest:
    """The partition as it would be if every allocation that is not stuck were gone."""

    def __init__(self, stuck: set[Slot], partition: Partition) -> None:
        self._stuck = stuck
        self._partition = partition
        self._held = defaultdict[Pool, Tally](Tally)
        self._seated = defaultdict[Account, set[Application]](set)
        self._unfillable: set[Reservation] = set()
        self._verdicts: dict[tuple[Terms, tuple[Account, ...], bool], bool] = {}
        # The containers of a pod are slots in one allocation, and any of them keeps all of it.
        for allocation in {slot.allocation for slot in stuck if slot.allocation}:
            for pool in allocation.pools:
                self._held[pool].add(allocation.granted)
            self._seat(allocation.application)
        # Room that is held for an ask which needs a stuck slot never comes free either.
        while more := [
            each
            for each in partition.books.reservations
            if each not in self._unfillable and not self._could_grant(each.ask)
        ]:
            self._unfillable.update(more)
        # Nor does the seat of an application with such an ask.
        for application in partition.applications.by_id.values():
            if application.seated and not all(map(self._could_grant_cached, _pending(application))):
                self._seat(application)

    def stops(self, job: DefaultScheduler) -> bool:
        slots = job.slots.values()
        if job.stopping or (job.calls and job.calls.ledger.full) or not self._stuck.issuperset(slots):
            return False
        application = self._partition.applications.by_id.get(application_of(job.graph.id))
        asks = _pending(application) if application else []
        if slots:
            return not any(map(self._could_grant_cached, asks))
        # What would not fit an empty cluster waits for nodes or quota, and not for these slots.
        return bool(asks) and all(
            not self._could_grant_cached(ask) and self._is_possible(ask) for ask in asks
        )

    def _seat(self, application: Application) -> None:
        for account in application.accounts:
            self._seated[account].add(application)

    def _is_possible(self, ask: Ask) -> bool:
        nodes, terms = self._partition.books.nodes, ask.terms
        return nodes.could_seat(terms.shape, ask.members, terms.one_per_node) and all(
            account.could_hold(ask.need) for account in ask.application.accounts
        )

    def _could_grant_cached(self, ask: Ask) -> bool:
        """The children of one array are alike, and each refusal takes a look at every node."""
        if ask.gathering or ask.promises:
            return self._could_grant(ask)
        key = (ask.terms, ask.application.accounts, ask.application.seated)
        if key not in self._verdicts:
            self._verdicts[key] = self._could_grant(ask)
        return self._verdicts[key]

    def _could_grant(self, ask: Ask) -> bool:
        application, terms, missing = ask.application, ask.terms, ask.members
        for account in application.accounts:
            no_seat = not application.seated and 0 < account.max_seats <= len(self._seated[account])
            if no_seat or any(self._room(account, name, ask) < amount for name, amount in ask.need.items()):
                return False
        need = terms.shape.resources.items()
        for node in self._partition.books.nodes.able(terms.shape):
            seats = max(0, min(self._room(node, name, ask) // amount for name, amount in need))
            missing -= min(seats, 1) if terms.one_per_node else seats
            if missing <= 0:
                return True
        return False

    def _room(self, pool: Pool, name: str, ask: Ask) -> int:
        reserved = sum(each.holds[pool][name] for each in _ahead_of(ask, pool) if each in self._unfillable)
        return pool.limit.get(name, pool.UNNAMED) - self._held[pool][name] - reserved


def _pending(application: Application) -> list[Ask]:
    return [ask for ask in application.asks.values() if ask.pending]


def _ahead_of(ask: Ask, pool: Pool) -> Iterable[Reservation]:
    """The reservations that come before the ask, as in `Pool.room`."""
    if any(each.ask is ask for each in pool.promises):
        return ()
    return [each for each in (*pool.promises, pool.gathering) if each and each.ask is not ask]
