"""What clients see of jobs and nodes."""

from collections.abc import AsyncIterator, Sequence
from itertools import islice
from math import inf
from typing import Final

from jobmanager.core.devices import WHOLE
from jobmanager.core.explain import Explanation
from jobmanager.core.objects import Allocation
from jobmanager.core.pools import Node
from jobmanager.core.sizing import multiplier_of
from jobmanager.execution.consumption import JobUsage
from jobmanager.execution.graph import JobSummary, VertexSummary
from jobmanager.execution.plan import JobKind, VertexLabel
from jobmanager.instances.instance import Instance, InstanceState, Registration
from jobmanager.instances.probation import term_seconds
from jobmanager.rpc import streams
from jobmanager.rpc.turns import in_turns
from jobmanager.scheduling.dispatcher import Dispatcher
from jobmanager.scheduling.scheduler import DefaultScheduler
from jobmanager.scheduling.slot_source import application_of
from slotyard.durations import format_duration
from slotyard.resources import GPUS, VCORE, Resources
from slotyard.states import JobState
from slotyard.wire.access import join_address
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import duration, resources_to_wire, timestamp

SKEW_WARNING_SECONDS: Final = 10
NODE_STATES: Final = ("ALIVE", "SET_ASIDE", "DRAINING", "DRAINED", "STOPPING", "DISCONNECTED", "DEAD")


def job_status(job: JobSummary, journal_id: str) -> pb.JobStatus:
    kind = job.label.kind
    # Steps differ in all of this, so it is in their own statuses.
    shared = VertexLabel("", Resources()) if kind is JobKind.STEPS else job.vertices[0].label
    return pb.JobStatus(
        id=job.id,
        name=job.label.name,
        user=job.label.user,
        queue=job.queue,
        state=pb.JobState.Value(f"JOB_STATE_{job.state}"),
        error=job.error,
        timestamps={state: timestamp(at) for state, at in job.timestamps.items()},
        tasks=job.tasks,
        failures=[
            pb.FailureGroup(
                reason=group.reason,
                message=group.message,
                count=group.count,
                indexes=group.indexes,
                node=group.node,
                stderr=group.stderr,
                vertex=group.vertex,
            )
            for group in job.failures
        ],
        command=shared.command,
        resources=resources_to_wire(shared.resources),
        code=job.label.code,
        directory=job.label.directory,
        node_directories={
            node: f"{root}/{journal_id}/{job.id}/work" for node, root in job.node_directories.items()
        },
        retry_of=job.label.retry_of,
        priority=job.label.priority,
        parallelism=shared.throttle,
        time_limit=duration(shared.time_limit) if shared.time_limit else None,
        memory_max=shared.memory_max,
        gpu_type=shared.gpu_type,
        multiplier=job.label.multiplier or 1,
        gang=shared.gang,
        preemptions=job.preemptions,
        last_preemption=job.last_preemption,
        application=job.label.application or application_of(job.id),
        kind="shell" if job.label.is_shell else kind,
        vertices=map(_vertex_status, _in_running_order(job)),
        waiting_for=job.waiting_for if job.state is JobState.CREATED else (),
        restarts=job.restarts,
        stream=streams.stream_status(job.stream) if job.stream else None,
        held=str(job.held or ""),
        usage=_job_usage(job.usage) if job.usage else None,
    )


def _job_usage(usage: JobUsage) -> pb.JobUsage:
    total = usage.total
    mean = total.times(1 / total.seconds)
    memory = round(total.memory_used / total.memory_timed) if total.memory_timed else None
    used = (
        pb.Used(cpus=round(total.cpus_used / total.cpu_timed, 3), memory=memory) if total.cpu_timed else None
    )
    return pb.JobUsage(
        slot_seconds=round(total.seconds, 3),
        requested=_rounded(mean.cpus_requested, mean.gpus_requested, mean.memory_requested),
        granted=_rounded(mean.cpus_granted, mean.gpus_granted, mean.memory_granted),
        used=used,
        peak_memory=usage.peak_memory or None,
    )


def _rounded(cpus: float, gpus: float, memory: float) -> pb.Resources:
    return pb.Resources(cpus=round(cpus, 3), gpus=round(gpus, 3), memory=round(memory))


def without_use(status: pb.JobStatus) -> pb.JobStatus:
    """A copy that stays the same while only the nodes' readings change."""
    copy = pb.JobStatus()
    copy.CopyFrom(status)
    copy.ClearField("usage")
    for allocation in copy.allocations:
        allocation.ClearField("used")
    return copy


def _in_running_order(job: JobSummary) -> list[VertexSummary]:
    if job.label.kind is JobKind.DATAFLOW:
        *chains, prepare, commit, clean_up = job.vertices
        return [prepare, *chains, commit, *([clean_up] if clean_up.tasks else [])]
    return job.vertices if job.label.kind is JobKind.STEPS else []


def _vertex_status(vertex: VertexSummary) -> pb.VertexStatus:
    label = vertex.label
    return pb.VertexStatus(
        name=label.name,
        tasks=vertex.tasks,
        command=label.command,
        resources=resources_to_wire(label.resources),
    )


def live_job_status(
    job: DefaultScheduler, journal_id: str, now: float, most_allocations: int | None = None
) -> pb.JobStatus:
    status = job_status(job.summary(), journal_id)
    if application := job.holdings.application:
        status.multiplier = multiplier_of(application)
    if job.stream:
        streams.add_live_figures(status, job.stream, job.graph.stream, now)
    allocations = (slot.allocation for slot in job.slots.values() if slot.allocation)
    status.allocations.extend(map(allocation_status, islice(allocations, most_allocations)))
    if status.allocations and not status.HasField("usage"):
        first = status.allocations[0]  # It has only just been granted.
        status.usage.CopyFrom(pb.JobUsage(requested=first.requested, granted=first.granted))
        for resources in (status.usage.requested, status.usage.granted):
            resources.named.clear()
    return status


