"""Finds what has been retried since a job ended, so that no retry repeats finished work.

The retries that share a first try run one at a time, so they end in the order of their ids.
"""

from collections.abc import Callable

from jobmanager.execution.graph import JobSummary, VertexSummary
from jobmanager.execution.plan import JobId, JobKind, JobLabel
from jobmanager.rpc.retries import is_broken_gang, why_not_retriable
from jobmanager.runtime import Runtime
from slotyard.errors import NotFound, Refused
from slotyard.states import ENDED, JobState, TaskState
from slotyard.wire.v1 import jobs_pb2 as pb


async def check_not_overtaken(runtime: Runtime, job: JobSummary) -> None:
    """Refuses a retry that would repeat what a later try has done, or is doing."""
    later = await _later_tries(runtime, job)
    if not later:
        return
    last = later[-1]
    if last.state not in ENDED:
        raise Refused(
            f"job {last.id} is already a retry of job {last.label.retry_of}, and has not ended\n"
            "wait for it, or cancel it"
        )
    if last.state is JobState.FINISHED:
        raise Refused(f"job {job.id} has been retried as job {last.id}, which finished")
    if job.stream:
        raise Refused(
            f"job {job.id} is a stream that has been retried, last as job {last.id}\n"
            f"so that no output is repeated: slotyard retry {last.id}"
        )
    if any(_has_gone_further(each, job) for each in later):
        raise Refused(
            f"job {job.id} has been retried, last as job {last.id}, and tasks have finished since\n"
            f"so that they do not run twice: slotyard retry {last.id}"
        )


async def still_awaited(runtime: Runtime, job: JobSummary, spec: pb.JobSpec) -> None:
    """Leaves the spec waiting for what the job was still waiting for, or for the latest retry of that."""
    spec.after_any[:] = [each for each in spec.after_any if each in job.waiting_for]
    spec.after[:] = [await _last_try(runtime, job.id, each) for each in spec.after if each in job.waiting_for]


async def _last_try(runtime: Runtime, child: int, parent: int) -> int:
    if parent in runtime.dispatcher.jobs:
        return parent
    retried = await _jobs_since(runtime, parent, lambda label: parent in (label.retry_of, label.first_try))
    anew = f"submit job {child}'s work as a new job"
    try:
        known = retried[-1] if retried else await runtime.stored_summary(parent)
    except NotFound:
        raise Refused(f"job {child} depends on job {parent}, which has left the history\n{anew}") from None
    last = [known, *await _later_tries(runtime, known)][-1]
    if last.state in (JobState.FAILED, JobState.CANCELED):
        way = anew if why_not_retriable(last) else f"retry that first: slotyard retry {last.id}"
        raise Refused(f"job {child} depends on job {last.id}, which did not finish\n{way}")
    return last.id


async def _later_tries(runtime: Runtime, job: JobSummary) -> list[JobSummary]:
    return await _jobs_since(runtime, job.id, lambda label: label.first_try == job.first_try)


async def _jobs_since(runtime: Runtime, job: int, wanted: Callable[[JobLabel], bool]) -> list[JobSummary]:
    """Those that are live, or ended after this one, by id."""
    live = [each.summary() for each in runtime.dispatcher.jobs.values() if wanted(each.graph.plan.label)]
    await runtime.durable()
    ended = await runtime.journal.read(
        lambda journal: journal.ended_since(job, lambda each: wanted(each.label))
    )
    found: dict[JobId, JobSummary] = {each.id: each for each in (*live, *ended) if each.id > job}
    return [found[each] for each in sorted(found)]


def _has_gone_further(retry: JobSummary, job: JobSummary) -> bool:
    """A job file's retry counts what it inherits as finished, and a dataflow's starts over."""
    if job.label.kind is JobKind.DATAFLOW:
        return False
    inherited = sum(map(_done, job.vertices)) if job.label.kind is JobKind.STEPS else 0
    return sum(map(_done, retry.vertices)) > inherited


def _done(vertex: VertexSummary) -> int:
    """The tasks that its next retry would leave out. A gang runs whole."""
    return 0 if is_broken_gang(vertex) else vertex.tasks.get(TaskState.FINISHED, 0)
