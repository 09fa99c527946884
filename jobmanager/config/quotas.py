"""Reads a queue's guarantee, maximum and application count, and checks them up and down the tree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final

from jobmanager.config.quantities import Written, in_words, read_amounts
from jobmanager.config.sections import Keys, Section
from jobmanager.core.config import Amounts, Quota
from slotyard.yaml_nodes import Pairs

_RESOURCES: Final[Keys] = {"guaranteed": Pairs, "max": Pairs}


@dataclass(frozen=True, slots=True)
class Ceiling:
    """The tightest maximum of one resource so far, and the queue that sets it."""

    amount: int
    queue: str
    line: int


@dataclass(frozen=True, slots=True)
class WrittenQuota:
    section: Section
    guaranteed: Written
    max: Written
    max_applications: int

    def quota(self) -> Quota:
        return Quota(self.guaranteed.amounts, self.max.amounts, self.max_applications)


def read_quota(section: Section, is_root: bool = False) -> WrittenQuota:
    """Of a queue or a child template."""
    resources = section.section("resources", _RESOURCES)
    count = section.count("maxapplications")
    if is_root:
        if resources.has("guaranteed") or resources.has("max"):
            section.refuse(
                "resources",
                "cannot be set: the root has what the nodes offer\nset them on the queues below it",
            )
        return WrittenQuota(section, Written(), Written(), count)
    guaranteed, most = read_amounts(resources, "guaranteed"), read_amounts(resources, "max")
    if most.amounts and not any(most.amounts.values()) and not most.in_doubt:
        resources.warn(
            "max", "is all zeros, which counts as no maximum\nto ban a resource, also give another a maximum"
        )
    return WrittenQuota(section, _unless_all_zero(guaranteed), _unless_all_zero(most), count)


def beyond_own_maximum(own: WrittenQuota) -> list[tuple[int, str]]:
    """A line and a message for each guarantee that the maximum beside it forbids."""
    return [
        (
            own.guaranteed.lines[name],
            f"{own.section.at('resources')} guarantees {in_words(name, amount)}, above its own maximum of "
            f"{in_words(name, own.max.amounts[name])}\nlower the guarantee, or raise the maximum",
        )
        for name, amount in own.guaranteed.amounts.items()
        if amount > own.max.amounts.get(name, amount)
    ]


def tighten(ceilings: Mapping[str, Ceiling], own: WrittenQuota, path: str) -> dict[str, Ceiling]:
    """The ceilings that hold below this queue. Its maximum must be within those above it."""
    below = dict(ceilings)
    for name, amount in own.max.amounts.items():
        above = ceilings.get(name)
        if above is None or amount <= above.amount:
            below[name] = Ceiling(amount, path, own.max.lines[name])
        else:
            own.section.report.error(
                own.max.lines[name],
                f"{own.section.at('resources.max')} is {in_words(name, amount)}, above the "
                f"{in_words(name, above.amount)} of {above.queue} (line {above.line})\n"
                f"lower it, or raise the maximum of {above.queue}",
            )
    return below


def check_applications(own: WrittenQuota, parent: WrittenQuota) -> None:
    most, section = parent.max_applications, own.section
    if most and not section.in_doubt("maxapplications") and not 0 < own.max_applications <= most:
        found = f"is {own.max_applications}" if own.max_applications else "sets no limit"
        section.refuse(
            "maxapplications", f"{found}, but {parent.section.owner} allows {most}\nset it to {most} or less"
        )


def promised(own: WrittenQuota, children: Sequence[Amounts], ceilings: Mapping[str, Ceiling]) -> Amounts:
    """What the queue's parent must cover. An amount reported here is left out, to be reported once."""
    report, guaranteed = own.section.report, own.guaranteed
    total: dict[str, int] = {}
    for child in children:
        for name, amount in child.items():
            total[name] = total.get(name, 0) + amount
    for name, amount in list(total.items()):
        if amount > guaranteed.amounts.get(name, amount):
            line, bound = (
                guaranteed.lines[name],
                f"its guarantee of {in_words(name, guaranteed.amounts[name])}",
            )
        elif (ceiling := ceilings.get(name)) and amount > ceiling.amount:
            line = own.max.lines.get(name, own.section.line)
            bound = f"the maximum of {in_words(name, ceiling.amount)} in {ceiling.queue}"
        else:
            continue
        report.error(
            line,
            f"the queues below {own.section.owner} are guaranteed {in_words(name, amount)} in all, above "
            f"{bound}\nlower their resources.guaranteed, or raise that amount",
        )
        del total[name]
    if not guaranteed.amounts:
        return total
    most = own.max.amounts
    return {name: amount for name, amount in guaranteed.amounts.items() if amount <= most.get(name, amount)}


def _unless_all_zero(written: Written) -> Written:
    return written if any(written.amounts.values()) else replace(written, amounts={})
