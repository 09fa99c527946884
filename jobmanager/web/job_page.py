"""What one job's page shows. However large the job is, that is a window of its tasks and a few slots."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import groupby
from typing import Final, cast

from aiohttp import web

from jobmanager.execution.plan import JobId, JobPlan
from jobmanager.rpc.job_lookup import find_plan, find_subtask
from jobmanager.rpc.task_listing import task_window
from jobmanager.rpc.withholding import withhold
from jobmanager.scheduling.scheduler import DefaultScheduler
from jobmanager.web.job_graph import graph_of
from jobmanager.web.jobs_page import row_of
from jobmanager.web.visit import Visit, answer
from slotyard.errors import NotFound, Refused
from slotyard.log_lines import select_task
from slotyard.state_words import TASK_WORDS
from slotyard.status_reading import explanation_from_wire, job_from_wire, task_from_wire
from slotyard.wire.v1 import jobs_pb2 as pb

_TASKS: Final = 40
_SLOTS: Final = 8
_LOG_LINES: Final = 200
_LOG_BYTES: Final = 100_000
_READ_BYTES: Final = 8 << 20
"""How much is read in search of the end of very long lines."""
_LOG_SECONDS: Final = 3


async def job(visit: Visit) -> web.Response:
    runtime, office, number = visit.runtime, visit.office, visit.job
    plan = await find_plan(runtime, number)
    asked = _task(visit)
    near = find_subtask(number, plan, asked) if asked else None
    # The row comes first: a page stops asking once that says "ended", so nothing in it may be older.
    live = visit.dispatcher.jobs.get(JobId(number))
    summary = live.summary() if live else await runtime.stored_summary(number)
    row, slots = row_of(summary, live), len(live.slots) if live else 0
    window = await task_window(runtime, number, plan, _TASKS, visit.number("start"), near)
    why = await office.jobs.ExplainJob(pb.GetJobRequest(id=number), visit)
    status = await office.jobs.status_of(number, _SLOTS)
    for task in window.tasks if status.withheld else ():
        withhold(task)
    return answer(
        {
            "now": runtime.now().wall,
            "row": row,
            "status": job_from_wire(status),
            "slots": slots,
            "why": explanation_from_wire(why),
            "graph": await asyncio.to_thread(graph_of, plan, summary),
            "attempts": list(map(task_from_wire, window.tasks)),
            "words": TASK_WORDS,
            "window": {"start": window.start, "size": _TASKS, "total": window.total},
            "can": _abilities(plan, live) if not status.withheld else [],
        }
    )


async def logs(visit: Visit) -> web.Response:
    """The end of a task's log or, with no task, of those of the job's runners."""
    request = pb.ReadLogsRequest(id=visit.job, task=_task(visit), tail=_LOG_LINES)
    if cause := visit.runtime.backlog.cause:
        await visit.office.authority.rights.require_job(visit.job, "read its logs")
        return answer({"pieces": [], "note": f"logs wait until the journal has room: {cause}"})
    chunks: list[pb.LogChunk] = []
    size, note = 0, ""
    reading = cast(AsyncGenerator[pb.ReadLogsResponse, None], visit.office.jobs.ReadLogs(request, visit))
    try:
        async with asyncio.timeout(_LOG_SECONDS), aclosing(reading):
            async for response in reading:
                chunks += (chunk for chunk in response.chunks if chunk.data)
                if (size := size + response.ByteSize()) > _READ_BYTES:
                    break
    except TimeoutError:
        note = "Its node is slow to answer."
    except (Refused, NotFound) as error:
        note = str(error)
    pieces = [
        {
            "stream": pb.LogChunk.Stream.Name(stream).removeprefix("STREAM_").lower(),
            "text": b"".join(chunk.data for chunk in run).decode(errors="replace"),
        }
        for (_, stream), run in groupby(_last_of(chunks), lambda chunk: (chunk.index, chunk.stream))
    ]
    return answer({"pieces": pieces, "note": note, "lines": _LOG_LINES, "reaches_end": size <= _READ_BYTES})


def _last_of(chunks: list[pb.LogChunk]) -> list[pb.LogChunk]:
    kept, room = [], _LOG_BYTES
    for chunk in reversed(chunks):
        chunk.data = chunk.data[-room:]
        kept.append(chunk)
        if not (room := room - len(chunk.data)):
            break
    return kept[::-1]


def _task(visit: Visit) -> pb.TaskSelector | None:
    return select_task(visit.text("task") or None)


def _abilities(plan: JobPlan, live: DefaultScheduler | None) -> list[str]:
    if not live or live.stopping:
        return []
    if plan.label.bound_to:
        return ["cancel"]  # The rest is done to its pod.
    return ["cancel", "resize", "release" if live.graph.held else "hold"]
