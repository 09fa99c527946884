"""The core's one door. Calls only record what changed; `schedule` makes the decisions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from jobmanager.core import explain, recall
from jobmanager.core.explain import Explanation
from jobmanager.core.nodes import NodeIndex
from jobmanager.core.objects import (
    Allocation,
    AllocationId,
    Application,
    ApplicationId,
    Ask,
    Node,
    Reservation,
    Shape,
)
from jobmanager.core.waiting import WaitingAsks
from slotyard.resources import Resources

DEFAULT_QUEUE: Final = "root.default"
IDLE_AFTER: Final = 0.2
"""Seconds without a task after which a slot goes to anyone who can use it, whatever the shares."""


@dataclass(frozen=True, slots=True)
class Allocated:
    allocation: Allocation


@dataclass(frozen=True, slots=True)
class Recalled:
    """An idle allocation is owed to another application."""

    allocation: Allocation


class RMProxy:
    """One queue, shared between applications by dominant resource share."""

    def __init__(self, last_allocation: int = 0) -> None:
        self._nodes = NodeIndex()
        self._applications: dict[ApplicationId, Application] = {}
        self._waiting = WaitingAsks()
        self._last_allocation = last_allocation
        self._idle_since: dict[Allocation, float] = {}
        self._gained_room: dict[Node, None] = {}
        self._shares_stale = False
        self._next_idle_check = float("-inf")

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self._nodes.by_id

    def add_node(self, node_id: str, capacity: Resources, labels: Mapping[str, str]) -> None:
        """Adds a node, which takes no allocation until it is made schedulable."""
        self._nodes.add(Node(node_id, capacity, labels))
        self._shares_stale = True

    def set_schedulable(self, node_id: str, schedulable: bool) -> None:
        node = self.nodes[node_id]
        node.schedulable = schedulable
        self._nodes.refile(node)
        if schedulable:
            self._gained_room[node] = None
        else:
            for reservation in list(node.reservations):
                self._unreserve(reservation)

    def remove_node(self, node_id: str) -> None:
        """Removes a node, and releases the allocations on it."""
        self.set_schedulable(node_id, False)
        node = self.nodes[node_id]
        for allocation in list(node.allocations.values()):
            self.release(allocation)
        self._nodes.remove(node)
        self._shares_stale = True

    def add_application(self, application_id: ApplicationId, user: str) -> Application:
        application = self._applications[application_id] = Application(application_id, user, DEFAULT_QUEUE)
        return application

    def remove_application(self, application_id: ApplicationId) -> None:
        for ask in self._applications.pop(application_id).asks.values():
            ask.count = 0
            for allocation in list(ask.allocations.values()):
                self.release(allocation)
            self._refile(ask.application)

    def ask(self, application_id: ApplicationId, key: str, shape: Shape, count: int) -> Ask:
        """Sets how many allocations a key wants. The count is absolute, so repeats are harmless."""
        application = self._applications[application_id]
        ask = application.asks.get(key)
        if ask is None:
            ask = application.asks[key] = Ask(application, key, shape)
        was_waiting, ask.count = bool(ask.pending), count
        if was_waiting != bool(ask.pending):
            self._refile(application)
            self._next_idle_check = float("-inf")
        return ask

    def recover(self, ask: Ask, allocation_id: AllocationId, node_id: str, now: float) -> Allocation:
        """Charges an allocation that an earlier JobManager granted."""
        return self._charge(ask, allocation_id, self.nodes[node_id], now)

    def at_boundary(self, allocation: Allocation, now: float) -> bool:
        """Notes that a task has ended in the allocation, and says whether it is now recalled."""
        allocation.reused = True
        return allocation.releasing or self._try_recall(allocation, idle=False, now=now)

    def warmed_up(self, allocation: Allocation, now: float) -> None:
        """Says that the time since the grant was spent on a start that another grant would repeat."""
        earning = min(recall.WORK_PER_WARM_UP * (now - allocation.since), recall.LONGEST_TURN)
        allocation.worth_keeping_until = now + earning

    def set_idle(self, allocation: Allocation, since: float | None) -> None:
        """Says since when the allocation has had no task, or with None that it has one."""
        if since is None:
            self._idle_since.pop(allocation, None)
        else:
            self._idle_since[allocation] = since

    def begin_release(self, allocation: Allocation) -> None:
        """Says that the allocation will be released soon, so that no other is recalled in its place."""
        self._idle_since.pop(allocation, None)
        if not allocation.releasing:
            allocation.releasing = True
            allocation.ask.application.releasing += allocation.granted

    def release(self, allocation: Allocation) -> None:
        """Ends the charge. Releasing twice does nothing."""
        node, application = allocation.node, allocation.ask.application
        if allocation.id not in node.allocations:
            return
        self.begin_release(allocation)
        del node.allocations[allocation.id], allocation.ask.allocations[allocation.id]
        node.allocated -= allocation.granted
        application.allocated -= allocation.granted
        application.releasing -= allocation.granted
        self._nodes.refile(node)
        self._gained_room[node] = None
        self._refile(application)
        self._waiting.send_to_back(allocation.ask)

    def schedule(self, now: float) -> list[Allocated | Recalled]:
        """Places what can be placed. It costs next to nothing when nothing has changed."""
        if not self._waiting:
            self._gained_room.clear()
            return []
        if self._shares_stale:
            self._shares_stale = False
            for waiting in self._waiting.asks():
                self._refile(waiting.application)
        decisions: list[Allocated | Recalled] = []
        while True:
            decisions += self._use_gained_room(now)
            ask = self._waiting.first_open()
            if ask is None:
                return decisions + self._recall_idle(now)
            if node := self._nodes.find(ask.shape):
                decisions.append(self._allocate(ask, node, now))
            else:
                self._waiting.block(ask.shape)

    def why_impossible(self, shape: Shape) -> str | None:
        """Why no registered node could ever run the shape. None if one could, or if there are no nodes."""
        return explain.why_impossible(shape, self.nodes.values()) if self.nodes else None

    def why_waiting(self, ask: Ask) -> Explanation:
        return explain.why_waiting(ask.shape, self.nodes.values())

    def _use_gained_room(self, now: float) -> list[Allocated]:
        decisions = []
        while self._gained_room:
            node, _ = self._gained_room.popitem()
            for reservation in node.reservations:
                if reservation.ask.shape.resources.fits_in(node.room(before=reservation)):
                    decisions.append(self._allocate(reservation.ask, node, now))
                    break
            else:
                self._waiting.reopen_for(node)
        return decisions

    def _recall_idle(self, now: float) -> list[Recalled]:
        if now < self._next_idle_check or not self._waiting:
            return []
        self._next_idle_check = now + IDLE_AFTER
        idle = [allocation for allocation, since in self._idle_since.items() if now - since >= IDLE_AFTER]
        for allocation in idle:
            allocation.reused = True
        return [Recalled(allocation) for allocation in idle if self._try_recall(allocation, True, now)]

    def _try_recall(self, allocation: Allocation, idle: bool, now: float) -> bool:
        if not self._waiting or not allocation.node.schedulable:
            return False
        reservation = recall.find_claim(allocation, self._waiting, self._nodes.capacity, idle, now)
        if reservation is None:
            return False
        if reservation not in reservation.ask.reservations:
            reservation.ask.reservations.append(reservation)
            reservation.node.reservations.append(reservation)
        self.begin_release(allocation)
        if not idle:
            allocation.ask.application.next_turn = now + recall.TURN
        return True

    def _allocate(self, ask: Ask, node: Node, now: float) -> Allocated:
        here = [reservation for reservation in ask.reservations if reservation.node is node]
        partial = [reservation for reservation in ask.reservations if not reservation.covered]
        for reservation in dict.fromkeys(here[:1] + partial):
            self._unreserve(reservation)
        self._last_allocation += 1
        return Allocated(self._charge(ask, AllocationId(self._last_allocation), node, now))

    def _charge(self, ask: Ask, allocation_id: AllocationId, node: Node, now: float) -> Allocation:
        resources = ask.shape.resources
        allocation = Allocation(allocation_id, ask, node, resources, resources, now)
        node.allocations[allocation_id] = ask.allocations[allocation_id] = allocation
        node.allocated += resources
        ask.application.allocated += resources
        self._nodes.refile(node)
        self._refile(ask.application)
        return allocation

    def _refile(self, application: Application) -> None:
        share = application.allocated.share_of(self._nodes.capacity)
        for ask in application.asks.values():
            self._waiting.file(ask, share)
            while ask.reservations and not ask.pending:
                self._unreserve(ask.reservations[-1])

    def _unreserve(self, reservation: Reservation) -> None:
        reservation.ask.reservations.remove(reservation)
        reservation.node.reservations.remove(reservation)
        self._gained_room[reservation.node] = None
