"""The public JSON routes. Each makes the call that its verb makes, and answers as `--json` prints."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Final, TypeVar

from aiohttp import web

from jobmanager.web.visit import Visit, answer
from slotyard.status_reading import application_from_wire, job_from_wire, node_from_wire, queue_from_wire
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.v1 import queues_pb2

_Message = TypeVar("_Message")
_MOST_ENDED: Final = 2**31 - 1


async def jobs(visit: Visit) -> web.Response:
    visit.takes_only("ended", "user", "queue")
    ended = visit.number("ended")
    request = pb.ListJobsRequest(
        ended=ended and min(ended, _MOST_ENDED), user=visit.text("user"), queue=visit.text("queue")
    )
    pages = visit.office.jobs.ListJobs(request, visit)
    return await _listing(job_from_wire, [job async for page in pages for job in page.jobs])


async def job(visit: Visit) -> web.Response:
    visit.takes_only()
    return answer(job_from_wire(await visit.office.jobs.GetJob(pb.GetJobRequest(id=visit.job), visit)))


async def nodes(visit: Visit) -> web.Response:
    visit.takes_only()
    found = await visit.office.jobs.ListNodes(pb.ListNodesRequest(), visit)
    return await _listing(node_from_wire, found.nodes)


async def queues(visit: Visit) -> web.Response:
    visit.takes_only()
    found = await visit.office.queues.ListQueues(queues_pb2.ListQueuesRequest(), visit)
    return await _listing(queue_from_wire, found.queues)


async def apps(visit: Visit) -> web.Response:
    visit.takes_only()
    pages = visit.office.queues.ListApplications(queues_pb2.ListApplicationsRequest(), visit)
    return await _listing(application_from_wire, [each async for page in pages for each in page.applications])


async def _listing(convert: Callable[[_Message], object], messages: Sequence[_Message]) -> web.Response:
    """In a thread, since a long one would keep heartbeats waiting."""
    return await asyncio.to_thread(lambda: answer(list(map(convert, messages))))
