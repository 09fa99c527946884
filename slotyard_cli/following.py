"""The verbs that follow and end jobs: wait, logs and cancel."""

import sys
import time
from typing import Annotated

import typer

from slotyard import log_lines
from slotyard.client import Client, session_of
from slotyard.durations import parse_duration
from slotyard.errors import InvalidRequest, JobFailed, NotFound, WaitTimeout
from slotyard.log_lines import STDOUT
from slotyard.nesting import own_waiter
from slotyard.states import ENDED, JobState
from slotyard.status import JobStatus, task_name
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard_cli import wording
from slotyard_cli.applications import find_job
from slotyard_cli.flags import AccessFile, Address, Debug, JobIds, JobOrPod, Json, Task
from slotyard_cli.progress import Screen
from slotyard_cli.terminal import complain, outage_notice, print_json_array, say


def wait(
    jobs: JobIds,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give up after this long, such as 10m.")
    ] = None,
    json: Json = False,
    access: AccessFile = None,
    address: Address = None,
    debug: Debug = False,
) -> None:
    """Wait until jobs have ended. The exit status is 0 if they all finished.

    Example: slotyard wait 17 18
    """
    deadline = None if timeout is None else time.monotonic() + parse_duration(timeout, "--timeout")
    ended = []
    with Client(access, address=address) as client:
        session_of(client).on_outage = outage_notice(say)
        for job in [client.job(each) for each in jobs]:
            try:
                ended.append(job.wait(None if deadline is None else deadline - time.monotonic()))
            except JobFailed as failure:
                ended.append(failure.status)
                complain("error", wording.ending(failure.status, with_stderr=True))
            except WaitTimeout:
                raise WaitTimeout(f"job {job.id} has not ended after {timeout}; it carries on") from None
    if json:
        print_json_array(ended)
    raise typer.Exit(0 if all(status.state == JobState.FINISHED for status in ended) else 1)


def logs(
    id: JobOrPod,
    task: Task = None,
    attempt: Annotated[
        int | None, typer.Option(metavar="N", help="This attempt, from 0, instead of the latest.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the job or task ends.")
    ] = False,
    tail: Annotated[int | None, typer.Option(metavar="N", help="Only the last N lines of each task.")] = None,
    access: AccessFile = None,
    address: Address = None,
    debug: Debug = False,
) -> None:
    """Print what tasks wrote to standard output and error, in the order written.

    Example: slotyard logs 17 --task 3 --tail 20
    """
    with Client(access, address=address) as client:
        status = find_job(client, id).status()
        many = task is None and (sum(status.tasks.values()) > 1 or not status.command)
        named = many and status.kind == "steps" and sys.stdout.isatty()
        request = log_lines.logs_request(status.id, _one_task(client, status, task), attempt, tail, follow)
        screen = Screen(status.vertices if named else ())
        if waiter := own_waiter():
            request.waiter.CopyFrom(waiter)
        for pieces in log_lines.read_logs(
            session_of(client), request, whole_lines=named or (many and follow)
        ):
            screen.write([piece._replace(stream=STDOUT) for piece in pieces])


def cancel(
    jobs: JobIds, task: Task = None, access: AccessFile = None, address: Address = None, debug: Debug = False
) -> None:
    """Cancel jobs, or one task. Running tasks get the job's signal, and SIGKILL after its grace.

    Example: slotyard cancel 17 --task 3
    """
    if task is not None and len(jobs) > 1:
        raise InvalidRequest("--task goes with one job")
    unknown = 0
    with Client(access, address=address) as client:
        for each in jobs:
            try:
                job = client.job(each)
                status = job.status()
                job.cancel(_one_task(client, status, task))
            except NotFound as error:
                complain("error", str(error))
                unknown += 1
            else:
                if status.state in ENDED:
                    say(f"job {job.id} had already ended: {wording.job_word(status)}")
    raise typer.Exit(1 if unknown else 0)


def _one_task(client: Client, job: JobStatus, task: str | None) -> str | None:
    """Completes the bare name of a step that has one task."""
    sizes = {step.name: sum(step.tasks.values()) for step in job.vertices}
    if task is None or ":" in task or (job.kind != "steps" and task.strip().isdecimal()):
        return task
    if sizes and task not in sizes:
        from slotyard.yaml_nodes import suggest

        raise InvalidRequest(
            f'--task: job {job.id} has no step "{task}"{suggest(task[:128], list(sizes))}\n'
            f"write STEP:INDEX, as `slotyard tasks {job.id}` shows them"
        )
    session = session_of(client)
    pages = session.stream(session.jobs.ListTasks, pb.ListTasksRequest(id=job.id))
    # A job file of one step is one command, whose status lists no steps. Its first task tells the name.
    first = next((each for page in pages for each in page.tasks if each.vertex == task or not sizes), None)
    if first is None or first.vertex != task:
        return task
    if (size := sizes.get(task, sum(job.tasks.values()))) > 1:
        raise InvalidRequest(
            f"--task: {task} has {size:,} tasks; name one, as in {task_name(task, first.index)}"
        )
    return task_name(task, first.index)
