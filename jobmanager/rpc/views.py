"""What clients see of jobs and nodes."""

from typing import Final

from jobmanager.core.objects import Allocation
from jobmanager.core.pools import Node
from jobmanager.execution.graph import JobSummary
from jobmanager.instances.instance import Instance
from jobmanager.scheduling.scheduler import DefaultScheduler
from jobmanager.scheduling.slot_source import application_of
from slotyard.durations import format_duration
from slotyard.resources import VCORE, Resources
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import resources_to_wire, timestamp

SKEW_WARNING_SECONDS: Final = 10


def job_status(job: JobSummary, journal_id: str) -> pb.JobStatus:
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
            )
            for group in job.failures
        ],
        command=job.label.command,
        resources=resources_to_wire(Resources(job.label.resources)),
        code=job.label.code,
        directory=job.label.directory,
        node_directories={
            node: f"{root}/{journal_id}/{job.id}/work" for node, root in job.node_directories.items()
        },
        retry_of=job.label.retry_of,
        priority=job.label.priority,
        gang=job.label.gang,
        preemptions=job.preemptions,
        last_preemption=job.last_preemption,
        application=job.label.application or application_of(job.id),
    )


def live_job_status(job: DefaultScheduler, journal_id: str) -> pb.JobStatus:
    status = job_status(job.summary(), journal_id)
    status.allocations.extend(
        allocation_status(slot.allocation) for slot in job.pool.slots.values() if slot.allocation
    )
    return status


def allocation_status(allocation: Allocation, uuid: str = "") -> pb.Allocation:
    return pb.Allocation(
        id=uuid or str(allocation.id),
        node=allocation.node.id,
        requested=resources_to_wire(allocation.requested),
        granted=resources_to_wire(allocation.granted),
    )


def node_status(instance: Instance, node: Node | None) -> pb.Node:
    """`node` is None for a dead Instance."""
    registration, hardware = instance.registration, instance.registration.hardware
    warnings = [f"lost: {instance.cause_of_death}"] if instance.cause_of_death else []
    if node and abs(instance.clock_skew) > SKEW_WARNING_SECONDS:
        direction = "ahead of" if instance.clock_skew > 0 else "behind"
        warnings.append(
            f"its clock is {format_duration(abs(instance.clock_skew))} {direction} the JobManager's"
        )
    reservations = [*node.promises, *filter(None, [node.gathering])] if node else []
    idle = {name: max(0, node.free(name)) - max(0, node.room(name)) for name in node.limit} if node else {}
    return pb.Node(
        name=instance.name,
        state=instance.state,
        slots=instance.slots,
        free_slots=max(0, node.free(VCORE)) // 1000 if node and node.schedulable else 0,
        capacity=resources_to_wire(registration.capacity),
        allocated=resources_to_wire(Resources(node.allocated if node else None)),
        hardware=pb.Hardware(
            cpu_cores=hardware.cpu_cores,
            physical_memory=hardware.physical_memory,
            free_memory=hardware.free_memory,
            platform=hardware.platform,
        ),
        enforcement="none",
        labels=registration.labels,
        host=registration.location.fqdn,
        warnings=warnings,
        reserved=resources_to_wire(Resources(idle)),
        reserved_for=dict.fromkeys(each.ask.application.id for each in reservations),
    )
