"""Reads a pod's labels and annotations as the standalone back end does, and those of its namespace."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

import msgspec

from shim.kubernetes.constraints import selectors_of, unsupported
from shim.kubernetes.memo import memo
from shim.kubernetes.objects import GangGroup, Metadata, Strings
from shim.kubernetes.presence import presence_of_group
from shim.kubernetes.requests import ONE_POD, bounded_units
from slotyard import limits
from slotyard.digits import number_in
from slotyard.errors import InvalidRequest
from slotyard.manifests import applications
from slotyard.manifests.applications import ALLOW_PREEMPTION, PREFIX, TASK_GROUPS
from slotyard.manifests.fields import Fields, Findings
from slotyard.manifests.model import ApplicationSpec
from slotyard.manifests.quantities import in_core_units, parse_quantity
from slotyard.manifests.requests import read_named
from slotyard.words import check_name, check_word
from slotyard.yaml_nodes import Pairs, Scalar

_READ: Final = frozenset(each.lower() for each in (*applications.LABELS, *applications.ANNOTATIONS))
_FAULTS_SHOWN: Final = 3


@dataclass(frozen=True, slots=True)
class Reading:
    """With faults, it is what is left without the labels and annotations that have them."""

    application: ApplicationSpec
    groups: tuple[GangGroup, ...]
    """Beside the application's task groups, whose tags are still empty."""
    task_group: str
    preemptible: bool | None
    """None leaves it to the priority class."""
    faults: str
    warnings: tuple[str, ...]


def read_pod(pod: Metadata, namespace: Metadata) -> Reading:
    return _read(
        _relevant(pod.labels), _relevant(pod.annotations), pod.namespace, _relevant(namespace.annotations)
    )


def _relevant(texts: Strings) -> Strings:
    return {key: text for key, text in texts.items() if key.startswith(PREFIX) or key.lower() in _READ}


@memo
def _read(labels: Strings, annotations: Strings, namespace: str, of_namespace: Strings) -> Reading:
    """Each label and annotation counts as a line, so that a fault can be traced to it."""
    findings, first = Findings(), len(labels) + 1
    fields = _fields(findings, annotations, first)
    try:
        spec = applications.read_application(_fields(findings, labels, 1), fields, namespace, _group_request)
        member = applications.read_membership(fields, spec)
        preemptible = applications.allows_preemption(fields) if annotations.get(ALLOW_PREEMPTION) else None
        groups = _groups(fields) if spec.task_groups and not findings.errors else ()
    except InvalidRequest as error:
        findings.error(0, f"an annotation cannot be read: {error}")
    if findings.errors:
        lines = {line for line, _ in findings.errors}
        labels, annotations = _without(labels, 1, lines), _without(annotations, first, lines)
        faults = "; ".join(message for _, message in list(findings.errors)[:_FAULTS_SHOWN])
        return replace(_read(labels, annotations, namespace, of_namespace), faults=faults[:800])
    tags, warnings = _namespace_tags(namespace, of_namespace)
    notes = list(findings.notes)[:_FAULTS_SHOWN]
    return Reading(replace(spec, tags=spec.tags | tags), groups, member, preemptible, "", (*notes, *warnings))


def _fields(findings: Findings, texts: Strings, first: int) -> Fields:
    pairs = [
        (Scalar(line, key, "str"), Scalar(line, text, "str"))
        for line, (key, text) in enumerate(texts.items(), first)
    ]
    return Fields(findings, Pairs(first, [*pairs]), "the pod", None, 0)


def _without(texts: Strings, first: int, lines: set[int]) -> Strings:
    """Line 0 stands for all."""
    return {key: texts[key] for line, key in enumerate(texts, first) if lines.isdisjoint((0, line))}


def _group_request(group: Fields) -> tuple[dict[str, int], dict[str, str]]:
    amounts = group.child("minResource")
    units = bounded_units(read_named(amounts, amounts.names())) | ONE_POD
    if max(units.values()) > limits.AMOUNT // limits.GANG:
        group.error("minResource", f"minResource passes the limit of {limits.AMOUNT // limits.GANG:,}")
    return units, {}


def _groups(annotations: Fields) -> tuple[GangGroup, ...]:
    try:
        groups = msgspec.json.decode(annotations.text(TASK_GROUPS).strip(), type=tuple[GangGroup, ...])
        for group in groups:
            selectors_of(group)
            presence_of_group(group, "", {})
            for label in group.labels:
                if label.startswith("@"):
                    raise InvalidRequest(f"{label[:80]!r} is not a label's name")
            if cause := unsupported(group):
                raise InvalidRequest(cause)
    except (msgspec.DecodeError, InvalidRequest) as error:
        annotations.error(TASK_GROUPS, f"in {TASK_GROUPS}: {error}")
        return ()
    return groups


def _namespace_tags(namespace: str, annotations: Strings) -> tuple[Strings, list[str]]:
    tags: Strings = {}
    warnings = []
    older = {each: annotations.get(f"{PREFIX}namespace.max.{each}", "").strip() for each in ("cpu", "memory")}
    sources: list[tuple[str, str, Callable[[str], str]]] = [
        ("namespace.quota", "namespace.resourcequota", _amounts),
        ("namespace.guaranteed", "namespace.resourceguaranteed", _amounts),
        ("namespace.maxApps", "namespace.resourcemaxapps", _count),
        ("parentqueue", "namespace.parentqueue", _queue),
    ]

    def parsed(name: str, parse: Callable[[str], str]) -> str:
        text = annotations.get(PREFIX + name, "").strip()
        try:
            return text and parse(text)
        except InvalidRequest as error:
            warnings.append(f"the annotation {PREFIX}{name} of namespace {namespace} is ignored: {error}")
            return ""

    for name, tag, parse in sources:
        if value := parsed(name, parse):
            tags[tag] = value
    if "namespace.resourcequota" not in tags:
        valid = {each: text for each, text in older.items() if parsed(f"namespace.max.{each}", _above_zero)}
        if valid:
            tags["namespace.resourcequota"] = _resource(valid)
    return tags, warnings


def _amounts(text: str) -> str:
    try:
        quantities = msgspec.json.decode(text, type=dict[str, str | int | float])
    except msgspec.DecodeError as error:
        raise InvalidRequest(f'{error}; write it as {{"cpu": "2", "memory": "4Gi"}}') from None
    return _resource({name: str(each) for name, each in quantities.items()})


def _resource(quantities: Strings) -> str:
    for name in quantities:
        check_word("the resource", name)
    units = in_core_units({name: parse_quantity(text) for name, text in quantities.items()})
    if not any(units.values()):
        raise InvalidRequest("one amount must be above 0")
    amounts = {name: {"value": min(amount, limits.AMOUNT)} for name, amount in units.items()}
    return msgspec.json.encode({"resources": amounts}).decode()


def _above_zero(text: str) -> str:
    if not parse_quantity(text):
        raise InvalidRequest("it must be above 0")
    return text


def _count(text: str) -> str:
    if number_in(text) is None:
        raise InvalidRequest(f"{text[:60]!r} is not a whole number of 0 or more")
    return text


def _queue(text: str) -> str:
    check_name("the queue", text)
    return text