def allocation_status(allocation: Allocation, uuid: str = "") -> pb.Allocation:
    used = allocation.used
    return pb.Allocation(
        id=uuid or str(allocation.id),
        node=allocation.node.id,
        requested=resources_to_wire(allocation.requested),
        granted=resources_to_wire(allocation.in_force),
        wanted=resources_to_wire(allocation.wanted),
        refusal=allocation.refusal,
        devices=[device.id for device in allocation.devices],
        used=pb.Used(cpus=round(used[0], 3), memory=used[1]) if used else None,
    )


def node_states(dispatcher: Dispatcher) -> dict[str, str]:
    waits = dispatcher.drains.waits_for()
    known = sorted(dispatcher.drains.known().items())
    return {name: _state_of(instance, bool(waits.get(name))) for name, instance in known}


async def node_statuses(dispatcher: Dispatcher) -> AsyncIterator[list[pb.Node]]:
    known, waits = dispatcher.drains.known(), dispatcher.drains.waits_for()
    async for names in in_turns(sorted(known)):
        lot = [dispatcher.instances.by_resource_id.get(name, known[name]) for name in names]
        if any(each.drain and each.name in dispatcher.nodes and each.name not in waits for each in lot):
            waits = dispatcher.drains.waits_for()  # Drained since the last lot, it must not seem idle.
        yield [_node_status(each, dispatcher.nodes.get(each.name), waits.get(each.name, ())) for each in lot]


def node_status(dispatcher: Dispatcher, name: str) -> pb.Node:
    waits = dispatcher.drains.waits_for() if name in dispatcher.context.drained else {}
    instance = dispatcher.instances.by_resource_id.get(name) or dispatcher.drains.known()[name]
    return _node_status(instance, dispatcher.nodes.get(name), waits.get(name, ()))


def _node_status(instance: Instance, node: Node | None, drain_waits_for: Sequence[str]) -> pb.Node:
    """`node` is None for a dead Instance."""
    registration, hardware = instance.registration, instance.registration.hardware
    warnings = [f"lost: {instance.cause_of_death}"] if instance.cause_of_death else []
    if node and instance.trouble and not instance.stopping:
        warnings.append(f"set aside{_term_of(instance)}: {instance.trouble}")
    if node and abs(instance.clock_skew) > SKEW_WARNING_SECONDS:
        direction = "ahead of" if instance.clock_skew > 0 else "behind"
        warnings.append(
            f"its clock is {format_duration(abs(instance.clock_skew))} {direction} the JobManager's"
        )
    waiting = [each.ask for each in node.reservations] + [each.ask for each in node.growing] if node else []
    idle = {name: max(0, node.free(name)) - max(0, node.room(name)) for name in node.limit} if node else {}
    return pb.Node(
        name=instance.name,
        state=_state_of(instance, bool(drain_waits_for)),
        slots=instance.slots,
        free_slots=max(0, node.free(VCORE)) // 1000 if node and node.schedulable else 0,
        capacity=resources_to_wire(
            Resources({**registration.capacity, GPUS: WHOLE * len(registration.gpus)})
        ),
        allocated=resources_to_wire(Resources(node.allocated if node else None)),
        hardware=pb.Hardware(
            cpu_cores=hardware.cpu_cores,
            physical_memory=hardware.physical_memory,
            free_memory=hardware.free_memory,
            platform=hardware.platform,
        ),
        enforcement=registration.enforcement,
        labels=registration.labels,
        host=registration.location.fqdn,
        warnings=warnings,
        reserved=resources_to_wire(Resources(idle)),
        reserved_for=dict.fromkeys(each.application.id for each in waiting),
        gpus=_gpus(registration, node),
        time_left=duration(max(0, node.not_after - node.clock())) if node and node.not_after < inf else None,
        version=registration.version,
        python=registration.python,
        clock_skew=instance.clock_skew,
        data_address=join_address(registration.location.address, registration.location.data_port),
        drain=str(instance.drain or ""),
        drain_waits_for=drain_waits_for,
    )


def _state_of(instance: Instance, is_busy: bool) -> str:
    if instance.state is not InstanceState.ALIVE:
        return instance.state
    if instance.stopping:
        return "STOPPING"
    if instance.drain:
        return "DRAINING" if is_busy else "DRAINED"
    return "SET_ASIDE" if instance.trouble else instance.state


def _term_of(instance: Instance) -> str:
    if instance.fault or not instance.probation:
        return " until its own probe passes"
    return f" for {format_duration(term_seconds(instance.probation.term))}"


def _gpus(registration: Registration, node: Node | None) -> list[pb.Gpu]:
    listed = [pb.Gpu(id=each.id, type=each.type, memory=each.memory) for each in registration.gpus]
    for gpu, device in zip(listed, node.devices if node else (), strict=False):
        gpu.foreign = device.foreign
        for holder, share in device.holders.items():
            gpu.holders.add(
                application=holder.application.id, user=holder.application.user, share=share / WHOLE
            )
    return listed


def wait_explained(explanation: Explanation, wall_clock: float) -> pb.Explanation:
    start = None if explanation.starts_in is None else timestamp(wall_clock + explanation.starts_in)
    return pb.Explanation(reason=explanation.reason, message=explanation.message, expected_start=start)
