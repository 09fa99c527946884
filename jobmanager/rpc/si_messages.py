"""Translates the scheduler interface's messages to the core's terms, and back."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Final, TypeAlias

from jobmanager.core.config import DEFAULT_PARTITION
from jobmanager.core.decisions import Cause
from jobmanager.core.devices import is_gpu
from jobmanager.core.gpu_quotas import in_thousandths
from jobmanager.core.names import printable, quoted
from jobmanager.core.objects import Allocation, ApplicationId, Shape, Submission, Terms
from jobmanager.core.partition import Partition
from jobmanager.core.placement import Applicant
from jobmanager.core.rmproxy import RMProxy
from jobmanager.rpc.specs import check_identity
from slotyard import limits
from slotyard.digits import number_in
from slotyard.errors import InvalidRequest
from slotyard.placement import ANYWHERE, TAG, placement_from
from slotyard.resources import GPU_NAMES, GPU_TYPE, Resources
from slotyard.wire.checks import check_name
from slotyard.wire.v1 import si_pb2 as pb

Termination: TypeAlias = "pb.TerminationType.ValueType"

TERMINATIONS: Final = {
    Cause.PREEMPTED: pb.PREEMPTED_BY_SCHEDULER,
    Cause.TIMEOUT: pb.TIMEOUT,
    Cause.PLACEHOLDER_REPLACED: pb.PLACEHOLDER_REPLACED,
}
ALLOCATIONS_PER_ASK: Final = 100_000
TEXT_LENGTH: Final = 512
"""More than a name may have, because shims join several of Kubernetes' names into one key."""
RESOURCE_TYPES: Final = 256
TAG_CHARACTERS: Final = limits.MIB

_PLACEHOLDER_SECONDS: Final = 900
_REQUIRE: Final = "slotyard/require/"
_MULTIPLIER: Final = "application.resource.multiplier"
_CACHED_BYTES: Final = 512


def clipped(text: str) -> str:
    """For a rejection, which must fit in a response and must not seem to be about a legal id."""
    return text[: TEXT_LENGTH + 1]


def check_text(what: str, text: str) -> None:
    if len(text) > TEXT_LENGTH:
        raise InvalidRequest(f"{what} has {len(text):,} characters, and the limit is {TEXT_LENGTH}")
    if not text.isprintable():
        raise InvalidRequest(f"{what} holds a character that cannot be printed: {quoted(text)}")


def check_id(what: str, text: str) -> None:
    if not text:
        raise InvalidRequest(f"{what} is empty")
    check_text(what, text)


def find_partition(rm: RMProxy, rm_id: str, name: str) -> Partition | None:
    """Another cluster's are out of reach."""
    full_name = name if name.startswith("[") else f"[{rm_id}]{name.lower() or DEFAULT_PARTITION}"
    partition = rm.partitions.get(full_name)
    return partition if partition and partition.cluster == rm_id else None


def partition_named(rm: RMProxy, rm_id: str, name: str) -> Partition:
    if partition := find_partition(rm, rm_id, name):
        return partition
    names = ", ".join(each.config.name for each in rm.partitions.values() if each.cluster == rm_id)
    raise InvalidRequest(f"cluster {rm_id} has no partition {quoted(name)}; it has {printable(names)}")


def tags_from(what: str, tags: Mapping[str, str]) -> dict[str, str]:
    copy = dict(tags)
    if (size := sum(len(name) + len(value) for name, value in copy.items())) > TAG_CHARACTERS:
        raise InvalidRequest(f"the {what} have {size:,} characters, and the limit is {TAG_CHARACTERS:,}")
    return copy


def resources_from(message: pb.Resource) -> Resources:
    # Most asks repeat a few shapes, and walking a map of messages costs several times what this does.
    data = message.SerializeToString()
    return _decode_resources(data) if len(data) <= _CACHED_BYTES else _read_resources(message)


@lru_cache(maxsize=4096)
def _decode_resources(data: bytes) -> Resources:
    return _read_resources(pb.Resource.FromString(data))


def _read_resources(message: pb.Resource) -> Resources:
    quantities = message.resources
    if len(quantities) > RESOURCE_TYPES:
        raise InvalidRequest(f"{len(quantities):,} resources are named, and the limit is {RESOURCE_TYPES}")
    amounts = {name: quantities[name].value for name in sorted(quantities)}
    for name, amount in amounts.items():
        check_id("a resource's name", name)
        if amount < 0:
            raise InvalidRequest(f"the amount of {name} is negative")
    return Resources(amounts)


