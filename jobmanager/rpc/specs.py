"""Turns a JobSpec into the plan that the scheduler works from."""

import os
from collections.abc import Sequence
from typing import Final, overload

from jobmanager.execution.plan import JobLabel, JobPlan, VertexPlan
from jobmanager.execution.subtask_set import SubtaskSet
from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.indexes import Indexes
from slotyard.resources import VCORE, Resources
from slotyard.wire.checks import check_name, check_spec, indexes_of
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import (
    duration,
    range_to_wire,
    readable,
    resources_from_wire,
    resources_to_wire,
    seconds_of,
    unescape,
)

_SHOWN_COMMAND_CHARACTERS: Final = 4096


class _Entries(Sequence[bytes]):
    """Decodes an entry when its task is deployed, so that a million stay in their compact wire form."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, at: int) -> bytes: ...
    @overload
    def __getitem__(self, at: slice) -> list[bytes]: ...
    def __getitem__(self, at: int | slice) -> bytes | list[bytes]:
        return (
            list(map(unescape, self._entries[at])) if isinstance(at, slice) else unescape(self._entries[at])
        )


def check_identity(user: str, groups: Sequence[str]) -> None:
    check_name("user", user)
    if len(groups) > limits.GROUPS:
        raise InvalidRequest(f"the user has {len(groups):,} groups, and the limit is {limits.GROUPS:,}")
    for group in groups:
        check_name("a group", group)


def plan_new(spec: pb.JobSpec, user: str, retry_of: int = 0, groups: Sequence[str] = ()) -> JobPlan:
    check_identity(user, groups)
    check_spec(spec)
    vertex = spec.vertices[0]
    command, surroundings = _shown_command(vertex.command.argv), vertex.surroundings
    directory = readable(surroundings.directory or vertex.calls.directory)
    label = JobLabel(
        name=spec.name or (os.path.basename(command[0])[: limits.NAME_LENGTH] if command else "executor"),
        user=user,
        command=command,
        resources=dict(_resources(vertex)),
        code="frozen" if surroundings.upload else "live" if directory else "none",
        directory=directory,
        retry_of=retry_of,
        groups=tuple(groups),
        priority=spec.priority,
        parallelism=vertex.throttle,
        time_limit=seconds_of(vertex.ending.time_limit),
        memory_max=vertex.memory_max,
        gpu_type=vertex.gpu_type,
        multiplier=spec.multiplier,
        gang=vertex.gang.size,
    )
    return _plan(spec, label)


def plan_stored(spec: bytes, label: JobLabel) -> JobPlan:
    """A spec from the journal is not checked again, so that a stricter release still runs it."""
    return _plan(pb.JobSpec.FromString(spec), label)


def spec_for_retry(
    stored: bytes, label: JobLabel, finished: Sequence[int], request: pb.RetryJobRequest
) -> pb.JobSpec:
    """The same job, with only the tasks that did not finish, under their own indexes. A gang runs whole."""
    spec = pb.JobSpec.FromString(stored)
    spec.key = ""
    vertex = spec.vertices[0]
    if vertex.HasField("array"):
        indexes, entries = indexes_of(vertex), vertex.array.entries
        left = SubtaskSet(len(indexes), without=finished)
        array = pb.Array(
            ranges=map(range_to_wire, Indexes.of(indexes[subtask] for subtask in left).ranges),
            entries=[entries[subtask] for subtask in left] if entries else (),
            task_count=vertex.array.task_count or len(indexes),
        )
        vertex.array.CopyFrom(array)
    vertex.surroundings.append_output = True
    vertex.resources.CopyFrom(resources_to_wire(Resources(label.resources)))
    vertex.throttle = label.parallelism
    if label.time_limit:
        vertex.ending.time_limit.CopyFrom(duration(label.time_limit))
    if request.HasField("memory"):
        vertex.resources.memory = request.memory
    if not 0 < vertex.resources.memory < vertex.memory_max:
        vertex.memory_max = 0
    if request.HasField("time_limit"):
        vertex.ending.time_limit.CopyFrom(request.time_limit)
    return spec


def _plan(spec: pb.JobSpec, label: JobLabel) -> JobPlan:
    vertex = spec.vertices[0]
    indexes = None if vertex.HasField("calls") else indexes_of(vertex)
    plan = VertexPlan(
        name=vertex.name or "main",
        resources=Resources(label.resources),
        indexes=indexes,
        entries=_Entries(vertex.array.entries),
        require=frozenset(vertex.require.items()),
        one_per_node=vertex.gang.one_per_node,
        throttle=label.parallelism,
        retries=vertex.ending.retries,
        no_requeue=vertex.ending.no_requeue,
        idle_timeout=seconds_of(vertex.calls.idle_timeout),
        descriptor=_descriptor(vertex, indexes),
    )
    return JobPlan(label, plan, spec.max_fails if spec.HasField("max_fails") else None, spec.queue)


def _descriptor(vertex: pb.Vertex, indexes: Indexes | None) -> bytes:
    shared = pb.Vertex(ending=vertex.ending, surroundings=vertex.surroundings, memory_max=vertex.memory_max)
    if indexes is None:
        shared.calls.CopyFrom(vertex.calls)
    else:
        shared.command.CopyFrom(vertex.command)
        if vertex.HasField("array") or vertex.gang.size:
            shared.array.task_count = vertex.array.task_count or len(indexes)
    return shared.SerializeToString()


def _resources(vertex: pb.Vertex) -> Resources:
    asked = resources_from_wire(vertex.resources)
    return Resources({VCORE: asked[VCORE] or 1000, **asked})


def _shown_command(argv: Sequence[str]) -> list[str]:
    shown: list[str] = []
    left = _SHOWN_COMMAND_CHARACTERS
    for argument in map(readable, argv):
        if len(argument) > left:
            return [*shown, argument[: max(left, 0)] + "…"]
        shown.append(argument)
        left -= len(argument) + 1
    return shown
