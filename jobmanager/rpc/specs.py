"""Turns a JobSpec into the plan that the scheduler works from."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Final, overload

from jobmanager.execution.graph import JobSummary
from jobmanager.execution.plan import JobKind, JobLabel, JobPlan, VertexLabel, VertexPlan
from jobmanager.execution.topology import Edge, Exchange, Pattern
from jobmanager.rpc import dataflow_specs
from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.indexes import Indexes
from slotyard.resources import VCORE, Resources
from slotyard.scheduler_names import strategy_for
from slotyard.wire.checks import check_name, check_spec, indexes_of
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import grace_of, readable, resources_from_wire, seconds_of, unescape

_PATTERNS: Final = {
    pb.Edge.PATTERN_ALL_TO_ALL: Pattern.ALL_TO_ALL,
    pb.Edge.PATTERN_POINTWISE: Pattern.POINTWISE,
    pb.Edge.PATTERN_BROADCAST: Pattern.BROADCAST,
}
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


def plan_new(
    spec: pb.JobSpec, user: str, retried: JobSummary | None = None, groups: Sequence[str] = ()
) -> JobPlan:
    check_identity(user, groups)
    check_spec(spec)
    kind, first = _kind_of(spec), slots_of(spec)[0]
    if kind is JobKind.DATAFLOW:
        dataflow_specs.check(spec)
        shared = _label(first, 0)
        labels = [replace(shared, name=name) for name in dataflow_specs.vertex_names(spec)]
    else:
        room = max(_SHOWN_COMMAND_CHARACTERS // len(spec.vertices), 100)
        labels = [_label(vertex, room) for vertex in spec.vertices]
    directory = readable(first.surroundings.directory or first.calls.directory)
    program = (
        os.path.basename(labels[0].command[0])[: limits.NAME_LENGTH]
        if kind is JobKind.COMMAND
        else kind.value
    )
    label = JobLabel(
        name=spec.name or program,
        user=user,
        kind=kind,
        is_shell=first.command.terminal,
        code="frozen" if first.surroundings.upload else "live" if directory else "none",
        directory=directory,
        retry_of=retried.id if retried else 0,
        first_try=retried.first_try if retried else 0,
        groups=tuple(groups),
        priority=spec.priority,
        multiplier=spec.multiplier,
    )
    return _plan(spec, label, labels)


def plan_stored(spec: bytes, summary: JobSummary) -> JobPlan:
    """A spec from the journal is not checked again, so that a stricter release still runs it."""
    return _plan(pb.JobSpec.FromString(spec), summary.label, [vertex.label for vertex in summary.vertices])


def slots_of(spec: pb.JobSpec) -> Sequence[pb.Vertex]:
    """The messages that describe the job's slots."""
    return [spec.dataflow.slot] if spec.HasField("dataflow") else spec.vertices


def uploads_of(spec: pb.JobSpec) -> set[str]:
    return {*spec.dataflow.blobs, *(vertex.surroundings.upload for vertex in slots_of(spec))} - {""}


def _kind_of(spec: pb.JobSpec) -> JobKind:
    if spec.HasField("dataflow"):
        return JobKind.DATAFLOW
    if len(spec.vertices) > 1:
        return JobKind.STEPS
    return JobKind.EXECUTOR if spec.vertices[0].HasField("calls") else JobKind.COMMAND


def _label(vertex: pb.Vertex, room: int) -> VertexLabel:
    return VertexLabel(
        name=vertex.name or "main",
        resources=_resources(vertex),
        command=tuple(_shown_command(vertex.command.argv, room)),
        throttle=vertex.throttle,
        time_limit=seconds_of(vertex.ending.time_limit),
        memory_max=vertex.memory_max,
        gpu_type=vertex.gpu_type,
        gang=vertex.gang.size,
    )


def _plan(spec: pb.JobSpec, label: JobLabel, labels: Sequence[VertexLabel]) -> JobPlan:
    dataflow = dataflow_specs.plan(spec) if spec.HasField("dataflow") else None
    if dataflow:
        shared = _vertex_plan(spec.dataflow.slot, labels[0])
        most = limits.PARALLELISM if dataflow.streaming else dataflow.bounds.most
        widths = [*(each or most for each in dataflow.parallelism), 1, 1, 1]
        vertices = [
            replace(shared, label=each, indexes=Indexes([range(width)]))
            for each, width in zip(labels, widths, strict=True)
        ]
    else:
        vertices = list(map(_vertex_plan, spec.vertices, labels))
    for number in range(1, len(vertices)):
        vertices[number] = replace(vertices[number], first=vertices[number - 1].subtasks.stop)
    return JobPlan(
        label,
        vertices,
        spec.max_fails if spec.HasField("max_fails") else None,
        spec.queue,
        list(map(_edge, spec.edges)),
        strategy_for(spec.scheduler, spec.strategy),
        dataflow,
        frozenset(spec.after),
        frozenset(spec.after_any),
    )


def _edge(edge: pb.Edge) -> Edge:
    exchange = Exchange.PIPELINED if edge.pipelined else Exchange.BLOCKING
    return Edge(edge.producer, edge.consumer, _PATTERNS[edge.pattern], exchange)


def _vertex_plan(vertex: pb.Vertex, label: VertexLabel) -> VertexPlan:
    indexes = None if vertex.HasField("calls") else indexes_of(vertex)
    return VertexPlan(
        label=label,
        indexes=indexes,
        entries=_Entries(vertex.array.entries),
        require=frozenset(vertex.require.items()),
        one_per_node=vertex.gang.one_per_node,
        retries=vertex.ending.retries,
        no_requeue=vertex.ending.no_requeue,
        idle_timeout=seconds_of(vertex.calls.idle_timeout),
        descriptor=_descriptor(vertex, indexes),
        grace=grace_of(vertex.ending),
    )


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


def _shown_command(argv: Sequence[str], left: int) -> list[str]:
    shown: list[str] = []
    for argument in map(readable, argv):
        if len(argument) > left:
            return [*shown, argument[: max(left, 0)] + "…"]
        shown.append(argument)
        left -= len(argument) + 1
    return shown
