"""The verbs that follow and end jobs: wait, logs and cancel."""

import time
from typing import Annotated

import typer

from slotyard import log_lines
from slotyard.client import Client, session_of
from slotyard.durations import parse_duration
from slotyard.errors import InvalidRequest, JobFailed, NotFound, WaitTimeout
from slotyard.log_lines import STDOUT, Piece
from slotyard.nesting import own_waiter
from slotyard.states import ENDED, JobState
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
        request, screen = log_lines.logs_request(status.id, task, attempt, tail, follow), Screen()
        if waiter := own_waiter():
            request.waiter.CopyFrom(waiter)
        for pieces in log_lines.read_logs(session_of(client), request, whole_lines=many and follow):
            screen.write([Piece(STDOUT, piece.data) for piece in pieces])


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
                job.cancel(task)
            except NotFound as error:
                complain("error", str(error))
                unknown += 1
            else:
                if status.state in ENDED:
                    say(f"job {job.id} had already ended: {wording.job_word(status)}")
    raise typer.Exit(1 if unknown else 0)
