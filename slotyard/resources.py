"""Exact amounts of CPUs, memory and named resources."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, Mapping
from typing import Final

from slotyard.sizes import format_size

VCORE: Final = "vcore"
"""Thousandths of a CPU."""
MEMORY: Final = "memory"
"""Bytes."""


class Resources(Mapping[str, int]):
    """An immutable vector of integers by resource name. A missing name is zero."""

    __slots__ = ("_amounts", "_hash")

    def __init__(self, amounts: Mapping[str, int] | None = None) -> None:
        self._amounts = {name: amount for name, amount in (amounts or {}).items() if amount}
        self._hash = 0

    def __getitem__(self, name: str) -> int:
        return self._amounts.get(name, 0)

    def __contains__(self, name: object) -> bool:
        return name in self._amounts

    def __iter__(self) -> Iterator[str]:
        return iter(self._amounts)

    def __len__(self) -> int:
        return len(self._amounts)

    def items(self) -> ItemsView[str, int]:
        # The inherited view goes through __getitem__, which the scheduler's inner loops cannot afford.
        return self._amounts.items()

    def __hash__(self) -> int:
        self._hash = self._hash or hash(frozenset(self._amounts.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resources) and self._amounts == other._amounts

    def __repr__(self) -> str:
        return f"Resources({self._amounts})"

    def __str__(self) -> str:
        return ", ".join(describe(name, amount) for name, amount in self._amounts.items()) or "nothing"

    def __add__(self, other: Resources) -> Resources:
        return self._plus(other, 1)

    def __sub__(self, other: Resources) -> Resources:
        return self._plus(other, -1)

    def __mul__(self, factor: int) -> Resources:
        return Resources({name: amount * factor for name, amount in self._amounts.items()})

    def _plus(self, other: Resources, sign: int) -> Resources:
        total = dict(self._amounts)
        for name, amount in other._amounts.items():
            total[name] = total.get(name, 0) + sign * amount
        return Resources(total)

    def fits_in(self, room: Resources) -> bool:
        return all(amount <= room[name] for name, amount in self._amounts.items())

    def share_of(self, total: Resources) -> float:
        """The dominant share: the largest fraction of any one resource."""
        return max((amount / total[name] for name, amount in self._amounts.items() if total[name]), default=0)


def describe(name: str, amount: int) -> str:
    """An amount in words, such as "0.5 CPUs"."""
    if name == VCORE:
        return "1 CPU" if amount == 1000 else f"{amount / 1000:.10g} CPUs"
    if name == MEMORY:
        return f"{format_size(amount)} of memory"
    return f"{amount} {name}"


def as_json(resources: Resources) -> dict[str, float]:
    """The resources object that users see."""
    whole, thousandths = divmod(resources[VCORE], 1000)
    named = {name: amount for name, amount in resources.items() if name not in (VCORE, MEMORY)}
    return {
        "cpus": resources[VCORE] / 1000 if thousandths else whole,
        "memory": resources[MEMORY],
        "gpus": 0,
    } | named
