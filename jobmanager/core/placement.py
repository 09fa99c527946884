"""Chooses an application's queue by the placement rules, or says why no rule gives it one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import groupby, islice
from typing import Final, Protocol

from jobmanager.core import names, patterns
from jobmanager.core.config import DEFAULT_QUEUE, RECOVERY_QUEUE, ROOT, Filter, Rule
from jobmanager.core.names import quoted

FORCE_TAG: Final = "application.create.force"
DYNAMIC_DEPTH: Final = 32
"""Levels in the path of a queue that a rule creates, the root included."""

_WITHOUT_RULES: Final = (Rule("provided"),)
_LISTED: Final = 5
_COMPARED: Final = 1000
"""A suggestion looks at no more queues than this, so that a rejection stays cheap."""


@dataclass(frozen=True, slots=True)
class Applicant:
    user: str
    groups: tuple[str, ...] = ()
    queue: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)


class Placeable(Protocol):
    @property
    def is_leaf(self) -> bool: ...

    @property
    def draining(self) -> bool: ...

    def admits(self, user: str, groups: tuple[str, ...]) -> bool:
        """Whether the submit or admin ACL of this queue, or of any above it, lets the user in."""


@dataclass(frozen=True, slots=True)
class Rejection:
    reason: str


@dataclass(frozen=True, slots=True)
class _Miss:
    """Why a rule gives no queue."""

    cause: str
    final: bool = False
    """No later rule is tried."""
    missing: str = ""
    """The path that does not exist. Similar ones are looked for only if every rule misses."""


def place(
    applicant: Applicant, rules: Sequence[Rule], queues: Mapping[str, Placeable], fall_back: bool = True
) -> str | Rejection:
    """The full path of a leaf, which may not exist yet. `queues` is keyed by full path, in lower case."""
    misses: list[tuple[str, _Miss]] = []
    for number, rule in enumerate(rules or _WITHOUT_RULES, 1):
        found = _try(rule, applicant, queues)
        if isinstance(found, str):
            return found
        misses.append((f"rule {number} ({rule.name}): " if len(rules) > 1 else "", found))
        if found.final:
            return _reject(misses, applicant, queues)
    if _tag(applicant, FORCE_TAG).lower() == "true":
        return RECOVERY_QUEUE
    if fall_back and DEFAULT_QUEUE in queues:
        obstacle = _obstacle(DEFAULT_QUEUE, applicant, queues)
        if obstacle is None:
            return DEFAULT_QUEUE
        if all(miss != obstacle for _, miss in misses):
            misses.append(("", obstacle))
    elif fall_back:
        misses.append(("", _Miss(f"there is no {DEFAULT_QUEUE} to fall back on")))
    return _reject(misses, applicant, queues)


def why_passed_over(applicant: Applicant, rules: Sequence[Rule], queues: Mapping[str, Placeable]) -> str:
    """What kept an applicant from the queue that it named, if a rule tried that."""
    for rule in rules if applicant.queue else ():
        if isinstance(found := _try(rule, applicant, queues), str):
            break
        if rule.name == "provided":
            return found.cause + _suggestion(found.missing, queues)
    return ""


def is_full_path(rule: str, name: str) -> bool:
    """Whether what a rule yields is a path from the root, so that its parent rule is skipped."""
    name = name.lower()
    return rule != "user" and (name.startswith(f"{ROOT}.") or (rule == "fixed" and name == ROOT))


def _try(rule: Rule, applicant: Applicant, queues: Mapping[str, Placeable]) -> str | _Miss:
    found = _follow(rule, applicant, queues)
    return (_obstacle(found, applicant, queues) or found) if isinstance(found, str) else found


def _follow(rule: Rule, applicant: Applicant, queues: Mapping[str, Placeable]) -> str | _Miss:
    if not _passes(rule.filter, applicant):
        return _Miss(f"the rule's filter leaves out {_who(applicant)}")
    name = _name_given_by(rule, applicant)
    if not name:
        lacking = {"tag": f"tag {quoted(rule.value)}", "user": "user"}.get(rule.name, "queue")
        return _Miss(f"no {lacking} was given")
    full = is_full_path(rule.name, name)
    levels = name.split(".") if full or rule.name == "fixed" else [name.replace(".", "_dot_")]
    if not all(names.QUEUE_NAME.fullmatch(level) for level in levels):
        return _Miss(f"{quoted(name)} cannot name a queue: {names.QUEUE_NAME_RULE}", final=True)
    path = ".".join(levels).lower()
    if not full:
        above = _follow(rule.parent, applicant, queues) if rule.parent else ROOT
        if isinstance(above, _Miss):
            return above
        if above in queues and queues[above].is_leaf:
            return _below_a_leaf(f"{above}.{path}", above)
        path = f"{above}.{path}"
    if f"{path}.".startswith(f"{RECOVERY_QUEUE}."):
        return _Miss(f"queue {RECOVERY_QUEUE} is only for recovered applications")
    if path not in queues:
        if path.count(".") >= DYNAMIC_DEPTH:
            return _Miss(f"queue {quoted(path)} passes the limit of {DYNAMIC_DEPTH} levels", final=True)
        if not rule.create:
            return _Miss(f"there is no queue {path}", missing=path)
    return path


def _name_given_by(rule: Rule, applicant: Applicant) -> str:
    if rule.name == "tag":
        return _tag(applicant, rule.value)
    return {"provided": applicant.queue, "user": applicant.user, "fixed": rule.value}[rule.name]


def _tag(applicant: Applicant, key: str) -> str:
    key = key.lower()
    return next((value for name, value in applicant.tags.items() if name.lower() == key), "")


def _passes(screen: Filter, applicant: Applicant) -> bool:
    hit = (
        not (screen.users or screen.groups)
        or _matches(screen.users, (applicant.user,), names.USER_NAME)
        or _matches(screen.groups, applicant.groups, names.GROUP_NAME)
    )
    return hit != screen.deny


def _matches(entries: tuple[str, ...], candidates: tuple[str, ...], legal: re.Pattern[str]) -> bool:
    if names.is_pattern(entries):
        return any(patterns.search(entries[0], each) for each in candidates)
    return any(each in entries and legal.fullmatch(each) for each in candidates)


def _obstacle(path: str, applicant: Applicant, queues: Mapping[str, Placeable]) -> _Miss | None:
    nearest = path
    while nearest not in queues and nearest != ROOT:
        nearest = nearest.rpartition(".")[0]
    queue, is_new = queues[nearest], nearest != path
    if not is_new and not queue.is_leaf:
        leaves = _listing(name for name in _leaves(queues) if name.startswith(f"{path}."))
        return _Miss(f"queue {path} is a parent, and work runs only in leaves: it has {leaves or 'none'}")
    if not queue.admits(applicant.user, applicant.groups):
        who = _who(applicant)
        action = f"create queue {path} under {nearest}" if is_new else f"submit to queue {path}"
        return _Miss(f"{who} may not {action}: no submitacl or adminacl there or above admits them")
    if queue.draining:
        return _Miss(f"queue {nearest} has left queues.yaml and is draining", final=is_new)
    return _below_a_leaf(path, nearest) if is_new and queue.is_leaf else None


def _who(applicant: Applicant) -> str:
    groups = _listing(map(names.printable, applicant.groups))
    return f"user {quoted(applicant.user)}" + f" (groups: {groups})" * bool(groups)


def _below_a_leaf(path: str, leaf: str) -> _Miss:
    return _Miss(f"there can be no queue {path}, because {leaf} is a leaf", final=True)


def _likewise(more: int) -> str:
    return "" if not more else ", and so for the next rule" if more == 1 else f", and so for the next {more}"


def _reject(
    misses: Sequence[tuple[str, _Miss]], applicant: Applicant, queues: Mapping[str, Placeable]
) -> Rejection:
    alike = [list(run) for _, run in groupby(misses, lambda each: each[1].cause)]
    causes = "; ".join(
        label + miss.cause + _suggestion(miss.missing, queues) + _likewise(len(rest))
        for (label, miss), *rest in alike
    )
    usable = _listing(
        name for name in _leaves(queues) if queues[name].admits(applicant.user, applicant.groups)
    )
    if usable:
        return Rejection(f"{causes}\nqueues open to this user: {usable}")
    way_out = "an admin can add one in queues.yaml, or correct the user's groups"
    return Rejection(f"{causes}\nno queue is open to this user; {way_out}")


def _suggestion(missing: str, queues: Mapping[str, Placeable]) -> str:
    if not missing:
        return ""
    # "root." is left out of the comparison, since it would make all short names look alike.
    wanted = missing.removeprefix(f"{ROOT}.").replace("_dot_", ".")
    known = [name.removeprefix(f"{ROOT}.") for name in islice(queues, _COMPARED) if name != ROOT]
    found = [name for name in known if f".{name}".endswith(f".{wanted}")]
    found = found or get_close_matches(wanted[:200], known, 1, cutoff=0.5 if len(wanted) < 4 else 0.7)
    return f' (did you mean "{ROOT}.{found[0]}"?)' if found else ""


def _leaves(queues: Mapping[str, Placeable]) -> Iterator[str]:
    for name, queue in queues.items():
        if queue.is_leaf and not queue.draining and name != RECOVERY_QUEUE:
            yield name


def _listing(words: Iterator[str]) -> str:
    first = list(islice(words, _LISTED + 1))
    return ", ".join(first[:_LISTED]) + (" and more" if len(first) > _LISTED else "")
