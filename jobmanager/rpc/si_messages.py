"""Translates the scheduler interface's messages to the core's terms, and back."""

import re
from collections.abc import Mapping
from typing import Final

from jobmanager.core.config import DEFAULT_PARTITION
from jobmanager.core.decisions import Cause
from jobmanager.core.objects import Allocation, ApplicationId, Shape, Submission, Terms
from jobmanager.core.placement import Applicant
from jobmanager.rpc.specs import check_identity
from slotyard.errors import InvalidRequest
from slotyard.resources import Resources
from slotyard.wire.checks import check_name
from slotyard.wire.v1 import si_pb2 as pb

TERMINATIONS: Final = {
    Cause.PREEMPTED: pb.PREEMPTED_BY_SCHEDULER,
    Cause.TIMEOUT: pb.TIMEOUT,
    Cause.PLACEHOLDER_REPLACED: pb.PLACEHOLDER_REPLACED,
}
_PLACEHOLDER_SECONDS: Final = 900
_REQUIRE: Final = "slotyard/require/"


def partition_name(rm_id: str, name: str) -> str:
    return name if name.startswith("[") else f"[{rm_id}]{name.lower() or DEFAULT_PARTITION}"


def resources_from(message: pb.Resource) -> Resources:
    quantities = message.resources
    amounts = {name: quantities[name].value for name in sorted(quantities)}
    if "" in amounts or min(amounts.values(), default=0) < 0:
        raise InvalidRequest("a resource has no name, or a negative amount")
    return Resources(amounts)


def submission_from(message: pb.AddApplicationRequest, own_cluster: bool, at: float) -> Submission:
    for what, text in (("applicationID", message.applicationID), ("ugi.user", message.ugi.user)):
        if not text:
            raise InvalidRequest(f"{what} is empty")
    check_name("applicationID", message.applicationID)
    check_name("queueName", message.queueName)
    check_identity(message.ugi.user, message.ugi.groups)
    if own_cluster and re.fullmatch(r"job-\d+", message.applicationID):
        raise InvalidRequest(f"the id {message.applicationID} has the form that is kept for jobs")
    tags = dict(message.tags)
    timeout = max(0, message.executionTimeoutMilliSeconds) / 1000 or _PLACEHOLDER_SECONDS
    created = tags.get("yunikorn.apache.org/creationTime", "")
    age = max(0, at - int(created)) if created.isdecimal() and len(created) < 19 else 0
    return Submission(
        ApplicationId(message.applicationID),
        Applicant(message.ugi.user, tuple(message.ugi.groups), message.queueName, tags),
        at,
        placeholder_ask=resources_from(message.placeholderAsk),
        placeholder_timeout=max(0, timeout - age),
        hard=message.gangSchedulingStyle == "Hard",
    )


def terms_from(
    message: pb.AllocationAsk | pb.Allocation, resources: Resources, tags: Mapping[str, str]
) -> Terms:
    if not resources:
        raise InvalidRequest("it is for no resources at all")
    priority, group = message.priority.priorityValue, message.taskGroupName
    placeholder = bool(group) and message.placeholder
    if not tags:
        return Terms(Shape(resources), priority, task_group=group, placeholder=placeholder)
    labels = frozenset((tag.removeprefix(_REQUIRE), tags[tag]) for tag in tags if tag.startswith(_REQUIRE))
    return Terms(
        Shape(resources, labels, tags.get("yunikorn.apache.org/requiredNode", "")),
        priority,
        preempts=tags.get("slotyard/allow-preempt-other") != "false",
        preemptible=tags.get("slotyard/allow-preempt-self") != "false",
        originator=tags.get("slotyard/originator") == "true",
        task_group=group,
        placeholder=placeholder,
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
    for name, amount in allocation.granted.items():
        quantities[name].value = amount


def release_of(
    allocation: Allocation, uuid: str, termination: pb.TerminationType.ValueType, message: str
) -> pb.AllocationRelease:
    return pb.AllocationRelease(
        partitionName=allocation.application.partition,
        applicationID=allocation.application.id,
        UUID=uuid,
        terminationType=termination,
        message=message,
        allocationKey=allocation.ask.key,
    )
