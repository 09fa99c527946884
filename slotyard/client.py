"""The Client, and the handle of a submitted job."""

import codecs
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Final, Self

import grpc

from slotyard import limits, log_lines, status, status_reading
from slotyard.accounting import Moment, UsageRow, row_from_wire, usage_request
from slotyard.command import Command, spec_to_submit
from slotyard.durations import parse_duration
from slotyard.errors import (
    ClusterUnavailable,
    InvalidRequest,
    JobFailed,
    SlotyardError,
    WaitTimeout,
    with_keywords,
)
from slotyard.maintenance import await_drained, checked_node, checked_reason
from slotyard.nesting import own_waiter
from slotyard.options import Duration, PathLike, whole_number
from slotyard.resizing import Progress, follow, require_granted, resize_request
from slotyard.sizes import parse_size
from slotyard.states import ENDED, JobState
from slotyard.status import (
    Allocation,
    ApplicationStatus,
    Explanation,
    JobStatus,
    NodeStatus,
    QueueStatus,
    TaskStatus,
)
from slotyard.stream_status import path_from_wire
from slotyard.wire.access import Access, find_access
from slotyard.wire.session import RETRY_SECONDS, Session, fresh_key
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.v1 import queues_pb2
from slotyard.wire.values import duration, escape

if TYPE_CHECKING:
    from slotyard.flow.flow import Flow
    from slotyard.job_file import JobFile

LAST_LOOK_SECONDS: Final = 5
"""How long a wait that has timed out gives the JobManager to answer."""


