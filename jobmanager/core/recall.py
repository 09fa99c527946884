"""Decides, at a task boundary, whether a slot is owed to another application.

Asking at the boundary, rather than choosing victims ahead, means that the first slot to come free is
the one that changes hands, and that no work is lost.
"""

from itertools import islice
from typing import Final

from jobmanager.core.objects import Allocation, Ask, Reservation
from jobmanager.core.waiting import WaitingAsks
from slotyard.resources import Resources

TURN: Final = 2.0
"""Seconds that an application which lost its last slot waits before it recalls one in its turn."""
SHORTEST_TURN: Final = 0.3
"""Seconds that an application keeps its only slot, so that it gets some work out of it."""
WORK_PER_WARM_UP: Final = 4
LONGEST_TURN: Final = 60.0
PARTIAL_RESERVATIONS: Final = 3
PARTIAL_SPACING: Final = 0.25
"""A large ask gathers room on few nodes, and turns to another only when the last is slow to clear."""
_CLAIMANTS_PER_SHAPE: Final = 64


def find_claim(
    allocation: Allocation, waiting: WaitingAsks, total: Resources, idle: bool, now: float
) -> Reservation | None:
    """The reservation, new or not, that the allocation should be recalled for."""
    for line in waiting.lines_for(allocation.node):
        for ask in islice(line, _CLAIMANTS_PER_SHAPE):
            promised = sum(reservation.covered for reservation in ask.reservations)
            if ask.application is allocation.ask.application or promised >= ask.pending:
                continue
            if idle or _is_owed(ask, promised, allocation, total, now):
                if reservation := _reserve(ask, allocation, now):
                    return reservation
                break
    return None


def _is_owed(ask: Ask, promised: int, allocation: Allocation, total: Resources, now: float) -> bool:
    claimant, owner = ask.application, allocation.ask.application
    kept = owner.allocated - owner.releasing
    # The larger of the two shares must fall, so that no slot passes back and forth.
    if (claimant.allocated + ask.shape.resources * (promised + 1)).share_of(total) < kept.share_of(total):
        return True
    # With too little room for everyone, applications take turns.
    if claimant.allocated or promised or now < claimant.next_turn:
        return False
    # A slot that was slow to warm up gets a longer turn, unless a newcomer is waiting.
    if now < allocation.worth_keeping_until and claimant.next_turn > float("-inf"):
        return False
    return kept != allocation.granted or now - allocation.since >= SHORTEST_TURN


def _reserve(ask: Ask, allocation: Allocation, now: float) -> Reservation | None:
    node, needed = allocation.node, ask.shape.resources
    partial = [reservation for reservation in ask.reservations if not reservation.covered]
    existing = next((reservation for reservation in partial if reservation.node is node), None)
    coming, reclaimable = node.room(before=existing), Resources()
    for other in node.allocations.values():
        if other.releasing:
            coming += other.granted
        elif other.ask.application is not ask.application and (other.reused or other.ask.pending):
            reclaimable += other.granted
    short = [name for name in needed if needed[name] > coming[name]]
    if not any(allocation.granted[name] for name in short) or not needed.fits_in(coming + reclaimable):
        return None
    covered = needed.fits_in(coming + allocation.granted)
    if existing:
        existing.covered = covered
        return existing
    if covered or not partial:
        return Reservation(ask, node, now, covered)
    if len(partial) < PARTIAL_RESERVATIONS and now - partial[-1].since >= PARTIAL_SPACING:
        return Reservation(ask, node, now)
    return None
