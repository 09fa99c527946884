"""What the JobManager asks of a dataflow's runner, and what the runner answers. Both are MessagePack.

A `Work` is a task's arguments. A `Report` is the value of a task that finished, and a `Failure` the value of
one that did not. Vertices and edges are named by their positions in the job's spec.
"""

from typing import Final

import msgspec


class Producers(msgspec.Struct, array_like=True, gc=False):
    """Consecutive subtasks of an edge's producer. A partition is named by edge, index and attempt id."""

    first: int
    attempts: list[int]
    nodes: list[int]
    """Positions in `node_names`."""
    node_names: list[str]


class Input(msgspec.Struct, array_like=True, gc=False):
    edge: int
    pipelined: bool
    start: int
    stop: int
    """The subpartitions from `start` and below `stop` are read, of every producer."""
    producers: msgspec.Raw
    """A `Producers`, encoded once for all who read them."""


class Output(msgspec.Struct, array_like=True, gc=False):
    edge: int
    pipelined: bool
    subpartitions: int
    readers: int
    """How many subtasks read each subpartition. It is above 1 only for a broadcast."""
    measured: bool
    """The report must have its sizes."""


class Subtask(msgspec.Struct, array_like=True, gc=False):
    vertex: int
    index: int
    parallelism: int
    attempt: int
    inputs: list[Input]
    outputs: list[Output]
    splits: list[bytes]
    """For a source: consecutive splits, in the order in which they were listed."""


class Committable(msgspec.Struct, array_like=True, gc=False):
    """What the attempt that counts has left for its sinks to publish."""

    vertex: int
    index: int
    data: bytes


class Beginning(msgspec.Struct, array_like=True):
    """What a streaming job is prepared with."""

    parallelism: int
    """The most that it has asked for so far."""
    resume: bytes
    """A checkpoint of the job that it retries. It replaces whatever the flow says to restore from."""


class Start(msgspec.Struct, array_like=True):
    """Where a streaming job's tasks begin."""

    key_groups: int
    checkpoint: bytes
    """The handle of what to restore, or nothing."""
    path: str
    """Where that is, for users."""


class Prepare(msgspec.Struct, tag=True):
    """Runs first, and perhaps more than once: lists the inputs, and readies the sinks."""

    widths: dict[int, int]
    """For each vertex with no input, the most subtasks that it may have. A streaming job has none."""
    streaming: Beginning | None = None


class Run(msgspec.Struct, tag=True):
    """Subtasks that share the slot, and run at once. Producers come before their consumers."""

    subtasks: list[Subtask]
    streaming: Start | None = None


class Commit(msgspec.Struct, tag=True):
    """Runs once all subtasks have finished, and perhaps more than once: publishes the output."""

    committables: list[Committable]
    checkpoint: bytes = b""
    """A streaming job's last. Its tasks may have ended before they had committed what it holds."""
    stopped: bool = False
    """It was stopped at a savepoint, before the end of its input."""


class CleanUp(msgspec.Struct, tag=True):
    """Runs once the job has failed or been cancelled, and perhaps more than once: removes its output."""

    cancelled: bool
    error: str
    checkpoint: bytes = b""
    """A streaming job's last, if it has one of its own. What that holds is committed, and stays."""


Work = Prepare | Run | Commit | CleanUp


class Split(msgspec.Struct, array_like=True, gc=False):
    weight: int
    """About how many bytes reading it yields."""
    data: bytes


class SubtaskResult(msgspec.Struct, omit_defaults=True):
    sizes: dict[int, list[int]] = {}
    """For each measured output, by edge, the bytes of each subpartition."""
    committable: bytes = b""


class Report(msgspec.Struct, omit_defaults=True):
    """What was collected is not here: it is in the blob that the outcome names."""

    subtasks: list[SubtaskResult] = []
    """For a `Run`, in its order."""
    splits: dict[int, list[Split]] = {}
    """For a `Prepare`, by vertex."""
    warning: str = ""
    """A hook raised this."""
    start: Start | None = None
    """For a streaming job's `Prepare`."""


class Failure(msgspec.Struct, omit_defaults=True):
    position: int = 0
    """Which subtask of the `Run` failed."""
    missing: tuple[int, int] | None = None
    """The edge and producer's index of a blocking partition that its node lacks, or that is damaged."""
    unreachable: str = ""
    """A node that could not be read from, or whose pipelined partition broke off."""
    fatal: bool = False
    """No restart could help, as with state that is damaged or does not fit the code."""


encode: Final = msgspec.msgpack.Encoder().encode
