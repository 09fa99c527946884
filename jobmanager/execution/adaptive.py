"""Fits a streaming job's parallelism to the slots at hand."""

from collections.abc import Sequence
from typing import NamedTuple


class Wish(NamedTuple):
    """The bounds on one vertex's parallelism."""

    lower: int
    upper: int
    group: str = ""
    """Vertices of one group share slots."""


def desired_slots(wishes: Sequence[Wish]) -> int:
    return sum(each.upper for each in _by_group(wishes))


def sufficient_slots(wishes: Sequence[Wish]) -> int:
    return sum(each.lower for each in _by_group(wishes))


def fit(wishes: Sequence[Wish], slots: int) -> list[int] | None:
    """Each vertex's parallelism, or None if the slots are too few. Groups share the spare ones evenly."""
    if (spare := slots - sufficient_slots(wishes)) < 0:
        return None
    groups, given = sorted(_by_group(wishes), key=lambda each: each.upper - each.lower), {}
    for served, (lower, upper, group) in enumerate(groups):
        extra = min(upper - lower, spare // (len(groups) - served))
        given[group], spare = lower + extra, spare - extra
    return [min(each.upper, given[each.group]) for each in wishes]


def _by_group(wishes: Sequence[Wish]) -> list[Wish]:
    groups: dict[str, Wish] = {}
    for lower, upper, group in wishes:
        known = groups.get(group, Wish(0, 0))
        groups[group] = Wish(max(lower, known.lower), max(upper, known.upper), group)
    return list(groups.values())
