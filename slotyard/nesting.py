"""Names the task that this process is part of, so that the JobManager can notice a deadlock."""

import os
from typing import Final

from slotyard.wire.v1 import jobs_pb2 as pb

DEADLOCK: Final = "deadlock:"
"""How the refusal of a wait that could never end begins."""


def own_waiter() -> pb.Waiter | None:
    """For a call that waits for a job with no limit on the time. None outside a task."""
    names = ("JOB_ID", "SLOT", "NODE", "JOURNAL_ID")
    job, slot, node, journal_id = (os.environ.get(f"SLOTYARD_{name}", "") for name in names)
    if not (_is_id(job) and _is_id(slot) and (node + journal_id).isprintable()):
        return None
    return pb.Waiter(job=int(job), slot=int(slot), node=node, journal_id=journal_id)


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 19
