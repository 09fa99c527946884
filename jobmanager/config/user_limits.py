"""Reads the limits on users and groups, and checks them against their queue and the limits above it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from jobmanager.config.quantities import Written, in_words, read_amounts
from jobmanager.config.quotas import WrittenQuota
from jobmanager.config.sections import Keys, Section
from jobmanager.core import names
from jobmanager.core.config import EVERYONE, Limit
from slotyard.yaml_nodes import Items, Pairs, Scalar

_LIMIT: Final[Keys] = {
    "users": Items,
    "groups": Items,
    "maxresources": Pairs,
    "maxapplications": Scalar,
    "limit": Scalar,
}
_LEGAL: Final = {"user": names.USER_NAME, "group": names.GROUP_NAME}


@dataclass(frozen=True, slots=True)
class WrittenLimit:
    section: Section
    limit: Limit
    max: Written


LimitsAbove = Mapping[tuple[str, str], tuple[WrittenLimit, ...]]
"""By "user" or "group" and name, the nearest first."""


def read_limits(owner: Section) -> list[WrittenLimit]:
    seen: dict[str, dict[str, int]] = {"user": {}, "group": {}}
    found = [
        _read_limit(Section(node, _LIMIT, f"limit {number} of {owner.owner}", owner.report), seen)
        for number, node in enumerate(owner.items("limits"), 1)
    ]
    if list(seen["group"]) == [EVERYONE] and not any(each.section.in_doubt("groups") for each in found):
        owner.report.error(
            seen["group"][EVERYONE],
            f'the limits of {owner.owner} have group "*" and no named group\n'
            'name a group before it, or use users: ["*"] to limit each user',
        )
    return found


def check_limits(own: Sequence[WrittenLimit], quota: WrittenQuota, above: LimitsAbove) -> LimitsAbove:
    """Returns the limits that bind those of the queue's children."""
    below = dict(above) if own else {}
    for written in own:
        _check_within_queue(written, quota)
        for kind, listed in (("user", written.limit.users), ("group", written.limit.groups)):
            for name in listed:
                for outer in above.get((kind, name)) or above.get((kind, EVERYONE), ()):
                    if not _check_within_outer(written, outer, f"{kind} {names.quoted(name)}"):
                        break
                below[kind, name] = (written, *above.get((kind, name), ()))
    return below or above


def _read_limit(section: Section, seen: Mapping[str, dict[str, int]]) -> WrittenLimit:
    users, groups = _read_names(section, "user", seen["user"]), _read_names(section, "group", seen["group"])
    most, count = read_amounts(section, "maxresources"), section.count("maxapplications")
    if not any(section.items(key) or section.in_doubt(key) for key in ("users", "groups")):
        section.report.error(
            section.line, f'{section.owner} applies to nobody\nadd users or groups, as in users: ["*"]'
        )
    if most.amounts and not any(most.amounts.values()) and not most.in_doubt:
        section.refuse("maxresources", "is all zeros\ngive some resource an amount above 0")
    elif not (most.amounts or count or most.in_doubt or section.in_doubt("maxapplications")):
        section.refuse("maxapplications", "or its maxresources must be set, above 0\nadd one, or remove it")
    return WrittenLimit(section, Limit(users, groups, most.amounts, count), most)


def _read_names(section: Section, kind: str, seen: dict[str, int]) -> tuple[str, ...]:
    found = []
    for word in section.words(f"{kind}s"):
        name, start = word.text, f"{section.at(f'{kind}s')} has {names.quoted(word.text)}"
        if name != EVERYONE and not _LEGAL[kind].fullmatch(name):
            others = "_ - . : # / @" if kind == "user" else "_ - . :"
            complaint = (
                f", which is not a {kind}'s name\nwrite a letter or _, then letters, digits and {others}"
            )
        elif name in seen:
            complaint = f", who already has a limit here (line {seen[name]})\nmerge the two"
        elif EVERYONE in seen:
            complaint = f' after "*" (line {seen[EVERYONE]})\nmove "*" to the end'
        else:
            complaint = ""
            found.append(name)
        if complaint:
            section.report.error(word.line, start + complaint)
        seen.setdefault(name, word.line)
    return tuple(found)


def _check_within_queue(written: WrittenLimit, quota: WrittenQuota) -> None:
    section, most = written.section, quota.max.amounts
    for name, amount in written.limit.max.items():
        if amount > most.get(name, amount):
            section.report.error(
                written.max.lines[name],
                f"{section.at('maxresources')} is {in_words(name, amount)}, above the queue's maximum of "
                f"{in_words(name, most[name])}\nlower it, or raise the queue's resources.max",
            )
    if 0 < quota.max_applications < written.limit.max_applications:
        section.refuse(
            "maxapplications",
            f"is {written.limit.max_applications}, above the queue's {quota.max_applications}\n"
            f"set it to {quota.max_applications} or less",
        )


def _check_within_outer(written: WrittenLimit, outer: WrittenLimit, who: str) -> bool:
    section, report = written.section, written.section.report
    errors, source = report.errors, f"{outer.section.owner} (line {outer.section.line}) allows {who}"
    for name, amount in written.limit.max.items():
        if amount > outer.limit.max.get(name, amount) and not outer.section.in_doubt("maxresources"):
            report.error(
                written.max.lines[name],
                f"{section.at('maxresources')} is {in_words(name, amount)}, but {source} only "
                f"{in_words(name, outer.limit.max[name])}\nlower this limit, or raise that one",
            )
    count, most = written.limit.max_applications, outer.limit.max_applications
    if most and not 0 < count <= most and not section.in_doubt("maxapplications"):
        found = f"is {count}" if count else "sets no limit"
        section.refuse("maxapplications", f"{found}, but {source} only {most}\nset it to {most} or less")
    return report.errors == errors
