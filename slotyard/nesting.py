"""Names the task that this process is part of, so that the JobManager can notice a deadlock."""

import os
from typing import Final

from slotyard.digits import number_in
from slotyard.wire.v1 import jobs_pb2 as pb

DEADLOCK: Final = "deadlock:"
"""How the refusal of a wait that could never end begins."""


def own_waiter() -> pb.Waiter | None:
    """For a call that waits for a job with no limit on the time. None outside a task."""
    names = ("JOB_ID", "SLOT", "NODE", "JOURNAL_ID")
    job, slot, node, journal_id = (os.environ.get(f"SLOTYARD_{name}", "") for name in names)
    if number_in(job) is None or number_in(slot) is None or not (node + journal_id).isprintable():
        return None
    return pb.Waiter(job=int(job), slot=int(slot), node=node, journal_id=journal_id)
