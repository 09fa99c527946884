"""Builds a resize request, and follows allocations until they have their new size."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from slotyard import limits
from slotyard.durations import parse_duration
from slotyard.errors import InvalidRequest, Refused, WaitTimeout
from slotyard.options import Duration, whole_number
from slotyard.sizes import exact_size, format_size, parse_cpus, parse_number, parse_size
from slotyard.states import ENDED, JobState
from slotyard.status import Allocation, JobStatus, how_it_ended
from slotyard.stream_status import StreamStatus
from slotyard.wire.checks import check_size, check_word
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import duration

_REFUSALS_SHOWN: Final = 5


@dataclass(frozen=True, slots=True)
class Progress:
    allocations: list[Allocation]
    parallelism: int | None = None
    job: JobStatus | None = None
    earlier_memory: Mapping[str, float] = field(default_factory=dict)
    """For a shim's application, whose multiplier is not reported: what each allocation asked for before."""

    @property
    def ended(self) -> JobStatus | None:
        return self.job if self.job and self.job.state in ENDED else None

    @property
    def changing(self) -> list[Allocation]:
        return [each for each in self.allocations if each.wanted != each.granted and not each.refusal]

    @property
    def stream(self) -> StreamStatus | None:
        return self.job.stream if self.job else None

    @property
    def surplus(self) -> int:
        return max(len(self.allocations) - self.parallelism, 0) if self.parallelism and not self.stream else 0

    @property
    def rescaling(self) -> bool:
        """A streaming job does not yet run with the parallelism that it was given."""
        return bool(self.parallelism and self.stream and self.stream.rescaling)

    @property
    def settled(self) -> bool:
        # A job that is stopping gives its slots back, which must not pass for their having been resized.
        stopping = self.job is not None and self.job.state in (JobState.FAILING, JobState.CANCELLING)
        return bool(self.ended) or not (stopping or self.changing or self.surplus or self.rescaling)


def resize_request(
    cpus: float | str | None,
    memory: int | str | None,
    factor: float | str | None,
    parallelism: int | None,
    time_limit: Duration | None,
    step: str | None = None,
) -> pb.ResizeJobRequest:
    """With no job's id yet."""
    if all(each is None for each in (cpus, memory, factor, parallelism, time_limit)):
        raise InvalidRequest("a resize needs something to change: cpus, memory, factor, parallelism or time")
    request = pb.ResizeJobRequest()
    if step is not None:
        check_word("the step", str(step))
        request.vertex = str(step)
    if cpus is not None:
        request.size.cpus = parse_cpus(cpus, "cpus") / 1000
    if memory is not None:
        request.size.memory = parse_size(memory, "memory")
    if factor is not None:
        request.size.factor = parse_number(factor, "factor", "a number, such as 2 or 0.5")
    check_size(request.size)
    if parallelism is not None:
        request.parallelism = whole_number(parallelism, "parallelism", 1, limits.AMOUNT)
    if time_limit is not None:
        if not (seconds := parse_duration(time_limit, "time")):
            raise InvalidRequest("time must be above zero")
        request.time_limit.CopyFrom(duration(seconds))
    return request


def pauses(timeout: float | None) -> Iterator[float]:
    """The times between looks: short at first, since a resize with room takes milliseconds.

    Looking, rather than the RPC's own `wait`, tells an admitted resize from a lost one when the JobManager
    restarts, and a factor must not be sent twice.
    """
    deadline, pause = time.monotonic() + (float("inf") if timeout is None else timeout), 0.002
    while (left := deadline - time.monotonic()) > 0:
        yield min(pause, left)
        pause = min(pause * 1.5, 0.5)


def follow(progress: Progress, look: Callable[[], Progress], timeout: float | None) -> Progress:
    """Returns when it has settled, or as it is at the timeout."""
    for pause in pauses(timeout):
        if progress.settled:
            break
        time.sleep(pause)
        progress = look()
    return progress


def require_granted(job: int, progress: Progress, request: pb.ResizeJobRequest) -> list[Allocation]:
    if cause := why_failed(progress, request, lambda size: f'job.resize(memory="{size}")'):
        raise Refused(cause)
    if not progress.settled:
        raise WaitTimeout(f"the resize of job {job} is not yet in force, and carries on; why() says why")
    return progress.allocations


def why_failed(progress: Progress, request: pb.ResizeJobRequest, undo: Callable[[str], str]) -> str:
    """Empty if it has not. `undo` words the command that asks for a size of memory."""
    if (job := progress.ended) and job.state != JobState.FINISHED:
        return f"the resize was not complete when job {job.id} {how_it_ended(job)}"
    # A refusal stays on its allocation until the next change of size.
    if not request.HasField("size") or not (refused := refusals(progress.allocations)):
        return ""
    multiplier = progress.job.multiplier if progress.job else 1
    unshrunk = [
        each
        for each in progress.allocations
        if each.refusal
        and each.requested["memory"]
        and not 0 < each.granted["memory"] <= math.ceil(each.requested["memory"] * multiplier)
    ]
    if not unshrunk or not (request.size.HasField("memory") or request.size.HasField("factor")):
        return refused
    kept = max(progress.earlier_memory.get(each.id, each.granted["memory"] / multiplier) for each in unshrunk)
    return (
        f"{refused}\nthe request is now {format_size(int(unshrunk[0].requested['memory']))} all the same: "
        "slots granted later get the smaller size, and tasks that need more are killed\n"
        f"to undo that: {undo(exact_size(round(kept)))}"
    )


def refusals(allocations: Sequence[Allocation]) -> str:
    lines = [
        f"{each.node} refused to resize allocation {each.id}: {each.refusal}"
        for each in allocations
        if each.refusal
    ]
    more = len(lines) - _REFUSALS_SHOWN
    return "\n".join(lines[:_REFUSALS_SHOWN] + [f"and {more:,} more were refused"] * (more > 0))
