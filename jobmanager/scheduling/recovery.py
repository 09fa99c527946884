"""Brings a job back in step with the journal after a restart, and with a node after any reconnect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jobmanager.execution.attempt import EndedAttempt
from jobmanager.execution.graph import JobSummary
from jobmanager.scheduling.deployer import Deployer
from jobmanager.scheduling.events import Attempts, Now, Outcomes
from jobmanager.scheduling.gateway import CancelTasks, FreeSlot, Gateway
from jobmanager.scheduling.records import Dispatched, SlotHeld
from jobmanager.scheduling.scheduler import DefaultScheduler
from jobmanager.scheduling.slot import Slot, SlotState
from slotyard.attempt_id import attempt_id, attempt_number
from slotyard.states import Reason, TaskState


@dataclass(slots=True)
class StoredJob:
    """All that the journal has of a job that had not ended."""

    summary: JobSummary
    spec: bytes
    finished: list[int] = field(default_factory=list)
    """The subtasks that finished."""
    unfinished: list[EndedAttempt] = field(default_factory=list)
    """Every attempt that failed or was cancelled, by subtask and number."""
    gang_attempts: list[EndedAttempt] = field(default_factory=list)
    """For a gang, every attempt that has ended."""
    slots: list[SlotHeld] = field(default_factory=list)
    dispatched: list[Dispatched] = field(default_factory=list)


def restore(
    job: DefaultScheduler, stored: StoredJob, gateways: Mapping[str, Gateway], epoch: int, now: Now
) -> None:
    job.graph.restore(stored.summary)
    vertex = job.vertex
    if job.gang:
        job.start(now)
        job.gang.restore(stored.gang_attempts, now)
    else:
        _restore_tasks(job, stored, epoch, now)
    for held in stored.slots:
        if held.node in gateways:
            job.pool.recover(held, gateways[held.node])
    for sent in stored.dispatched:
        if slot := job.pool.slots.get(sent.allocation):
            _adopt(job, slot, sent.subtask, sent.attempt, now)
        elif job.calls and (execution := job.calls.adopt(sent.subtask, now)):
            vertex.transition([execution], TaskState.DEPLOYING, now.wall)
            job.failover.node_lost([execution], "of this call", "before the JobManager restarted", now)


def _restore_tasks(job: DefaultScheduler, stored: StoredJob, epoch: int, now: Now) -> None:
    vertex, counts = job.vertex, {TaskState.FINISHED: len(stored.finished)}
    final = [attempt for attempt in stored.unfinished if attempt.final]
    for attempt in final:
        state = TaskState(attempt.state)
        counts[state] = counts.get(state, 0) + 1
        if state is TaskState.FAILED:
            index = vertex.plan.index_of(attempt.subtask)
            job.graph.failures.add(index, attempt.reason, attempt.message, attempt.node, attempt.stderr)
    vertex.restore_ended(sorted(stored.finished + [attempt.subtask for attempt in final]), counts)
    if job.calls:
        job.calls.recovered = True
    job.start(now)

    for attempt in stored.unfinished:
        if execution := vertex.claim(attempt.subtask):
            execution.attempt = attempt_id(epoch, attempt.number + 1)
            execution.losses += attempt.reason == Reason.NODE_LOST
            grew, execution.memory = attempt.next_memory > execution.memory, attempt.next_memory
            execution.failures += not grew and attempt.reason not in (Reason.NODE_LOST, Reason.PREEMPTED)
            vertex.put_in_line([execution], first=False)


def reconcile(
    job: DefaultScheduler, slot: Slot, held: Attempts | None, outcomes: Sequence[Outcomes], now: Now
) -> None:
    """Takes a node's account of a slot as the truth, and repeats the instructions that it missed."""
    if slot.state is SlotState.RECOVERING:
        for attempts in [*(batch.attempts for batch in outcomes), *([held] if held else [])]:
            for subtask, attempt in zip(attempts.subtasks, attempts.attempts, strict=True):
                _adopt(job, slot, subtask, attempt, now)
    for batch in outcomes:
        job.reports.outcomes(slot, batch, now)
    if held is None and (slot.state is SlotState.RELEASING or slot.allocation is None):
        job.slot_gone(slot, None, now)
        return
    slot.opened_by = 0 if held else None
    on_node = dict(zip(held.subtasks, held.attempts, strict=True)) if held else {}
    missing = [
        execution
        for subtask, execution in slot.executions.items()
        if on_node.get(subtask) != execution.attempt and execution.state is not TaskState.SCHEDULED
    ]
    job.reports.take_back(slot, missing, now)
    _repeat_instructions(slot, on_node, now)
    job.send_time_limit(slot, now)
    if slot.state is SlotState.RECOVERING:
        job.pool.activate(slot, now)
    else:
        job.pool.refile(slot, now)


def _adopt(job: DefaultScheduler, slot: Slot, subtask: int, attempt: int, now: Now) -> None:
    known = job.vertex.live.get(subtask)
    if known and attempt_number(attempt) < attempt_number(known.attempt):
        return  # The journal already has this attempt's end.
    if known and known.state is not TaskState.SCHEDULED:
        return
    execution = job.vertex.claim(subtask) or (job.calls.adopt(subtask, now) if job.calls else None)
    if execution:
        execution.attempt = attempt
        Deployer.assign(slot, [execution])
        job.vertex.transition([execution], TaskState.DEPLOYING, now.wall)


def _repeat_instructions(slot: Slot, on_node: Mapping[int, int], now: Now) -> None:
    if slot.state is SlotState.RELEASING:
        slot.gateway.send(FreeSlot(slot.id), now.steady)
        return
    stop, withdraw = [], []
    for subtask in on_node:
        execution = slot.executions.get(subtask)
        if execution is None or execution.state is TaskState.CANCELING:
            stop.append(subtask)
        elif execution.withdrawn:
            withdraw.append(subtask)
    for subtasks, stop_running in ((stop, True), (withdraw, False)):
        if subtasks:
            slot.gateway.send(CancelTasks(slot.id, subtasks, stop_running), now.steady)
    if slot.preemption and on_node:
        preempt = CancelTasks(slot.id, list(on_node), True, Reason.PREEMPTED, slot.preemption)
        slot.gateway.send(preempt, now.steady)