def submission_from(message: pb.AddApplicationRequest, own_cluster: bool, at: float) -> Submission:
    check_id("applicationID", message.applicationID)
    check_id("ugi.user", message.ugi.user)
    check_name("queueName", message.queueName)
    check_identity(message.ugi.user, message.ugi.groups)
    if own_cluster and re.fullmatch(r"job-\d+", message.applicationID):
        raise InvalidRequest(f"the id {message.applicationID} has the form that is kept for jobs")
    tags = tags_from("tags", message.tags)
    timeout = max(0, message.executionTimeoutMilliSeconds) / 1000 or _PLACEHOLDER_SECONDS
    created = number_in(tags.get("yunikorn.apache.org/creationTime", ""))
    age = 0 if created is None else max(0, at - created)
    total = resources_from(message.placeholderAsk)
    return Submission(
        ApplicationId(message.applicationID),
        Applicant(message.ugi.user, tuple(message.ugi.groups), message.queueName, tags),
        at,
        placeholder_ask=Resources(in_thousandths(total)) if own_cluster else total,
        placeholder_timeout=max(0, timeout - age),
        hard=message.gangSchedulingStyle == "Hard",
        multiplier=_multiplier_from(tags.get(_MULTIPLIER, "")),
    )


def on_taskmanagers(terms: Terms) -> Terms:
    if terms.shape.placement is not ANYWHERE or not terms.evictable:
        raise InvalidRequest(f"{TAG} and slotyard/evictable are only for a shim with nodes of its own")
    if any(name.startswith(GPU_TYPE) for name in terms.shape.resources):
        raise InvalidRequest(f"a resource's name must not start with {GPU_TYPE}")
    return terms._replace(
        shape=terms.shape._replace(resources=Resources(in_thousandths(terms.shape.resources)))
    )


def is_multiplied(tags: Mapping[str, str]) -> bool:
    return tags.get("slotyard/multiplied") == "true"


def _multiplier_from(text: str) -> float:
    with suppress(ValueError):
        if not text or 1 <= float(text) <= limits.MULTIPLIER:
            return float(text or 0)
    raise InvalidRequest(
        f"{_MULTIPLIER} is {quoted(text)}, and must be a number from 1 to {limits.MULTIPLIER}"
    )


def terms_from(
    message: pb.AllocationAsk | pb.Allocation, resource: pb.Resource, tag_map: Mapping[str, str]
) -> Terms:
    resources = resources_from(resource)
    if not resources:
        raise InvalidRequest("it is for no resources at all; give one of them an amount above 0")
    priority, group = message.priority.priorityValue, message.taskGroupName
    if not (tag_map or group):
        return Terms(Shape(resources), priority)
    tags = tags_from("tags", tag_map)
    labels = frozenset((tag.removeprefix(_REQUIRE), tags[tag]) for tag in tags if tag.startswith(_REQUIRE))
    node = tags.get("yunikorn.apache.org/requiredNode", "")
    check_text("taskGroupName", group)
    check_text("the required node", node)
    for label, value in labels:
        check_text("a required label", f"{label}={value}")
    return Terms(
        Shape(resources, labels, node, placement_from(tags[TAG]) if TAG in tags else ANYWHERE),
        priority,
        preempts=tags.get("slotyard/allow-preempt-other") != "false",
        preemptible=tags.get("slotyard/allow-preempt-self") != "false",
        originator=tags.get("slotyard/originator") == "true",
        task_group=group,
        placeholder=bool(group) and message.placeholder,
        evictable=tags.get("slotyard/evictable") != "false",
    )


def add_allocation(response: pb.AllocationResponse, allocation: Allocation, uuid: str) -> None:
    ask = allocation.ask
    message = response.new.add(
        allocationKey=ask.key,
        UUID=uuid,
        nodeID=allocation.node.id,
        applicationID=ask.application.id,
        partitionName=ask.application.partition,
        queueName=ask.application.queue.path,
        taskGroupName=ask.terms.task_group,
        placeholder=ask.terms.placeholder,
    )
    quantities = message.resourcePerAlloc.resources
    for name, amount in allocation.in_force.items():
        if allocation.devices and is_gpu(name):
            quantities[GPU_NAMES[0]].value = len(allocation.devices)
        else:
            quantities[name].value = amount
