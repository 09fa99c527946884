"""Jobs and tasks in plain words, so that nobody needs Flink's vocabulary for a first job."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Final

from slotyard.client import how_it_ended
from slotyard.durations import format_duration
from slotyard.queue_names import full_path
from slotyard.resources import MEMORY, VCORE, describe
from slotyard.states import ENDED, JobState, TaskState
from slotyard.status import Allocation, ApplicationStatus, JobStatus

TASK_WORDS: Final[Mapping[str, str]] = {
    TaskState.FINISHED: "finished",
    TaskState.FAILED: "failed",
    TaskState.CANCELED: "cancelled",
    TaskState.RUNNING: "running",
    TaskState.INITIALIZING: "running",
    TaskState.CANCELING: "cancelling",
    TaskState.CREATED: "waiting",
    TaskState.SCHEDULED: "waiting",
    TaskState.DEPLOYING: "waiting",
}
_STDERR_LINES: Final = 10


def job_word(job: JobStatus) -> str:
    if job.state in (JobState.CREATED, JobState.RUNNING, JobState.RESTARTING):
        if any(
            job.tasks.get(state) for state in (TaskState.DEPLOYING, TaskState.RUNNING, TaskState.CANCELING)
        ):
            return "running"
        return "waiting" if job.command or job.tasks.get(TaskState.SCHEDULED) else "idle"
    return "cancelled" if job.state == JobState.CANCELED else job.state.lower()


def task_counts(job: JobStatus) -> str:
    counts = Counter[str]()
    for state, word in TASK_WORDS.items():
        counts[word] += job.tasks.get(state, 0)
    return ", ".join(f"{count:,} {word}" for word, count in counts.items() if count) or "none"


def elapsed(job: JobStatus) -> str:
    end = job.timestamps[job.state] if job.state in ENDED else None
    return span(job.timestamps[JobState.CREATED], end)


def span(start: datetime | None, end: datetime | None) -> str:
    return format_duration(max(((end or datetime.now(UTC)) - start).total_seconds(), 0)) if start else ""


def local_time(time: datetime) -> str:
    return time.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def resources(amounts: Mapping[str, float]) -> str:
    exact = {VCORE: round(amounts["cpus"] * 1000), MEMORY: amounts["memory"]} | {
        k: v for k, v in amounts.items() if k != "cpus"
    }
    return ", ".join(describe(name, int(amount)) for name, amount in exact.items() if amount) or "nothing"


def job_details(job: JobStatus) -> list[tuple[str, str]]:
    code = {
        "live": f"live, as it is in {job.directory} when a task starts",
        "frozen": "frozen, as it was uploaded",
        "none": "none; each task starts in an empty directory",
    }
    details = [
        ("state", job_word(job)),
        ("error", job.error or ""),
        ("tasks", task_counts(job)),
        ("gang", f"{job.gang:,} task{'s' * (job.gang != 1)}, started together" if job.gang else ""),
        ("preempted", preemptions(job)),
        ("command", shlex.join(job.command)),
        ("each task", resources(job.resources)),
        ("slots", _by_node(job.allocations)),
        ("code", code.get(job.code, job.code)),
        *(("files", f"on {node}, in {directory}") for node, directory in job.node_directories.items()),
        ("user", f"{job.user}, in queue {job.queue}"),
        ("priority", str(job.priority or "")),
        ("retry of", f"job {job.retry_of}" if job.retry_of else ""),
        ("submitted", local_time(job.timestamps[JobState.CREATED])),
        ("took" if job.state in ENDED else "age", elapsed(job)),
    ]
    return [(name, value) for name, value in details if value]


def application_details(application: ApplicationStatus) -> list[tuple[str, str]]:
    queue, asked = application.queue, application.requested_queue
    elsewhere = f" (it asked for {asked})" if asked and queue != full_path(asked) else ""
    details = [
        ("state", application.state),
        ("message", application.message or ""),
        ("history", ", ".join(application.history)),
        ("holds", resources(application.allocated)),
        ("slots", _by_node(application.allocations)),
        ("waits for", resources(application.pending) if any(application.pending.values()) else ""),
        ("user", application.user),
        ("queue", (queue or "none") + elsewhere),
        ("partition", application.partition),
        ("job", str(application.job or "")),
        ("submitted", local_time(application.submitted) if application.submitted else ""),
    ]
    return [(name, value) for name, value in details if value]


def preemptions(job: JobStatus) -> str:
    if not job.preemptions:
        return ""
    cause = (job.last_preemption or "").removeprefix("preempted: ")
    return f"once: {cause}" if job.preemptions == 1 else f"{job.preemptions:,} times, most recently: {cause}"


def _by_node(allocations: Sequence[Allocation]) -> str:
    nodes = Counter(allocation.node for allocation in allocations)
    return ", ".join(f"{count} on {node}" for node, count in sorted(nodes.items()))


def failure_report(job: JobStatus, with_stderr: bool) -> list[str]:
    lines = []
    for group in job.failures:
        indexes = ", ".join(map(str, sorted(group.indexes))) + (
            ", …" if group.count > len(group.indexes) else ""
        )
        who = f"task {indexes}" if group.count == 1 else f"{group.count:,} tasks ({indexes})"
        lines += f"{who}: {group.message}".replace("\n", "\n  ").splitlines()
        if with_stderr and group.stderr.strip():
            lines.append(f"  the end of standard error, from task {group.indexes[0]} on {group.node}:")
            # A progress bar leaves only its last state on a terminal.
            shown = [line.rstrip("\r").rpartition("\r")[2] for line in group.stderr.rstrip().split("\n")]
            lines += [f"  | {line}" for line in shown[-_STDERR_LINES:]]
    return lines


def ending(job: JobStatus, with_stderr: bool) -> str:
    """Why a job that has ended did not finish."""
    headline = f"job {job.id} {how_it_ended(job)}"
    if sum(job.tasks.values()) == 1:
        return "\n".join(
            [headline, *(line[2:] for line in failure_report(job, with_stderr)[headline.count("\n") + 1 :])]
        )
    if job.failures:  # The report gives the commonest cause itself.
        headline = re.sub(f"(, most often)?: {re.escape(job.failures[0].message)}", "", headline, count=1)
    return "\n".join([headline, *failure_report(job, with_stderr)])


def next_steps(job: JobStatus) -> list[str]:
    """What to do about a command's failed or cancelled tasks."""
    steps = []
    if job.command and job.failures:
        steps.append(f"to see a task's output: slotyard logs {job.id} --task {job.failures[0].indexes[0]}")
    if job.command and job.state in (JobState.FAILED, JobState.CANCELED):
        steps.append(f"to run them again: slotyard retry {job.id}")
    return steps