class Client:
    """A connection to a cluster. It is safe to share between threads.

    `access` is the path of an access file; by default $SLOTYARD_ACCESS, else $SLOTYARD_HOME/access.json.
    `address` overrides the file's. Waiting for a job or a call outlasts a JobManager that is away for up to
    `reconnect_timeout`.
    """

    def __init__(
        self, access: PathLike | None = None, *, address: str | None = None, reconnect_timeout: Duration = 120
    ) -> None:
        found = access if isinstance(access, Access) else find_access(access, address)
        self._session = Session(found, parse_duration(reconnect_timeout, "reconnect_timeout"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection. Commands run on, and the calls of Executors that use it fail."""
        self._session.close()

    def submit(self, work: "Command | JobFile | Flow") -> "Job":
        """Returns once the job is in the cluster's journal."""
        if isinstance(work, Command):
            return Job(self._session, self._session.submit(*spec_to_submit(work)).id)
        # Imported here, since a command needs neither a YAML parser nor a pickler.
        from slotyard import job_file

        if isinstance(work, job_file.JobFile):
            return Job(self._session, self._session.submit(*job_file.spec_to_submit(work)).id)
        from slotyard.flow.flow import Flow, submit_flow

        if isinstance(work, Flow):
            return submit_flow(work, self._session)
        raise TypeError(
            f"submit takes a Command, a JobFile or a Flow, not {type(work).__name__}; for functions, use an "
            "Executor"
        )

    def job(self, id: int) -> "Job":
        """The handle of a job that was submitted earlier. Raises NotFound if there is none."""
        job = Job(self._session, whole_number(id, "a job's id", 0, limits.AMOUNT))
        job.status()
        return job

    def jobs(self, *, ended: int = 100, user: str | None = None, queue: str | None = None) -> list[JobStatus]:
        """The jobs that have not ended, and the latest `ended` that have, by id.

        `user` and `queue` narrow the list. A queue includes those below it.
        """
        for name, value in (("user", user), ("queue", queue)):
            if value is not None and not (isinstance(value, str) and value and value.isprintable()):
                raise InvalidRequest(f"{name}: {value!r} is not a {name}'s name")
        count = whole_number(ended, "ended", 0, 2**31 - 1)
        request = pb.ListJobsRequest(ended=count, user=user or "", queue=queue or "")
        pages = self._session.stream(self._session.jobs.ListJobs, request)
        return [status_reading.job_from_wire(job) for page in pages for job in page.jobs]

    def nodes(self) -> list[NodeStatus]:
        response = self._session.call(self._session.jobs.ListNodes, pb.ListNodesRequest())
        return [status_reading.node_from_wire(node) for node in response.nodes]

    def drain(
        self, node: str, reason: str | None = None, *, wait: bool = False, timeout: float | None = None
    ) -> None:
        """Gives the node no new work until it is resumed, whatever restarts. For admins.

        With `wait`, returns once its TaskManager can be stopped with no work lost. After a WaitTimeout the
        drain carries on.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        request = pb.DrainNodeRequest(name=checked_node(node), reason=checked_reason(reason))
        self._session.call(self._session.jobs.DrainNode, request)
        if wait:
            await_drained(node, lambda: nodes_patiently(self), deadline)

    def resume(self, node: str) -> None:
        """Lets a drained node take work again, even one that is away. For admins."""
        self._session.call(self._session.jobs.ResumeNode, pb.ResumeNodeRequest(name=checked_node(node)))

    def queues(self) -> list[QueueStatus]:
        """The queues of every partition, each before its children."""
        response = self._session.call(self._session.queues.ListQueues, queues_pb2.ListQueuesRequest())
        return [status_reading.queue_from_wire(queue) for queue in response.queues]

    def usage(
        self,
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        user: str | None = None,
        queue: str | None = None,
        by: str | Iterable[str] = ("queue", "user"),
    ) -> list[UsageRow]:
        """The hours requested, granted and used, by default in the last 30 days.

        `since` and `until` are dates or times, in UTC unless they say otherwise, or how long ago, as in "7d".
        `by` is any of "day", "queue" and "user". With none, there is one row of totals.
        """
        request = usage_request(since, until, user, queue, by)
        pages = self._session.stream(self._session.accounting.ListUsage, request)
        return [row_from_wire(row) for page in pages for row in page.rows]

    def apps(self) -> list[ApplicationStatus]:
        """The applications that have not ended, and the latest that have, oldest first."""
        request = queues_pb2.ListApplicationsRequest()
        pages = self._session.stream(self._session.queues.ListApplications, request)
        return [status_reading.application_from_wire(each) for page in pages for each in page.applications]


def session_of(client: Client) -> Session:
    """For the rest of Slotyard, which uses more of the wire than users are promised."""
    return client._session


def nodes_patiently(client: Client) -> list[NodeStatus]:
    """It outlasts a restart of the JobManager, as a drain does."""
    response = client._session.call(client._session.jobs.ListNodes, pb.ListNodesRequest(), long=True)
    return [status_reading.node_from_wire(node) for node in response.nodes]


class Job:
    """A submitted job. Get one from `Client.submit` or `Client.job`."""

    def __init__(self, session: Session, id: int) -> None:
        self.id = id
        self._session = session
        self._request = pb.GetJobRequest(id=id)

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def status(self) -> JobStatus:
        return status_reading.job_from_wire(self._session.call(self._session.jobs.GetJob, self._request))

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Returns when the job has finished. Raises JobFailed if it fails or is cancelled, or WaitTimeout."""
        deadline = None if timeout is None else time.monotonic() + timeout
        request, outage = wait_request(self.id, timeout), self._session.outage(long=True)
        while True:
            call = self._session.jobs.WaitJob.future(request, metadata=self._session.metadata)
            try:
                return require_finished(status_reading.job_from_wire(self._answer(call, deadline)))
            except grpc.FutureTimeoutError:
                raise WaitTimeout(f"job {self.id} has not ended after {timeout:g} s") from None
            except grpc.RpcError as failure:
                outage.endure(failure)
                if deadline is not None and time.monotonic() > deadline:
                    raise WaitTimeout(f"the JobManager was still away after {timeout:g} s") from None
                time.sleep(RETRY_SECONDS)
            finally:
                call.cancel()

    def _answer(self, call: "grpc.Future[pb.JobStatus]", deadline: float | None) -> pb.JobStatus:
        try:
            return call.result(time_left(deadline))
        except grpc.FutureTimeoutError:
            last = time.monotonic() + LAST_LOOK_SECONDS
            if not seems_ended(last_look(self._session, self.id)):
                raise
        return call.result(time_left(last))

    def tasks(self) -> list[TaskStatus]:
        """The latest attempt of each task. For an Executor, of the calls that have not ended."""
        pages = self._session.stream(self._session.jobs.ListTasks, pb.ListTasksRequest(id=self.id))
        return [status_reading.task_from_wire(task) for page in pages for task in page.tasks]

    def logs(
        self, task: int | str | None = None, *, attempt: int | None = None, tail: int | None = None
    ) -> str:
        """Standard output and error so far, of one task or of all in order."""
        request = log_lines.logs_request(self.id, task, attempt, tail, follow=False)
        return "".join(self._text(request))

    def why(self) -> Explanation:
        """Why tasks are waiting: a `reason` such as "no-room", and a `message` with the numbers."""
        answer = self._session.call(self._session.jobs.ExplainJob, self._request)
        return status_reading.explanation_from_wire(answer)

    def cancel(self, task: int | str | None = None) -> None:
        """Starts to cancel the job, or one task. Running tasks get the job's signal and grace."""
        request = pb.CancelJobRequest(id=self.id, task=log_lines.select_task(task))
        self._session.call(self._session.jobs.CancelJob, request)

    def hold(self, reason: str | None = None) -> None:
        """Keeps the job from starting tasks until it is released. What runs goes on."""
        request = pb.HoldJobRequest(id=self.id, reason=checked_reason(reason))
        self._session.call(self._session.jobs.HoldJob, request)

    def release(self) -> None:
        """Ends a hold. Only an admin may end an admin's."""
        self._session.call(self._session.jobs.ReleaseJob, pb.ReleaseJobRequest(id=self.id))

    def retry(self, *, memory: int | str | None = None, time: Duration | None = None) -> "Job":
        """Submits the failed and cancelled tasks of this ended job as a new job.

        A streaming job resumes from its last checkpoint.
        """
        request = pb.RetryJobRequest(
            id=self.id,
            memory=None if memory is None else parse_size(memory, "memory"),
            time_limit=None if time is None else duration(parse_duration(time, "time")),
            key=fresh_key(),
        )
        return Job(self._session, self._session.call_keyed(self._session.jobs.RetryJob, request).id)

    def resize(
        self,
        *,
        cpus: float | str | None = None,
        memory: int | str | None = None,
        factor: float | None = None,
        parallelism: int | None = None,
        time: Duration | None = None,
        step: str | None = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> list[Allocation]:
        """Changes each task's CPUs and memory, the most slots to use, or the time limit, while tasks run.

        Returns the job's allocations once the change is admitted or, with `wait`, once it is in force. Raises
        Refused if it could never fit or, with `wait`, if a node will not take memory that is in use, or the
        job fails or is cancelled first. One that finishes first has no allocations. After a WaitTimeout the
        resize carries on. `step` names one step of a job file. A streaming job rescales to `parallelism`,
        and `wait` lasts until it runs with all of it.
        """
        request = resize_request(cpus, memory, factor, parallelism, time, step)
        progress = send_resize(self, request)
        if not wait:
            return progress.allocations
        progress = follow(progress, lambda: resize_progress(self, request), timeout)
        return require_granted(self.id, progress, request)

    def savepoint(self, directory: PathLike, *, stop: bool = False) -> str:
        """Saves a streaming job's state in a new directory inside `directory`, and returns that path.

        The job's nodes must share it. With `stop`, the job finishes at the savepoint, and this returns once
        it has. Raises Refused if no savepoint was taken.
        """
        path = take_savepoint(self, directory, stop)
        if stop:
            with noting_savepoint(path):
                self.wait()
        return path

    def _text(self, request: pb.ReadLogsRequest) -> Iterator[str]:
        batches = log_lines.read_logs(self._session, request, whole_lines=False)
        return codecs.iterdecode((piece.data for pieces in batches for piece in pieces), "utf-8", "replace")


def take_savepoint(job: Job, directory: PathLike, stop: bool) -> str:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise InvalidRequest(f"a savepoint needs the path of a directory, not {directory!r}")
    absolute, session = os.path.abspath(os.path.expanduser(os.fsdecode(directory))), job._session
    request = pb.SavepointJobRequest(id=job.id, directory=escape(absolute), stop=stop)
    try:
        # The job's own checkpoint timeout bounds it, and large state takes longer than other calls may.
        answer = session.call(session.jobs.SavepointJob, request, repeatable=False, timeout=None)
    except ClusterUnavailable as error:
        raise ClusterUnavailable(
            f"{error}\nthe savepoint may have been taken all the same: look in {absolute}"
        ) from None
    return path_from_wire(answer.path)


@contextmanager
def noting_savepoint(path: str) -> Iterator[None]:
    """An error after a savepoint must not lose its path."""
    try:
        yield
    except SlotyardError as error:
        error.add_note(f"The savepoint is whole, in {path}")
        raise


def send_resize(job: Job, request: pb.ResizeJobRequest) -> Progress:
    request.id, session = job.id, job._session
    answer = session.call(session.jobs.ResizeJob, request, repeatable=not request.size.HasField("factor"))
    if any(each.refusal for each in answer.allocations):
        return resize_progress(job, request)  # Explaining a refusal takes the job's multiplier.
    if request.parallelism and (progress := resize_progress(job, request)).stream:
        return progress  # Its allocations do not tell whether it has rescaled.
    return Progress(list(map(status_reading.allocation_from_wire, answer.allocations)), request.parallelism)


def resize_progress(job: Job, request: pb.ResizeJobRequest) -> Progress:
    """It outlasts a restart of the JobManager, as the resize does."""
    found = status_reading.job_from_wire(job._session.call(job._session.jobs.GetJob, job._request, long=True))
    return Progress(found.allocations, found.parallelism if request.parallelism else None, found)


def wait_request(job: int, timeout: float | None) -> pb.GetJobRequest:
    """A wait with a timeout ends by itself, so it is no part of a deadlock."""
    return pb.GetJobRequest(id=job, waiter=own_waiter() if timeout is None else None)


def last_look(session: Session, job: int) -> "grpc.Future[pb.JobStatus]":
    """Tells a slow answer from a job that runs on. Only the wait's own answer says that an end is stored."""
    request = pb.GetJobRequest(id=job)
    return session.jobs.GetJob.future(request, metadata=session.metadata, timeout=LAST_LOOK_SECONDS)


def seems_ended(look: "grpc.Future[pb.JobStatus]") -> bool:
    return look.exception() is None and status_reading.job_from_wire(look.result()).state in ENDED


def require_finished(job: JobStatus) -> JobStatus:
    if job.state == JobState.FINISHED:
        return job
    error = JobFailed(f"job {job.id} ({job.name}) {with_keywords(status.how_it_ended(job))}", job)
    if note := status.failure_note(job):
        error.add_note(note)
    raise error


def time_left(deadline: float | None) -> float | None:
    """Never less than a usual round trip, so that a refusal is heard."""
    return None if deadline is None else max(deadline - time.monotonic(), 0.1)
