"""A streaming job's figures in plain words."""

from datetime import UTC, datetime
from typing import Final

from slotyard.durations import format_duration
from slotyard.sizes import format_size
from slotyard.states import JobState
from slotyard.status import JobStatus
from slotyard.stream_status import Checkpoint, StreamMetrics, StreamStatus

HEADINGS: Final = ("RECORDS/S", "WATERMARK", "BACK-PRESSURE", "LAG")


def cells(metrics: StreamMetrics | None) -> list[str]:
    """One for each heading."""
    if metrics is None:
        return [""] * len(HEADINGS)
    rate = metrics.records_per_second
    return [
        f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}",
        "" if metrics.watermark is None else _event_time(metrics.watermark),
        f"{metrics.back_pressure:.0%}",
        "" if metrics.lag is None else f"{metrics.lag:,}",
    ]


def details(job: JobStatus, stream: StreamStatus) -> list[tuple[str, str]]:
    rate, watermark, pressure, lag = cells(stream.metrics)
    return [
        ("stream", f"{rate} records/s in {slots(stream.slots)}, back-pressure {pressure}" if rate else ""),
        ("watermark", watermark),
        ("lag", lag and f"{lag} unread (records, or bytes of files)"),
        ("records", f"{stream.late_records:,} late, {stream.bad_records:,} bad"),
        ("checkpoint", _checkpoint(job, latest) if (latest := stream.last_checkpoint) else "none"),
        ("restored", f"from {stream.restored_from}" if stream.restored_from else ""),
        ("rescaled", _how_often(stream.rescales, stream.last_rescale) if stream.rescales else ""),
        ("restarts", _how_often(job.restarts, stream.last_restart)),
    ]


def slots(count: int) -> str:
    return f"{count:,} slot{'s' * (count != 1)}"


def _how_often(count: int, cause: str | None) -> str:
    if not (count and cause):
        return f"{count:,}"
    return f"once: {cause}" if count == 1 else f"{count:,} times, most recently: {cause}"


def _checkpoint(job: JobStatus, latest: Checkpoint) -> str:
    # With no age from the JobManager, this machine's clock will do.
    age = max((datetime.now(UTC) - latest.completed).total_seconds(), 0) if latest.age is None else latest.age
    where = "deleted when the job finished" if job.state == JobState.FINISHED else latest.path
    return (
        f"number {latest.id:,}, {format_duration(age)} ago, {format_size(latest.size)}, "
        f"took {format_duration(latest.duration)}\n{where}"
    )


def _event_time(seconds: float) -> str:
    """Event times are the user's own numbers, and need not be dates."""
    if not 10**8 <= seconds < 10**10:
        return f"{seconds:,.15g}"
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
