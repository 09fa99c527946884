"""What a streaming operator is: the batches and signals that reach it, and how its state is kept.

All of an operator's methods are called from one thread, and none from inside another. Times are seconds since
1970. A watermark `w` says that no more records are expected with a time below `w`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple, Protocol

from slotyard.runner.operators.base import Blame


@dataclass(slots=True)
class Batch:
    """It is never empty. Its receiver may keep or change the records, but none of the lists."""

    records: list[object]
    origin: str = ""
    """Where the source read them, for errors."""
    times: list[float] | None = None
    """Each record's event time."""
    keys: list[object] | None = None
    """Each record's key. A keyed edge needs them, and is quickest if they are the same list as `records`."""
    split: str = ""
    """The part of the source that they come from, in the source's own chain. Each has a watermark."""
    edge: int = -1
    """For the first operator of a chain, the edge that they came by."""
    locate: Callable[[int], str] | None = None
    """The source position of the record at an index, as in "logs/a.log:17". It does not cross an edge."""


@dataclass(slots=True)
class State:
    """One operator's, in one subtask."""

    keyed: dict[int, bytes] = field(default_factory=dict)
    """By key group. Each is restored by the subtask that then owns the group."""
    items: list[bytes] = field(default_factory=list)
    """After a rescale, those of all subtasks are dealt out evenly."""
    union: list[bytes] = field(default_factory=list)
    """Every subtask restores those of all."""


@dataclass(slots=True)
class Counts:
    """Operators add to them. They are checkpointed, and shown in the job's status."""

    late: int = 0
    bad: int = 0


class Splits(NamedTuple):
    open: frozenset[str]
    """Those that may yet yield records."""
    starved: frozenset[str]
    """Those of them that wait for records to arrive, and not for their turn."""


class Downstream(Protocol):
    """The operators that one feeds. Batches go to one output, and signals to all."""

    def emit(self, batch: Batch) -> None: ...

    def emit_side(self, output: str, batch: Batch) -> None:
        """Drops it if nothing reads that side output."""

    def has_side(self, output: str) -> bool: ...

    def advance(self, watermark: float) -> None: ...

    def set_idle(self, is_idle: bool) -> None: ...

    def set_splits(self, splits: Splits) -> None: ...


class Outlet(Protocol):
    """One subtask's end of an edge."""

    @property
    def width(self) -> int:
        """How many subpartitions it has."""

    def put(self, subpartition: int, batch: Batch) -> None:
        """Packs it now. It is sent before any later signal, and at once if the subtask has no more to do."""

    def advance(self, watermark: float) -> None: ...

    def set_idle(self, is_idle: bool) -> None: ...


@dataclass(frozen=True, slots=True)
class StreamPlace:
    """One operator's surroundings in one subtask."""

    label: str
    out: Downstream
    index: int = 0
    parallelism: int = 1
    key_groups: int = 128
    counts: Counts = field(default_factory=Counts)
    outlets: Mapping[int, Outlet] = field(default_factory=dict)
    """By edge."""


class StreamOperator:
    def __init__(self, place: StreamPlace) -> None:
        self.place = place

    def restore(self, state: State) -> None:
        """Comes first, if the checkpoint has state under this operator's name. It must not emit."""

    def push(self, batch: Batch) -> None:
        raise NotImplementedError

    def advance(self, watermark: float) -> None:
        """Watermarks only rise, and start from -inf again after a restore. The last, at the end, is inf."""
        self.place.out.advance(watermark)

    def set_idle(self, is_idle: bool) -> None:
        """An idle stream does not hold back the watermark of those that it joins."""
        self.place.out.set_idle(is_idle)

    def set_splits(self, splits: Splits) -> None:
        """In a source's chain, whenever they change."""
        self.place.out.set_splits(splits)

    def due(self) -> float:
        """When, by the clock, it next wants `tick`. It is asked after every batch, so it must be quick."""
        return inf

    def tick(self, now: float) -> None:
        """Fires what is due. Never called once `finish` has been."""

    def finish(self) -> None:
        """The input has ended: emits all that it still holds. It follows `advance(inf)`.

        Snapshots go on afterwards. If one is restored, this is called again, and must not repeat itself.
        """

    def flush(self) -> None:
        """Comes before each barrier is passed on. It may emit what it would rather not snapshot."""

    def snapshot(self) -> State | None:
        """None if it keeps no state. The bytes are written in the background."""
        return None

    def completed(self, checkpoint: int) -> None:
        """That checkpoint will not be rolled back. Some may be skipped."""

    def blame(self, origin: str = "") -> Blame:
        return Blame(self.place.label, origin)


MakeOperator = Callable[[StreamPlace], StreamOperator]
