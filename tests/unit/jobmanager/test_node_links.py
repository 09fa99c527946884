"""Fetching a page of logs from a node."""

import asyncio
from types import SimpleNamespace

import pytest

from jobmanager.rpc.node_links import NodeLinks
from slotyard.wire.v1 import taskmanagers_pb2 as pb


class Gateway:
    instance = SimpleNamespace(name="lab5")


def test_a_reader_that_is_cancelled_as_its_page_arrives_stops():
    """Revoking a token cancels its calls once. One that missed it would go on following the logs."""

    async def race():
        gateway = Gateway()
        dispatcher = SimpleNamespace(gateways={"lab5": gateway})
        links = NodeLinks(
            SimpleNamespace(journal=SimpleNamespace(epoch=1), node_wakers={}, dispatcher=dispatcher)
        )
        link = links.open(gateway)
        reader = asyncio.create_task(links.fetch_logs("lab5", pb.FetchLogs()))
        await asyncio.sleep(0)
        links.deliver(pb.LogPage(request=link.errands[0].fetch_logs.request, parts=[pb.LogPart()]))
        reader.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reader

    asyncio.run(race())
