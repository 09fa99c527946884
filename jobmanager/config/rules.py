"""Reads a partition's placement rules, and checks the queues that they name against its tree."""

import re
import warnings
from typing import Final

from jobmanager.config.queues import TreeReader
from jobmanager.config.sections import Keys, Section
from jobmanager.core import names, patterns
from jobmanager.core.config import RECOVERY_QUEUE, ROOT, Filter, Rule
from jobmanager.core.names import quoted
from jobmanager.core.placement import DYNAMIC_DEPTH, is_full_path
from slotyard.yaml_nodes import Items, Pairs, Scalar, suggest

_RULE: Final[Keys] = {"name": Scalar, "create": Scalar, "value": Scalar, "parent": Pairs, "filter": Pairs}
_FILTER: Final[Keys] = {"type": Scalar, "users": Items, "groups": Items}
_KINDS: Final = ["provided", "user", "tag", "fixed"]
_PATTERN_LENGTH: Final = 1024

_Chain = list[tuple[Section, Rule]]
"""A rule after its parents, the outermost first."""


def read_rules(partition: Section, suffix: str, tree: TreeReader) -> tuple[Rule, ...]:
    rules = []
    for number, node in enumerate(partition.items("placementrules"), 1):
        chain = _read_chain(Section(node, _RULE, f"placement rule {number}{suffix}", partition.report))
        if not tree.in_doubt and not any(section.in_doubt() for section, _ in chain):
            _check_fixed_start(chain, tree.is_parent)
        rules.append(chain[-1][1])
    return tuple(rules)


def _read_chain(section: Section) -> _Chain:
    chain = _read_chain(section.section("parent", _RULE)) if section.has("parent") else []
    kind, value = section.choice("name", _KINDS, any_case=True), section.text("value")
    if not kind and not section.in_doubt("name"):
        section.refuse("name", f"is missing\nwrite one of: {', '.join(_KINDS)}")
    if kind in ("tag", "fixed") and not value and not section.in_doubt("value"):
        example = "a tag, as in value: namespace" if kind == "tag" else "a queue, as in value: root.default"
        section.refuse("value", f"is missing\na {kind} rule names {example}")
    elif kind == "fixed" and value:
        _check_fixed_value(section, value)
    elif kind in ("provided", "user") and value:
        section.warn("value", f"has no effect in a {kind} rule\nremove it, or use a fixed or tag rule")
    value = value.lower() if kind in ("tag", "fixed") else ""
    screen = _read_filter(section.section("filter", _FILTER))
    return [
        *chain,
        (section, Rule(kind, section.flag("create"), value, chain[-1][1] if chain else None, screen)),
    ]


def _check_fixed_value(section: Section, value: str) -> None:
    if not all(names.QUEUE_NAME.fullmatch(level) for level in value.split(".")):
        section.refuse("value", f"is {quoted(value)}, which cannot name a queue\n{names.QUEUE_NAME_RULE}")
    elif is_full_path("fixed", value) and section.has("parent"):
        section.refuse(
            "value",
            "is a full path, so the rule cannot have a parent\nremove the parent, or the leading root",
        )


def _check_fixed_start(chain: _Chain, is_parent: dict[str, bool]) -> None:
    """The part of a path that is the same for every application must be able to hold it."""
    path, (last_section, last) = ROOT, chain[-1]
    for section, rule in chain:
        if rule.name != "fixed":
            return
        path = rule.value if is_full_path("fixed", rule.value) else f"{path}.{rule.value}"
        start, nearest = f"names queue {names.printable(path)}", path
        if path.count(".") >= DYNAMIC_DEPTH and path not in is_parent:
            section.refuse(
                "value", f"passes the limit of {DYNAMIC_DEPTH} levels\nname a queue nearer the root"
            )
            return
        while nearest not in is_parent:
            nearest = nearest.rpartition(".")[0]
        if f"{path}.".startswith(f"{RECOVERY_QUEUE}."):
            section.refuse("value", f"{start}, which is kept for recovered applications\nname another")
        elif not is_parent[nearest] and (nearest != path or section is not last_section):
            section.refuse("value", f"puts queues below {nearest}, which is a leaf\ngive it parent: true")
        elif nearest == path and is_parent[path] and section is last_section:
            section.refuse("value", f"{start}, which is a parent\nwork runs only in leaves, so name one")
        elif nearest != path and not (rule.create and last.create):
            known = [name.removeprefix(f"{ROOT}.") for name in is_parent if name != ROOT][:1000]
            hint = suggest(path.removeprefix(f"{ROOT}."), known).replace('mean "', f'mean "{ROOT}.')
            # Another rule may create a missing parent, which this one then creates queues in.
            complain = section.warn if last.create else section.refuse
            complain("value", f"{start}, which does not exist{hint}\nadd the queue, or create: true")
        if section.in_doubt("value"):
            return


def _read_filter(section: Section) -> Filter:
    deny = section.choice("type", ["allow", "deny"], any_case=True) == "deny"
    users = _read_entries(section, "user", names.USER_NAME)
    groups = _read_entries(section, "group", names.GROUP_NAME)
    if deny and not users and not groups and not section.in_doubt():
        section.warn("type", "is deny with no users or groups, which shuts out everyone\nlist those to deny")
    return Filter(deny, users, groups)


def _read_entries(section: Section, kind: str, legal: re.Pattern[str]) -> tuple[str, ...]:
    key = f"{kind}s"
    entries = tuple(word.text for word in section.words(key))
    if names.is_pattern(entries):
        if fault := _fault_in_pattern(entries[0]):
            hint = 'for everyone, write ".*"' if entries[0] == "*" else 'write one like "^ml-.*$", or names'
            section.refuse(key, f"has {quoted(entries[0])}, which {fault}\n{hint}")
        return entries
    for entry in entries:
        if legal.fullmatch(entry):
            continue
        complaint = f"{quoted(entry)}, which is not a {kind}'s name"
        if len(entries) == 1:
            section.refuse(key, f"has {complaint}\nto match it anyway, write it between ^ and $")
        else:
            section.warn(key, f"skips {complaint}\na regular expression must be its list's only entry")
    return entries


def _fault_in_pattern(text: str) -> str:
    if len(text) > _PATTERN_LENGTH:
        return f"passes the limit of {_PATTERN_LENGTH:,} characters"
    try:
        with warnings.catch_warnings():
            # Python warns of syntax that it reads otherwise than its writer is likely to mean.
            warnings.simplefilter("error", FutureWarning)
            patterns.compiled(text)
    except patterns.Unsupported as error:
        return str(error)
    except (re.error, FutureWarning, OverflowError, RecursionError, ValueError) as error:
        return f"is not a regular expression: {names.printable(str(error))}"
    return ""
