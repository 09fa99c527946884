"""Chooses what to preempt so that one grant of an ask fits: the fewest and least cherished allocations."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Final

from jobmanager.core.books import Books
from jobmanager.core.containers import Tally
from jobmanager.core.objects import Allocation, Ask
from jobmanager.core.pools import Node, Pool
from jobmanager.core.queues import Queue

SOON: Final = 5.0
"""A slot whose tasks take fewer seconds than this is recalled first, and has this long to come back."""
_NODES_COMPARED: Final = 64

_Deficits = dict[tuple[Pool, str], int]


@dataclass(slots=True)
class Plan:
    victims: dict[Allocation, None] = field(default_factory=dict)
    seats: Counter[Node] = field(default_factory=Counter)
    freed: Counter[tuple[Pool, str]] = field(default_factory=Counter)


def frees_soon(allocation: Allocation, books: Books) -> bool:
    if allocation in books.idle_since:
        return True
    return allocation.pace < SOON and books.outlet.now - allocation.last_boundary < SOON


def falls_with(allocation: Allocation) -> list[Allocation]:
    """A gang goes whole."""
    ask = allocation.ask
    return (
        [each for each in ask.allocations.values() if not each.releasing] if ask.terms.gang else [allocation]
    )


class Search:
    """Plans grants for the asks of one lane and priority, among the allocations below `fence`."""

    def __init__(self, books: Books, ask: Ask, fence: Queue) -> None:
        self._books = books
        self._ask = ask
        self._leaf = ask.application.queue
        self._need = ask.terms.shape.resources
        self._ancestors: dict[Queue, Queue] = {}
        self._entitled: dict[Queue, bool] = {}
        self._plan = Plan()
        self._candidates = sorted(self._find_candidates(fence), key=self._reluctance)
        able = dict.fromkeys(node for node in books.nodes.able(ask.terms.shape) if node.schedulable)
        self._on_node: defaultdict[Node, list[Allocation]] = defaultdict(list)
        for allocation in self._candidates:
            if allocation.node in able:
                self._on_node[allocation.node].append(allocation)
        self._roomy = [node for node in able if not self._node_deficits(node)]
        self.work = len(fence.allocations) + len(able)

    def plan(self, ask: Ask) -> Plan | None:
        self._ask, self._plan, self._entitled = ask, Plan(), {}
        for member in range(1, self._ask.members + 1):
            best = min(self._options(member), key=lambda option: option[0], default=None)
            if best is None:
                return None
            _, node, victims = best
            self._plan.seats[node] += 1
            self._plan.victims.update(dict.fromkeys(victims))
            self._plan.freed.update(_freed_by(victims))
        return self._plan

    def _find_candidates(self, fence: Queue) -> Iterator[Allocation]:
        for leaf in fence.subtree():
            if not leaf.is_leaf or leaf is self._leaf or leaf.policies.preemption_disabled:
                continue
            ancestor = self._ancestors[leaf] = self._leaf.common_ancestor(leaf)
            rank = self._leaf.priority_at(ancestor, self._ask.terms.priority)
            for each in leaf.allocations:
                terms = each.ask.terms
                if each.releasing or terms.shape.node or not any(name in each.granted for name in self._need):
                    continue
                if leaf.priority_at(ancestor, terms.priority) <= rank and self._may_take(each, Counter()):
                    yield each

    def _reluctance(self, allocation: Allocation) -> tuple[bool, bool, bool, int]:
        terms = allocation.ask.terms
        return (
            not frees_soon(allocation, self._books),
            not terms.preemptible,
            terms.originator,
            -allocation.id,
        )

    def _options(self, member: int) -> Iterator[tuple[tuple[int, ...], Node, list[Allocation]]]:
        """For some nodes, the cost of seating the next member there, and the victims that it takes."""
        quota: _Deficits = {}
        for account in self._ask.application.accounts:
            quota |= self._deficits(account, member) if account.limit else {}
        seen: set[Node] = set()
        compared = 0
        for node in chain(self._roomy, (each.node for each in self._candidates if not each.releasing)):
            if node in seen or (self._ask.terms.one_per_node and node in self._plan.seats):
                continue
            seen.add(node)
            self.work += 1
            deficits = self._node_deficits(node)
            if (deficits and node not in self._on_node) or not node.could_run(self._ask.terms.shape):
                continue
            choices = self._choices(node, deficits, quota)
            for victims in choices:
                yield self._cost(victims), node, victims
            compared += bool(choices)
            # Nodes come in the order of their best candidate, so none further on does it with less.
            if compared >= _NODES_COMPARED or any(self._cost(each) <= (0, 0, 0, 1, 1) for each in choices):
                return
            if not deficits and not choices:
                return

    def _choices(self, node: Node, deficits: _Deficits, quota: _Deficits) -> list[list[Allocation]]:
        """The victims if the newest go first, and if the largest do."""
        if not node.schedulable:
            return []
        here, anywhere = self._on_node[node] if deficits else [], self._candidates if quota else []
        newest = self._take(chain(here, anywhere), deficits | quota)
        if newest is not None and len(newest) <= 1:
            return [newest]

        def by_size(each: Allocation) -> tuple[object, ...]:
            covers = sum(min(1, each.granted[name] / amount) for name, amount in self._need.items())
            return *self._reluctance(each)[:3], -covers / each.ask.members

        self.work += len(here) + len(anywhere)
        largest = self._take(
            chain(sorted(here, key=by_size), sorted(anywhere, key=by_size)), deficits | quota
        )
        return [victims for victims in (newest, largest) if victims is not None]

    def _take(self, order: Iterable[Allocation], deficits: _Deficits) -> list[Allocation] | None:
        units: list[list[Allocation]] = []
        taken: set[Allocation] = set()
        freed: Counter[tuple[Pool, str]] = Counter()
        left = list(deficits)
        for each in order if left else ():
            if each.releasing or each in taken or each in self._plan.victims:
                continue
            helps = any(each.granted[name] and each in pool.allocations for pool, name in left)
            if helps and self._may_take(each, freed):
                units.append(falls_with(each))
                taken.update(units[-1])
                freed.update(_freed_by(units[-1]))
                if not (left := [key for key in left if freed[key] < deficits[key]]):
                    break
        if left:
            return None
        # A large victim may have made an earlier one needless.
        for unit in units[-2::-1]:
            without = freed - _freed_by(unit)
            if all(without[key] >= amount for key, amount in deficits.items()):
                units.remove(unit)
                freed = without
        return [each for unit in units for each in unit]

    def _may_take(self, allocation: Allocation, freed: Counter[tuple[Pool, str]]) -> bool:
        """Only a queue that stays within its guarantee takes, and only one that is still over it gives."""
        leaf = allocation.application.queue
        ancestor = self._ancestors[leaf]
        if not self._is_entitled(ancestor):
            return False
        guarantors = leaf.guarantors(allocation.granted, ancestor)
        return not guarantors or any(
            queue.surplus(name) > freed[queue, name] + self._plan.freed[queue, name]
            for name, queue in guarantors.items()
        )

    def _is_entitled(self, ancestor: Queue) -> bool:
        if ancestor not in self._entitled:
            self._entitled[ancestor] = self._leaf.is_entitled(self._ask.need, ancestor)
        return self._entitled[ancestor]

    def _cost(self, victims: list[Allocation]) -> tuple[int, ...]:
        """One allocation far larger than the guarantee can use counts as worse than several small ones."""
        stopped = [each for each in victims if not frees_soon(each, self._books)]
        total, left = Tally(), self._leaf.guarantee_left(self._books.root)
        for each in stopped:
            total.add(each.granted)
        return (
            sum(not each.ask.terms.preemptible for each in stopped),
            sum(each.ask.terms.originator for each in stopped),
            any(total[name] > max(left[name], self._ask.need[name]) for name in left if name in self._need),
            len(stopped),
            len(victims),
        )

    def _node_deficits(self, node: Node) -> _Deficits:
        return self._deficits(node, self._plan.seats[node] + 1)

    def _deficits(self, pool: Pool, members: int) -> _Deficits:
        # Room that is being gathered yields to a guarantee, and to nothing else.
        gathering = pool.gathering
        if gathering and (
            gathering.ask is self._ask
            or self._is_entitled(self._leaf.common_ancestor(gathering.ask.application.queue))
        ):
            gathering = None
        deficits = {}
        for name, amount in self._need.items():
            room = pool.coming(name) + self._plan.freed[pool, name]
            if (deficit := amount * members - room + (gathering.holds[pool][name] if gathering else 0)) > 0:
                deficits[pool, name] = deficit
        return deficits


def _freed_by(victims: list[Allocation]) -> Counter[tuple[Pool, str]]:
    freed: Counter[tuple[Pool, str]] = Counter()
    for victim in victims:
        for name, amount in victim.granted.items():
            for pool in victim.pools:
                freed[pool, name] += amount
    return freed
