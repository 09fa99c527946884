"""A queue, and the arithmetic on one: shares, priorities and guarantees."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Final

from jobmanager.core.config import Amounts, Policies, QueueConfig, Template
from jobmanager.core.containers import Highest, Tally
from jobmanager.core.pools import Account
from slotyard.resources import Resources

_LOWEST: Final = -(2**31)
_HIGHEST: Final = 2**31 - 1


class Queue(Account):
    __slots__ = (
        "bases",
        "below",
        "children",
        "config",
        "draining",
        "dynamic",
        "guaranteed",
        "lineage",
        "over_max_since",
        "parent",
        "pending",
        "policies",
        "priority",
        "serial",
        "sub_accounts",
    )

    def __init__(self, config: QueueConfig, parent: Queue | None, serial: int) -> None:
        super().__init__(f"{parent.path}.{config.name}" if parent else config.name)
        self.parent = parent
        self.serial = serial
        self.lineage: tuple[Queue, ...] = (self, *parent.lineage) if parent else (self,)
        """Itself, and then its ancestors up to the root."""
        self.children: dict[str, Queue] = {}
        self.sub_accounts: dict[str, Account] = {}
        """Those of the users and groups that have a limit here and an application below."""
        self.dynamic = self.draining = False
        self.pending = Tally()
        self.below = Highest()
        """The priorities of its waiting applications or children."""
        self.priority: int | None = None
        """What it shows to its parent. None with nothing pending."""
        self.over_max_since: float | None = None
        self.configure(config)

    def configure(self, config: QueueConfig) -> None:
        """Call for a parent before its children."""
        self.config = config
        self.policies: Policies = config.policies
        self.set_limit(config.quota.max)
        self.max_seats = config.quota.max_applications
        self.guaranteed: Amounts = config.quota.guaranteed
        self.refresh_bases()

    def refresh_bases(self) -> None:
        maxima = {name: amount for queue in reversed(self.lineage) for name, amount in queue.limit.items()}
        self.bases: Amounts = {**maxima, **self.guaranteed}
        """What its share of each resource is measured against, where not against the cluster."""

    @property
    def is_leaf(self) -> bool:
        return not self.config.is_parent

    @property
    def template(self) -> Template:
        return next((each.config.template for each in self.lineage if each.config.template), Template())

    @property
    def multiplier(self) -> float:
        return self.policies.multiplier or (self.parent.multiplier if self.parent else 1)

    def admits(self, user: str, groups: tuple[str, ...]) -> bool:
        return any(
            each.config.submit_acl.admits(user, groups) or each.config.admin_acl.admits(user, groups)
            for each in self.lineage
        )

    def subtree(self) -> Iterator[Queue]:
        """Itself and all below it, each before its children."""
        yield self
        for child in self.children.values():
            yield from child.subtree()

    def shares(self, used: Mapping[str, int], capacity: Mapping[str, int]) -> list[float]:
        bases = self.bases
        return [
            amount / base if (base := bases[name] if name in bases else capacity.get(name)) else 1
            for name, amount in used.items()
        ]

    def share(self, used: Mapping[str, int], capacity: Mapping[str, int]) -> float:
        """The largest of `shares`."""
        bases, largest = self.bases, 0.0
        for name, amount in used.items():
            base = bases[name] if name in bases else capacity.get(name)
            if (share := amount / base if base else 1) > largest:
                largest = share
        return largest

    def shown_priority(self, priority: int) -> int:
        """What a priority from below counts as among this queue's siblings."""
        policies = self.policies
        raised = policies.priority_offset + (0 if policies.priority_fence else priority)
        return max(_LOWEST, min(raised, _HIGHEST))

    def committed(self, name: str) -> int:
        """What it will hold once every release and promise has been carried out."""
        return self.allocated[name] - self.releasing[name] + self.promised[name]

    def common_ancestor(self, other: Queue) -> Queue:
        return next(queue for queue in self.lineage if queue in other.lineage)

    def below_ancestor(self, ancestor: Queue) -> tuple[Queue, ...]:
        """Its lineage, up to but not including the ancestor."""
        return self.lineage[: -len(ancestor.lineage)]

    def priority_at(self, ancestor: Queue, priority: int) -> int:
        for queue in self.below_ancestor(ancestor):
            priority = queue.shown_priority(priority)
        return priority

    def guarantee_left(self, ancestor: Queue) -> dict[str, int]:
        """What a leaf is still owed by those with which it shares nothing below the ancestor."""
        left: dict[str, int] = {}
        for queue in self.below_ancestor(ancestor):
            for name, amount in queue.guaranteed.items():
                if queue is self or name not in self.guaranteed:
                    left[name] = min(amount - queue.committed(name), left.get(name, amount))
        return left

    def is_entitled(self, need: Resources, ancestor: Queue) -> bool:
        left = self.guarantee_left(ancestor)
        guaranteed = [name for name in need if name in left]
        return bool(guaranteed) and all(need[name] <= left[name] for name in guaranteed)

    def guarantors(self, held: Resources, ancestor: Queue) -> dict[str, Queue]:
        """For each resource of an allocation, the nearest queue below the ancestor that guarantees it."""
        lineage = reversed(self.below_ancestor(ancestor))
        return {name: queue for queue in lineage for name in queue.guaranteed if name in held}

    def surplus(self, name: str) -> int:
        return self.allocated[name] - self.releasing[name] - self.guaranteed.get(name, 0)
