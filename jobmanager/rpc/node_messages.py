"""Translates between TaskManagers' messages and the scheduler's events and instructions."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Final

from jobmanager.execution.attempt import Detail
from jobmanager.instances.instance import Gpu, Hardware, Location, Registration
from jobmanager.scheduling import events
from jobmanager.scheduling.gateway import (
    CancelTasks,
    Instruction,
    LeasePort,
    ReleasePartitions,
    ResizeSlot,
    SetTimeLimit,
    SubmitTasks,
)
from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.resources import GPUS, VCORE, Resources
from slotyard.wire.checks import check_name, check_resources
from slotyard.wire.v1 import calls_pb2
from slotyard.wire.v1 import taskmanagers_pb2 as pb
from slotyard.wire.values import resources_from_wire, resources_to_wire

FAULT_LENGTH: Final = 1000
_MOST_USED: Final = 1 << 56


def registration_from(request: pb.RegisterTaskManagerRequest) -> Registration:
    where, hardware = request.location, request.hardware
    check_name("the node's name", where.resource_id)
    check_resources(request.slots)
    capacity = Resources({**resources_from_wire(request.slots), GPUS: 0})
    for gpu in request.gpus:
        check_name("a GPU's id and type", gpu.id + gpu.type)
    if not where.resource_id or not request.incarnation or not capacity[VCORE]:
        raise InvalidRequest("a TaskManager needs a resource id, an incarnation and some CPUs")
    return Registration(
        Location(
            where.resource_id, where.fqdn, where.host, where.address, where.data_port, where.certificate
        ),
        Hardware(hardware.cpu_cores, hardware.physical_memory, hardware.free_memory, hardware.platform),
        capacity,
        dict(request.labels),
        request.incarnation,
        request.directory,
        tuple({each.id: Gpu(each.id, each.type, each.memory) for each in request.gpus}.values()),
        request.enforcement,
        version=request.version[:64],
        python=request.python[:64],
    )


def event_from(item: pb.ReportItem, clock_offset: float) -> events.NodeEvent:
    match item.WhichOneof("item"):
        case "outcomes":
            return outcomes_from(item.outcomes, clock_offset)
        case "running":
            return events.Started(attempts_from(item.running), item.running.started + clock_offset)
        case "returned":
            return events.Returned(attempts_from(item.returned))
        case "freed":
            return events.Freed(item.freed)
        case "heartbeat":
            beat = item.heartbeat
            uses = list(map(_use_from, beat.uses))
            return events.Heartbeat(beat.allocations[:], beat.follows, beat.wall_clock, uses)
        case "slot_use":
            return _use_from(item.slot_use)
        case "port_leased":
            lease = item.port_leased
            return events.PortLeased(lease.allocation, lease.port, lease.address, lease.error)
        case "slot_resized":
            answer = item.slot_resized
            return events.SlotResized(
                answer.allocation, answer.generation, resources_from_wire(answer.granted), answer.refusal
            )
        case "memory_short":
            return events.MemoryShort(item.memory_short.allocation, item.memory_short.limit)
        case "foreign_gpus":
            return events.ForeignGpus(item.foreign_gpus.ids[:])
        case "slot_event":
            return events.SlotEvent(item.slot_event.allocation, item.slot_event.attempt, item.slot_event.data)
        case "fault":
            return events.Fitness(item.fault[:FAULT_LENGTH])
        case "stopping":
            return events.Stopping()
        case "leaving":
            return events.Leaving()
        case other:
            raise InvalidRequest(f"a report of kind {other} is out of place")


def _use_from(use: pb.SlotUse) -> events.SlotUse:
    """One number that is not finite would spoil every sum that it joined, for good."""
    times = (use.seconds, use.cpu_timed, use.memory_timed)
    amounts = (use.cpu_seconds, use.cpus, use.memory, use.peak_memory)
    if not (
        all(0 <= each <= limits.DURATION_SECONDS for each in times)
        and all(0 <= each <= _MOST_USED for each in amounts)
        and 0 <= use.byte_seconds <= _MOST_USED * use.memory_timed
    ):
        raise InvalidRequest("a report of a slot's use has an impossible number")
    return events.SlotUse(
        use.allocation,
        use.seconds,
        use.cpu_timed,
        use.cpu_seconds,
        use.memory_timed,
        use.byte_seconds,
        use.cpus,
        use.memory if use.HasField("memory") else None,
        use.peak_memory,
    )


def attempts_from(message: pb.Attempts | pb.Outcomes) -> events.Attempts:
    if len(message.subtasks) != len(message.attempts):
        raise InvalidRequest("a report's columns differ in length")
    return events.Attempts(message.allocation, message.subtasks[:], message.attempts[:])


def outcomes_from(message: pb.Outcomes, clock_offset: float) -> events.Outcomes:
    count = len(message.subtasks)
    if (
        not count
        or not count == len(message.started) == len(message.ended)
        or not {len(message.values), len(message.peak_memory), len(message.cpu_seconds)} <= {0, count}
    ):
        raise InvalidRequest("a report's columns differ in length")
    details = (
        {subtask: _detail_from(detail) for subtask, detail in message.details.items()}
        if message.details
        else {}
    )
    return events.Outcomes(
        message.id,
        message.job,
        attempts_from(message),
        message.started[:],
        message.ended[:],
        clock_offset,
        message.values[:],
        details,
        message.peak_memory[:],
        message.cpu_seconds[:],
    )


def _detail_from(message: calls_pb2.OutcomeDetail) -> Detail:
    exit_code = message.exit_code if message.HasField("exit_code") else None
    return Detail(
        message.reason,
        message.message,
        exit_code,
        message.stderr,
        message.blob,
        message.logged,
        message.unstarted,
        message.blob_bytes,
        message.memory_limit,
    )


def add_instruction(message: pb.Instructions, instruction: Instruction) -> int:
    """Adds an instruction to a message, and returns about how many bytes that took."""
    item = message.items.add()
    if isinstance(instruction, SubmitTasks):
        return _fill_submit(item.submit_tasks, instruction)
    if isinstance(instruction, CancelTasks):
        item.cancel_tasks.allocation = instruction.allocation
        item.cancel_tasks.subtasks.extend(instruction.subtasks)
        item.cancel_tasks.stop_running = instruction.stop_running
        item.cancel_tasks.reason, item.cancel_tasks.message = instruction.reason, instruction.message
    elif isinstance(instruction, ResizeSlot):
        item.resize_slot.allocation, item.resize_slot.generation = (
            instruction.allocation,
            instruction.generation,
        )
        item.resize_slot.unlimited_cpu = instruction.unlimited_cpu
        item.resize_slot.granted.CopyFrom(resources_to_wire(instruction.granted))
    elif isinstance(instruction, SetTimeLimit):
        item.set_time_limit.allocation, item.set_time_limit.seconds = (
            instruction.allocation,
            instruction.seconds,
        )
    elif isinstance(instruction, LeasePort):
        item.lease_port = instruction.allocation
    elif isinstance(instruction, events.SlotEvent):
        item.slot_event.CopyFrom(pb.SlotEvent(**asdict(instruction)))
        return len(instruction.data)
    elif isinstance(instruction, Location):
        item.peer.CopyFrom(pb.Location(**asdict(instruction)))
        return len(instruction.certificate)
    elif isinstance(instruction, ReleasePartitions):
        release = item.release_partitions
        release.job, release.all = instruction.job, instruction.partitions is None
        for edge, index, attempt in instruction.partitions or ():
            release.edges.append(edge)
            release.indexes.append(index)
            release.attempts.append(attempt)
    else:
        item.free_slot = instruction.allocation
    return 0


def _fill_submit(submit: pb.SubmitTasks, instruction: SubmitTasks) -> int:
    submit.allocation = instruction.allocation
    submit.subtasks.extend(instruction.subtasks)
    submit.attempts.extend(instruction.attempts)
    submit.arguments.extend(instruction.arguments)
    distinct = _fill_callees(submit, instruction.callees) if instruction.callees else ()
    size = sum(map(len, instruction.arguments)) + sum(map(len, distinct))
    if slot := instruction.slot:
        submit.slot.CopyFrom(
            pb.SlotDescriptor(
                job=slot.job,
                granted=resources_to_wire(slot.granted),
                vertex=slot.vertex,
                env=slot.env,
                devices=slot.devices,
                time_limit=slot.time_limit,
                unlimited_cpu=slot.unlimited_cpu,
                user=slot.user,
            )
        )
        size += len(slot.vertex)
    return size


def _fill_callees(submit: pb.SubmitTasks, callees: Sequence[bytes]) -> Sequence[bytes]:
    numbers = {callee: number for number, callee in enumerate(dict.fromkeys(callees))}
    submit.callees.extend(numbers)
    submit.callee.extend(list(map(numbers.__getitem__, callees)))
    return list(numbers)
