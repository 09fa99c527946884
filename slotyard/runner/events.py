"""What the JobManager and the runners of a streaming dataflow tell each other. All are MessagePack.

A checkpoint is triggered at the sources, acknowledged by every subtask, sealed by one runner, journalled, and
then settled. Only one is under way at a time, and ids only grow. Any event can be lost with a connection: the
JobManager then aborts the checkpoint, and repeats its latest `Settled`.
"""

import msgspec

from slotyard.runner.deployment import Committable


class Trigger(msgspec.Struct, tag=True):
    """Has each source of the slot send the checkpoint's barrier."""

    checkpoint: int
    pause: bool
    """Nothing is to follow the barrier, from a source or a timer, until the checkpoint is settled."""


class Seal(msgspec.Struct, tag=True):
    """Has one runner write the metadata that makes the checkpoint whole."""

    checkpoint: int
    parts: list[Committable]
    """Each subtask's handle."""
    savepoint: str
    """A directory to make a copy in too, or nothing."""


class Settled(msgspec.Struct, tag=True):
    """It may be repeated, and may skip checkpoints."""

    up_to: int
    """No checkpoint up to this one is still under way."""
    completed: int
    """The latest that is in the journal, or 0. Any later one was aborted."""
    end: bool
    """Each subtask is to commit what `completed` holds, and return. They finish in any order."""
    prune: bool
    """This runner is the one to delete old checkpoints."""


Order = Trigger | Seal | Settled


class Acknowledged(msgspec.Struct, tag=True):
    """One subtask's state is durable."""

    checkpoint: int
    vertex: int
    index: int
    handle: bytes
    size: int


class Declined(msgspec.Struct, tag=True):
    """A part of the checkpoint, or its metadata, could not be written. It counts as a failure of the job."""

    checkpoint: int
    message: str


class Sealed(msgspec.Struct, tag=True):
    checkpoint: int
    handle: bytes
    """All that a later task needs to find and verify it."""
    path: str
    savepoint: str = ""
    """The copy's path."""
    savepoint_error: str = ""


class Gauge(msgspec.Struct, omit_defaults=True):
    """One subtask, which has restored its state."""

    vertex: int
    index: int
    records_per_second: float = 0
    """What a source read, or another subtask received."""
    back_pressure: float = 0
    watermark: float | None = None
    """Seconds since 1970, once it is finite."""
    lag: int | None = None
    late: int = 0
    bad: int = 0
    """Both are kept in its state, so that the job's sum outlasts a restart or a rescale."""
    drained: bool = False
    """All of its input has ended, and it has emitted all that it ever will. It still takes checkpoints."""


class Progress(msgspec.Struct, tag=True):
    """Sent each second, and at once when a subtask has been restored or has drained."""

    gauges: list[Gauge]


Notice = Acknowledged | Declined | Sealed | Progress
