"""What a cluster reports. Field names are those of `--json`."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime

from slotyard.states import JobState
from slotyard.stream_status import StreamMetrics, StreamStatus

Amounts = dict[str, float]
"""Resources by name: "cpus", "memory" in bytes, "gpus", and any named ones."""
Used = dict[str, float | None]
"""What processes really use: "cpus", and "memory" in bytes, which is None where it cannot be told."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Allocation:
    id: str
    node: str
    requested: Amounts
    granted: Amounts
    """What is in force on the node."""
    wanted: Amounts
    """It differs from `granted` while a resize is under way, or waits for room."""
    refusal: str | None
    """Why the node refused the latest resize, or a part of it."""
    devices: list[str]
    """The ids of its GPUs."""
    used: Used | None = field(default=None, compare=False)
    """In the last few seconds. None until its node has told."""


@dataclass(frozen=True, slots=True, kw_only=True)
class JobUsage:
    """What a job's slots have held and used. The amounts are averages over time, for one slot."""

    slot_seconds: float
    requested: Amounts
    granted: Amounts
    used: Used | None
    """Over the time that was measured, if any was."""
    peak_memory: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class FailureGroup:
    """Tasks that failed in the same way, with the node and the end of standard error of the first."""

    reason: str
    message: str
    count: int
    indexes: list[int]
    node: str | None
    stderr: str
    vertex: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class VertexStatus:
    """A step of a job file, or a chain of a dataflow's operators."""

    name: str
    tasks: dict[str, int]
    """By state. It is empty until a dataflow's parallelism has been decided."""
    command: list[str]
    resources: Amounts
    metrics: StreamMetrics | None


@dataclass(frozen=True, slots=True, kw_only=True)
class JobStatus:
    """A job at one moment. `state` is a string such as "RUNNING", and `tasks` counts tasks by state."""

    id: int
    name: str
    user: str
    queue: str
    state: str
    error: str | None
    timestamps: dict[str, datetime]
    tasks: dict[str, int]
    allocations: list[Allocation]
    failures: list[FailureGroup]
    command: list[str]
    resources: Amounts
    code: str
    directory: str | None
    node_directories: dict[str, str]
    retry_of: int | None
    priority: int
    gang: int | None
    """The number of its tasks, if they are a gang."""
    preemptions: int
    last_preemption: str | None
    application: str | None
    parallelism: int | None
    """The most slots that it may use. `allocations` has those that it holds."""
    time_limit: float | None
    memory_max: int | None
    gpu_type: str | None
    multiplier: float
    """Of the CPUs and memory asked for: its own or, while it runs, its queue's. 1 if there is none."""
    kind: str
    """One of "command", "steps", "executor", "dataflow" and "shell"."""
    vertices: list[VertexStatus]
    waiting_for: list[int]
    """The jobs of `after` and `after_any` that it still waits for."""
    restarts: int
    stream: StreamStatus | None
    withheld: bool = False
    """It is another user's, so its commands, paths and the texts of its failures are left out."""
    held: str | None = None
    """While it is held: by whom, and why."""
    usage: JobUsage | None = field(default=None, compare=False)
    """None if it has held nothing. It moves by itself, so two statuses may be equal though it differs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskStatus:
    """The latest attempt of one task."""

    vertex: str
    index: int
    entry: str | None
    attempt: int
    state: str
    node: str | None
    exit_code: int | None
    reason: str | None
    message: str | None
    started: datetime | None
    ended: datetime | None
    peak_memory: int | None
    """Bytes. Like `cpu_seconds`, it is None until the attempt ends, and where the node cannot tell."""
    cpu_seconds: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Hardware:
    cpu_cores: int
    physical_memory: int
    free_memory: int
    platform: str


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuHolder:
    application: str
    job: int | None
    user: str
    share: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Gpu:
    id: str
    type: str | None
    memory: int | None
    foreign: bool
    """A process outside Slotyard is using it, so it is not offered."""
    holders: list[GpuHolder]


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeStatus:
    """A TaskManager.

    `state` is "ALIVE", "SET_ASIDE", "DRAINING", "DRAINED", "STOPPING", "DISCONNECTED" or "DEAD".
    """

    name: str
    state: str
    slots: int
    free_slots: int
    capacity: Amounts
    allocated: Amounts
    hardware: Hardware
    enforcement: str
    labels: dict[str, str]
    host: str
    warnings: list[str]
    reserved: Amounts
    """What is idle because it is held for the waiting applications in `reserved_for`."""
    reserved_for: list[str]
    gpus: list[Gpu]
    time_left: float | None
    """The seconds until it stops, if it must, as inside a Slurm job."""
    version: str
    """Its TaskManager's version of Slotyard. `python` is that of Python."""
    python: str
    clock_skew: float
    """The seconds by which its clock is ahead of the JobManager's."""
    data_address: str
    """Where other nodes reach it, as HOST:PORT."""
    drain: str | None
    """From a drain until it is resumed, even while it is away: by whom, and why."""
    drain_waits_for: list[str]
    """What would lose work if the drained node's TaskManager were stopped now."""


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueStatus:
    """A queue, by its full path. Its amounts include those of the queues below it."""

    name: str
    partition: str
    state: str
    leaf: bool
    dynamic: bool
    guaranteed: Amounts
    max: Amounts
    """Only what is limited."""
    allocated: Amounts
    pending: Amounts
    borrowed: Amounts
    max_applications: int | None
    running_applications: int
    applications: int
    past_use: dict[str, float]
    """In a fairshare leaf, each user's part of its decayed past use, the heaviest first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ApplicationStatus:
    """What holds resources in a queue: a job, or what a shim has added. `state` is such as "Accepted"."""

    id: str
    user: str
    partition: str
    queue: str | None
    requested_queue: str | None
    state: str
    history: list[str]
    allocations: list[Allocation]
    allocated: Amounts
    pending: Amounts
    message: str | None
    job: int | None
    submitted: datetime | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Explanation:
    reason: str
    message: str
    expected_start: datetime | None = None
    """By when it should start, where the time limits of what runs tell."""


def how_it_ended(job: JobStatus) -> str:
    """For a job that did not finish: words to follow its name."""
    if job.state == JobState.FAILED:
        return f"failed: {job.error}"
    return f"was {job.error}" if (job.error or "").startswith("cancelled") else f"was cancelled: {job.error}"


def task_name(vertex: str | None, index: int) -> str:
    return f"{vertex}:{index}" if vertex else str(index)


def failure_note(job: JobStatus) -> str:
    """What the first task of the commonest failure last wrote to standard error, under a heading."""
    if not job.failures or not (group := job.failures[0]).stderr:
        return ""
    task = task_name(group.vertex, group.indexes[0])
    return f"The end of task {task}'s standard error:\n{group.stderr.rstrip()}"
