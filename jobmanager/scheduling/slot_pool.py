"""A job's slots of one kind: asks for them, knows which have room, and gives them back."""

from collections.abc import Iterator, Set
from math import inf
from typing import Final

from jobmanager.core.objects import Allocation, Grant
from jobmanager.execution.plan import VertexPlan
from jobmanager.scheduling.events import Now
from jobmanager.scheduling.gateway import FreeSlot, Gateway
from jobmanager.scheduling.holdings import Holdings
from jobmanager.scheduling.records import SlotDropped, SlotHeld, decode, encode
from jobmanager.scheduling.slot import Slot, SlotState
from jobmanager.scheduling.slot_source import SlotSource
from slotyard import limits

QUEUE_SECONDS: Final = 0.12
"""The work queued in a slot: enough to hide a round trip, and little enough that a recall is quick."""
LONGEST_TURN: Final = 0.1
"""The most that one task delays those queued behind it, since its node returns them when it proves slow."""


class SlotPool:
    def __init__(self, number: int, vertex: VertexPlan, holdings: Holdings, source: SlotSource) -> None:
        self.number = number
        """Names it in the journal."""
        self.slots: dict[int, Slot] = {}
        """All that are not FREE."""
        self.depth_limit = 1 if vertex.no_requeue else limits.QUEUE_AHEAD
        self.limit = vertex.label.throttle
        """The most slots that it may use. 0: any number."""
        self.recallable = True
        """Whether others may have a slot that is idle."""
        self._large: dict[Slot, None] = {}
        """Each serves only tasks that have outgrown the usual memory, and is in none of the counts below."""
        self._large_wanted = 0
        self._releasing = 0
        self.user = holdings.user
        self._job = holdings.job
        self._runs_calls = vertex.indexes is None
        self._context = holdings.context
        self._holdings = holdings
        holdings.pools.update(dict.fromkeys(source.asks, self))
        self.source = source
        self._avoided: Set[str] = frozenset()
        self._pending = 0
        self._task_seconds: float | None = None
        self._idle_since: dict[Slot, float] = {}
        self._with_room: dict[Slot, None] = {}
        self._at_boundary: dict[Slot, None] = {}

    @property
    def has_idle(self) -> bool:
        return bool(self._idle_since)

    @property
    def in_use(self) -> int:
        """Slots that could not take a waiting task, now or as soon as they are in the journal."""
        return len(self.slots) - len(self._large) - len(self._idle_since) - self._pending

    @property
    def surplus(self) -> bool:
        return 0 < self.limit < len(self.slots)

    def declare(self, count: int) -> None:
        """Says how many slots the job could use, those that it holds included."""
        if self._holdings.held:
            count = 0
        elif self.limit:
            count = max(0, min(count, self.limit - max(self._large_wanted, len(self._large))))
        if at_once := self.source.declare(count):
            self.accept(*at_once)

    def declare_large(self, waiting: int) -> None:
        """Call before `declare`. Under a limit, the usual slots make way."""
        wanted = waiting + sum(
            bool(slot.executions) or slot.state is SlotState.RELEASING for slot in self._large
        )
        self._large_wanted = wanted = min(wanted, self.limit or wanted)
        usual = len(self.slots) - len(self._large)
        wanted = max(0, min(wanted, self.limit - usual)) if self.limit else wanted
        self.source.declare_large(0 if self._holdings.held else wanted)

    def avoid(self, nodes: Set[str], now: Now) -> None:
        """Its slots on these nodes go back as they empty, and it is granted no more there."""
        if nodes != self._avoided:
            self._avoided = frozenset(nodes)
            self.source.avoid(nodes)
            for slot in [each for each in self.slots.values() if each.node in nodes]:
                self.refile(slot, now)

    def empty_large(self) -> list[Slot]:
        ready = (slot for slot in self._large if slot.state is SlotState.ACTIVE and slot.gateway.connected)
        return [slot for slot in ready if not slot.executions]

    def is_too_late(self, allocation: Allocation) -> bool:
        """Whether a task that started now could outlast its node. The core grants by the same rule."""
        return bool(self.source.duration) and not allocation.node.outlasts(self.source.duration)

    def accept(self, slot_id: int, allocation: Allocation) -> None:
        """Takes a new allocation. Nothing is deployed to it until it is in the journal."""
        gateway = self._context.gateways[allocation.node.id]
        slot = self._add(Slot(slot_id, self._job, self, gateway, allocation, SlotState.PENDING))
        if self.source.is_large(allocation):
            self._large[slot] = None
        else:
            self._pending += 1
        self.record(slot)

        def journalled(now: Now) -> None:
            if slot.state is SlotState.PENDING:
                self.activate(slot, now)

        self._context.journal.after_commit(journalled)

    def record(self, slot: Slot) -> None:
        assert slot.allocation
        self._context.journal.write(
            SlotHeld(slot.id, self._job, self.number, slot.node, True, encode(slot.allocation.grant))
        )

    def recover(self, held: SlotHeld, gateway: Gateway) -> None:
        allocation = (
            self.source.recover(held.allocation, held.node, decode(held.size, Grant))
            if held.charged
            else None
        )
        self._add(Slot(held.allocation, self._job, self, gateway, allocation, SlotState.RECOVERING))
        self._holdings.recovering += 1

    def activate(self, slot: Slot, now: Now) -> None:
        self._leave(slot, SlotState.ACTIVE)
        self.refile(slot, now)

    def tasks_ended(self, slot: Slot, count: int, seconds: float) -> None:
        """Learns how long tasks take, and notes the boundary."""
        mean = seconds / count
        self._task_seconds = mean if self._task_seconds is None else (self._task_seconds + mean) / 2
        slot.proven_depth = min(slot.proven_depth * 4, limits.QUEUE_AHEAD)
        slot.stalled = False
        self._at_boundary[slot] = None

    def offer_back(self, more_to_come: bool, now: Now) -> None:
        """Lets the core recall each slot that has passed a task boundary, and is not about to go anyway."""
        while self._at_boundary:
            slot, _ = self._at_boundary.popitem()
            if slot.state is SlotState.ACTIVE and slot.allocation:
                if more_to_come or slot.executions:
                    self.source.at_boundary(slot.allocation, self._runs_calls and not slot.allocation.reused)
                self.refile(slot, now)

    def refile(self, slot: Slot, now: Now) -> None:
        """Call when a slot's tasks have changed. An empty slot that has been recalled goes back."""
        self._context.wake(self._job)
        self._with_room.pop(slot, None)
        if slot.state is not SlotState.ACTIVE or slot.allocation is None or slot in self._large:
            return
        if slot.executions or not slot.gateway.connected:
            self._unidle(slot)
            if slot.executions and len(slot.executions) <= self._depth(slot) // 2:
                self._with_room[slot] = None
        elif self._must_go(slot.allocation):
            self.release(slot, now)
        elif slot not in self._idle_since:
            self._idle_since[slot] = now.steady
            self.source.set_idle(slot.allocation, self.recallable)
        if self.source.duration and slot in self._idle_since and slot.allocation.not_after < inf:
            self._holdings.expiring[slot] = None

    def idle(self) -> Iterator[Slot]:
        """The latest first, so that others can expire."""
        return reversed(self._idle_since)

    def with_room(self) -> Iterator[tuple[Slot, int]]:
        """Each slot that can take tasks, and how many. The latest idle is first, so others can expire."""
        while self._idle_since:
            slot = next(reversed(self._idle_since))
            self._unidle(slot)
            yield slot, self._depth(slot)
        for slot in list(self._with_room):
            if (room := self._depth(slot) - len(slot.executions)) > 0:
                yield slot, room

    def release_idle(self, longer_than: float, now: Now) -> None:
        for slot in self.empty_large() if self._large else ():
            self.release(slot, now)
        while self._idle_since:
            slot, since = next(iter(self._idle_since.items()))
            if now.steady - since < longer_than:
                break
            self.release(slot, now)

    def release(self, slot: Slot, now: Now) -> None:
        """Gives an empty slot back. It stays charged until its node says that its processes have ended."""
        self._unidle(slot)
        if slot.opened_by is None or slot.allocation is None:
            self.free(slot)
        else:
            self.source.begin_release(slot.allocation)
            slot.transition(SlotState.RELEASING)
            self._releasing += slot not in self._large
            slot.gateway.send(FreeSlot(slot.id), now.steady)

    def free(self, slot: Slot) -> None:
        """Ends the charge for a slot that is gone from its node."""
        self._unidle(slot)
        self._with_room.pop(slot, None)
        self._leave(slot, SlotState.FREE)
        self._large.pop(slot, None)
        if slot.allocation:
            self.source.release(slot.allocation)
        self._context.accountant.slot_freed(slot)
        del (
            self.slots[slot.id],
            self._holdings.slots[slot.id],
            self._context.slots_by_node[slot.node][slot.id],
        )
        held = SlotHeld(slot.id, self._job, self.number, slot.node, charged=False)
        self._context.journal.write(held if slot.unacknowledged else SlotDropped(slot.id))
        self._context.wake(self._job)

    def acknowledge(self, slot: Slot, outcomes: int, now: Now) -> None:
        slot.gateway.acknowledge(outcomes)
        slot.unacknowledged -= 1
        if slot.state is SlotState.FREE and not slot.unacknowledged:
            self._context.journal.write(SlotDropped(slot.id))

    def _add(self, slot: Slot) -> Slot:
        self.slots[slot.id] = self._holdings.slots[slot.id] = slot
        self._context.slots_by_node[slot.node][slot.id] = slot
        self._context.accountant.slot_added(slot)
        self._holdings.on_slot(self.number)
        return slot

    def _leave(self, slot: Slot, state: SlotState) -> None:
        self._holdings.recovering -= slot.state is SlotState.RECOVERING
        if slot not in self._large:
            self._releasing -= slot.state is SlotState.RELEASING
            self._pending -= slot.state is SlotState.PENDING
        slot.transition(state)

    def _unidle(self, slot: Slot) -> None:
        if self._idle_since.pop(slot, None) is not None and slot.allocation:
            self.source.set_idle(slot.allocation, False)
            self._holdings.expiring.pop(slot, None)

    def _must_go(self, allocation: Allocation) -> bool:
        """Whether the slot goes back once it is empty. One that cannot grow is replaced by a larger one."""
        if allocation.releasing or (allocation.growth and self.source.asks) or self.is_too_late(allocation):
            return True
        unwanted = allocation.node.trouble or self._holdings.held or allocation.node.id in self._avoided
        if unwanted and self.source.asks:
            return True
        return 0 < self.limit < len(self.slots) - len(self._large) - self._releasing + self._large_wanted

    def _depth(self, slot: Slot) -> int:
        if (
            slot.stalled
            or self._task_seconds is None
            or slot.allocation is None
            or self._must_go(slot.allocation)
        ):
            return 1
        by_time = int(QUEUE_SECONDS / max(self._task_seconds, 1e-6))
        depth = min(by_time, slot.proven_depth, self.depth_limit)
        if self.source.duration and (node := slot.allocation.node).not_after < inf:
            depth = min(depth, int((node.not_after - node.clock() - self.source.duration) / LONGEST_TURN))
        return max(1, depth)
