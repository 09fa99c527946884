"""Launches a task of the node's own, by the path that jobs' tasks take."""

import asyncio
import os
import sys
from contextlib import suppress
from typing import Final

from slotyard.daemon import first_to_end
from slotyard.resources import VCORE, Resources
from slotyard.states import Reason
from slotyard.wire.v1 import jobs_pb2
from slotyard.wire.v1 import taskmanagers_pb2 as pb
from slotyard.wire.values import resources_to_wire
from taskmanager.outbox import Outbox
from taskmanager.slot import Slot
from taskmanager.slot_table import Deployment

ALLOCATION: Final = 0
"""The JobManager counts from 1."""
_SECONDS: Final = 30
_ENDING_SECONDS: Final = 5
"""Enough for a stuck keeper to be killed. One that a stuck parent has yet to fork is given up."""
_SHELL: Final = "/bin/sh"


def descriptor() -> pb.SlotDescriptor:
    vertex = jobs_pb2.Vertex()
    # Commands still run after an upgrade has removed this Python, or if it needs root's environment.
    has_shell = os.path.exists(_SHELL)
    vertex.command.argv.extend([_SHELL, "-c", ":"] if has_shell else [sys.executable, "-I", "-S", "-c", ""])
    granted = resources_to_wire(Resources({VCORE: 1000}))
    return pb.SlotDescriptor(granted=granted, vertex=vertex.SerializeToString(), time_limit=_SECONDS)


async def run(slot: Slot, outbox: Outbox) -> str:
    """Returns why it failed, or "". The slot reports to this outbox, and is used up."""
    cause = ""

    async def hear() -> None:
        nonlocal cause
        while await outbox.wake.wait():
            outbox.wake.clear()
            for item in outbox.take():
                if item.HasField("outcomes"):
                    detail = item.outcomes.details[0]
                    # A node that is only slow, or is being stopped, is not broken.
                    if detail.reason not in (Reason.TIME_LIMIT, Reason.SIGNAL):
                        cause = detail.message
                    slot.release()

    slot.submit(Deployment([(0, 0, b"0", 0)], []))
    running = asyncio.create_task(slot.run())
    try:
        await first_to_end(asyncio.wait([running]), hear())
    finally:
        # Even when this is cancelled, its keeper must have gone before its cgroup and directory do.
        slot.release(at_once=True)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ENDING_SECONDS):
                    await running
        finally:
            await slot.guard.close()
    return cause
