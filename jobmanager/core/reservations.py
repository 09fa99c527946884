"""Holds room for asks that smaller ones would otherwise pass for ever."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from itertools import islice
from typing import Final

from jobmanager.core.allocator import quota_shortage
from jobmanager.core.books import Books
from jobmanager.core.containers import Tally
from jobmanager.core.objects import Ask, Reservation
from jobmanager.core.pools import SEATS, Account, Node, Pool
from jobmanager.core.waiting import Lane
from slotyard.resources import Resources

DELAY: Final = 2.0
"""Seconds that an ask waits before room is held for it."""
PATIENCE: Final = 3600.0
"""Seconds after which gathered room is let go once, in case what it waits for never ends. It then doubles."""
_ASKS_PER_LANE: Final = 8
_WORK: Final = 30_000
_RECALL_DISCOUNT: Final = 0.9


def reclaimable(pool: Pool, ask: Ask) -> Tally:
    """What other applications hold in slots that can be expected to pass a task boundary."""
    total = Tally()
    for each in pool.allocations:
        owner = each.application
        is_slot = owner.submission.job and not each.ask.terms.gang
        if (
            is_slot
            and owner is not ask.application
            and not each.releasing
            and (each.reused or each.ask.pending)
        ):
            total.add(each.granted)
    return total


def is_fillable(holds: Iterable[tuple[Pool, Resources]], ask: Ask) -> bool:
    for pool, need in holds:
        if short := [name for name, amount in need.items() if pool.coming(name) < amount]:
            slots = reclaimable(pool, ask)
            if any(pool.coming(name) + slots[name] < need[name] for name in short):
                return False
    return True


class Gathering:
    """One pass over the lanes, in the order in which they are served.

    An ask gathers only where it could be passed over, and never what a lane ahead of it is waiting for.
    So equal asks keep to the order of priorities and shares, which a reservation would override.
    """

    def __init__(self, books: Books) -> None:
        self.work = 0
        self._books = books
        self._now = books.outlet.now
        self._wanted: defaultdict[Pool, set[str]] = defaultdict(set)

    def review(self, lanes: list[Lane]) -> None:
        books = self._books
        lapsed = [self._check(reservation) for reservation in list(books.reservations)]
        if any(lapsed):
            return
        fronts = [list(islice(books.waiting.asks_in(lane), _ASKS_PER_LANE)) for lane in lanes[:_WORK]]
        while fronts and not any(map(self._is_due, fronts[-1])):
            fronts.pop()
        for asks in fronts:
            for ask in asks:
                if self.work > _WORK or (ask.promised < ask.pending and not self._gather_for(ask)):
                    break

    def _is_due(self, ask: Ask) -> bool:
        return self._now - ask.since >= DELAY or bool(ask.terms.shape.node)

    def _check(self, reservation: Reservation) -> bool:
        """Drops a reservation that can no longer be filled, and says whether it has lapsed."""
        ask, holds = reservation.ask, reservation.holds
        self.work += len(holds)
        shortage = quota_shortage(ask, reservation)
        if reservation.promise:
            useless = any(pool.coming(name) < 0 for pool, need in holds.items() for name in need)
        else:
            useless = not all(pool.could_hold(need) for pool, need in holds.items())
        lapsed = not reservation.promise and self._now - reservation.since >= PATIENCE * 2**ask.lapses
        ask.lapses += lapsed
        if useless or lapsed or (shortage and (shortage.name == SEATS or shortage.account not in holds)):
            self._books.unreserve(reservation)
        elif not reservation.promise:
            reservation.fillable = is_fillable(holds.items(), ask)
        return lapsed

    def _gather_for(self, ask: Ask) -> bool:
        """False if the ask holds nothing, and then nobody behind it may hold what it waits for."""
        held, shortage = ask.gathering, quota_shortage(ask, ask.gathering)
        if shortage and shortage.name == SEATS:
            return False
        if shortage:
            return bool(held) or self._gather_quota(ask, shortage.account)
        nodes = [node for node in self._books.nodes.able(ask.terms.shape) if node.schedulable]
        self.work += sum(1 + len(node.allocations) for node in nodes)
        seats = self._choose(ask, nodes) if self._is_due(ask) else {}
        if seats and not (held and held.nodes == seats):
            accounts = tuple(pool for pool in (held.holds if held else ()) if isinstance(pool, Account))
            self._hold(ask, seats, accounts)
        elif not (held and held.nodes):
            for node in nodes:
                self._wanted[node].update(_short(node, ask.terms.shape.resources))
        return bool(ask.gathering)

    def _gather_quota(self, ask: Ask, account: Account) -> bool:
        """A job waits its turn for quota too. It holds no node meanwhile, which other queues could use."""
        need = ask.need
        if not account.could_hold(need):
            return False
        if ask.application.submission.job and self._is_due(ask) and self._may_hold(account, ask, need):
            self.work += len(account.allocations)
            if ask.members > 1 or _could_be_passed(account, need):
                self._hold(ask, {}, (account,))
                return True
        self._wanted[account].update(_short(account, need))
        return False

    def _hold(self, ask: Ask, seats: dict[Node, int], accounts: tuple[Account, ...]) -> None:
        since = ask.gathering.since if ask.gathering else self._now
        others = (node.gathering for node in seats)
        for displaced in dict.fromkeys([ask.gathering, *others]):
            if displaced:
                self._books.unreserve(displaced)
        reservation = self._books.gather(ask, seats, accounts)
        reservation.since, reservation.fillable = since, is_fillable(reservation.holds.items(), ask)

    def _may_hold(self, pool: Pool, ask: Ask, need: Resources) -> bool:
        if other := pool.gathering:
            # An ask that only one node will do for displaces one that has a choice.
            pinned = isinstance(pool, Node) and bool(ask.terms.shape.node) and not other.ask.terms.shape.node
            return other.ask is ask or pinned
        return pool not in self._wanted or self._wanted[pool].isdisjoint(
            need if ask.members > 1 else _short(pool, need)
        )

    def _choose(self, ask: Ask, nodes: list[Node]) -> dict[Node, int]:
        """The seats that are nearest to being free. Those already held win a tie."""
        need, held = ask.terms.shape.resources, ask.gathering.nodes if ask.gathering else {}
        nodes = [node for node in nodes if self._may_hold(node, ask, need)]
        if ask.members == 1 and not held and not any(_could_be_passed(node, need) for node in nodes):
            return {}
        slots = {node: reclaimable(node, ask) for node in nodes}

        def seat(node: Node, number: int) -> tuple[float, bool, str, Node]:
            shortfall = sum(
                min(1, max(0, number - (node.coming(name) + _RECALL_DISCOUNT * slots[node][name]) / amount))
                for name, amount in need.items()
            )
            return shortfall, number > held.get(node, 0), node.id, node

        options, seats = [seat(node, 1) for node in nodes], Counter[Node]()
        heapify(options)
        for _ in range(ask.members):
            if not options:
                return {}
            node = heappop(options)[-1]
            seats[node] += 1
            if not ask.terms.one_per_node and seats[node] < node.seats_when_empty(need):
                heappush(options, seat(node, seats[node] + 1))
        return dict(seats)


def _short(pool: Pool, need: Resources) -> list[str]:
    return [name for name, amount in need.items() if pool.free(name) - pool.promised[name] < amount]


def _could_be_passed(pool: Pool, need: Resources) -> bool:
    """Whether what the pool lacks is there, or will come free, in smaller pieces than `need`."""
    return any(
        pool.free(name) > pool.promised[name]
        or any(0 < each.granted[name] < need[name] for each in pool.allocations)
        for name in _short(pool, need)
    )
