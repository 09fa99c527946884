"""The verb that changes what a running job or application holds: resize."""

import shlex
from collections.abc import Callable
from functools import partial
from typing import Annotated, Final

import typer

from slotyard.client import Client, Job, resize_progress, send_resize, session_of
from slotyard.durations import format_duration, parse_duration
from slotyard.errors import InvalidRequest, Refused, WaitTimeout
from slotyard.resizing import Progress, follow, resize_request, why_failed
from slotyard.states import JobState
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import seconds_of
from slotyard_cli import streams, wording
from slotyard_cli.applications import Application, find
from slotyard_cli.flags import AccessFile, Address, Debug, JobOrApplication, Json
from slotyard_cli.terminal import complain, outage_notice, print_json_array, print_table, say

_MOMENT_SECONDS: Final = 0.5
"""Long enough for a node's answer, so that what is still unsettled after it is waiting for something."""


def resize(
    id: JobOrApplication,
    cpus: Annotated[str | None, typer.Option("--cpus", metavar="N", help="CPUs for each task.")] = None,
    memory: Annotated[
        str | None,
        typer.Option("--memory", "--mem", metavar="SIZE", help="Memory for each task. 0: no limit."),
    ] = None,
    factor: Annotated[
        str | None, typer.Option(metavar="F", help="Multiply each task's CPUs and memory by this.")
    ] = None,
    parallelism: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most slots that an array, an Executor or a streaming flow uses."),
    ] = None,
    time: Annotated[
        str | None, typer.Option("--time", metavar="TIME", help="A new time limit, from each task's start.")
    ] = None,
    step: Annotated[
        str | None, typer.Option("--step", metavar="STEP", help="Only this step of a job file.")
    ] = None,
    gpus: Annotated[str | None, typer.Option("--gpus", hidden=True)] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return once it is in force, and fail if it is refused.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="With --wait, stop waiting after this long.")
    ] = None,
    json: Json = False,
    access: AccessFile = None,
    address: Address = None,
    debug: Debug = False,
) -> None:
    """Change what a job, an application or a pod holds, while its processes keep running.

    Example: slotyard resize 17 --cpus 2 --memory 8Gi --wait
    """
    if gpus is not None:
        raise InvalidRequest(
            "GPUs cannot be resized: a process keeps the devices that it started with\n"
            "submit the job again with the --gpus that it needs"
        )
    if timeout is not None and not wait:
        raise InvalidRequest("--timeout goes with --wait; for the job's time limit, use --time")
    patience = None if timeout is None else parse_duration(timeout, "--timeout")
    request = resize_request(cpus, memory, factor, parallelism, time, step)
    with Client(access, address=address) as client:
        session_of(client).on_outage = outage_notice(say)
        target = find(client, id)
        first, look = _send(client, target, request)
        progress = follow(first, look, _MOMENT_SECONDS)
        _echo_limits(request, progress)
        if request.HasField("time_limit"):
            _warn_of_ending_nodes(client, progress, seconds_of(request.time_limit))
        _remark_on(progress, target, id)
        if wait:
            progress = follow(progress, look, patience)
    if json:
        print_json_array(progress.allocations)
    elif progress.allocations:
        print_table(*wording.allocation_table(progress.allocations))
    elif not progress.ended:
        say("it holds nothing now; the change applies to what it gets from here on")
    _conclude(progress, request, id, wait)


def _conclude(progress: Progress, request: pb.ResizeJobRequest, id: str, wait: bool) -> None:
    if progress.ended and progress.ended.state == JobState.FINISHED:
        say(f"job {progress.ended.id} finished before the resize was complete")
    if progress.stream and progress.parallelism and progress.settled and not progress.ended:
        say(f"job {id} now runs in {streams.slots(progress.stream.slots)}")
    if cause := why_failed(
        progress, request, lambda size: f"slotyard resize {shlex.quote(id)} --memory {size}"
    ):
        if wait:
            raise Refused(cause)
        complain("warning", cause)
    if wait and not progress.settled:
        raise WaitTimeout(f"the resize is not yet in force, and carries on; see `slotyard why {id}`")


def _echo_limits(request: pb.ResizeJobRequest, progress: Progress) -> None:
    """What the table of allocations does not show."""
    if request.size.HasField("memory") and not request.size.memory:
        pending = any(each.granted["memory"] for each in progress.allocations)
        state = "is being lifted" if pending else "is gone"
        say(f"the memory limit {state}: memory is neither limited nor reserved")
    if request.HasField("time_limit"):
        limit = format_duration(seconds_of(request.time_limit))
        say(f"the time limit is now {limit}, from each task's start; tasks that have run longer are stopped")


def _warn_of_ending_nodes(client: Client, progress: Progress, limit: float) -> None:
    held = {allocation.node for allocation in progress.allocations}
    for node in client.nodes():
        if node.name in held and node.time_left is not None and node.time_left < limit:
            complain(
                "warning",
                f"node {node.name} ends in {format_duration(int(node.time_left))}, whatever the limit; "
                "a task that is still running there is then stopped as node-lost",
            )


def _send(
    client: Client, target: Job | Application, request: pb.ResizeJobRequest
) -> tuple[Progress, Callable[[], Progress]]:
    """How far it has got, and the way to look again."""
    if isinstance(target, Application):
        if job := target.status().job:
            return _send(client, client.job(job), request)
        if request.HasField("parallelism") or request.HasField("time_limit"):
            raise InvalidRequest(
                "--parallelism and --time are for jobs, and this is a shim's application\n"
                "for more or fewer pods, change `replicas` and apply the manifest again"
            )
        if request.vertex:
            raise InvalidRequest("--step is for a job file's job, and this is a shim's application")
        return target.resize(request.size), target.resize_progress
    return send_resize(target, request), partial(resize_progress, target, request)


def _remark_on(progress: Progress, target: Job | Application, id: str) -> None:
    growing = [
        each
        for each in progress.changing
        if any(amount > each.granted.get(name, 0) for name, amount in each.wanted.items())
    ]
    if growing and target.why().reason == "not-waiting":
        growing = []  # They have their room.
    if growing:
        say(f"{_count(len(growing), 'allocation')} waiting for room to grow; see `slotyard why {id}`")
    if others := len(progress.changing) - len(growing):
        say(f"{_count(others, 'allocation')} waiting for a node to confirm")
    if progress.surplus:
        say(f"{_count(progress.surplus, 'slot')} surplus; each goes back when its task ends")
    if progress.rescaling and progress.parallelism:
        when = "at a checkpoint, with its state"
        if (held := len(progress.allocations)) < progress.parallelism:
            when = f"as it gets the slots, of which it has {held:,}; see `slotyard why {id}`"
        say(f"it rescales to a parallelism of {progress.parallelism:,} {when}")


def _count(number: int, noun: str) -> str:
    return f"1 {noun} is" if number == 1 else f"{number:,} {noun}s are"
