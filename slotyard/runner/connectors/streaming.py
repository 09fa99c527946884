"""What a streaming subtask expects of a source and of a sink. Both are made by the client, and pickled.

Their state is union state: `restored` holds the snapshots of all subtasks of the checkpoint, in any order and
whatever the parallelism was. It is empty at a fresh start. One thread calls all methods of a reader or
writer. Problems that users can mend are raised as `OperatorFailed`.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from slotyard.runner.program import OperatorFailed, Setting

S = TypeVar("S", bound=msgspec.Struct)


class Unreadable(NamedTuple):
    """A record that its format could not decode. The flow's policy for bad records applies to it."""

    raw: object
    problem: str
    """What is wrong, and then the way out. It does not name the position."""


class Polled(NamedTuple):
    split: str
    """A file or a partition. Event times rise within one, so each has a watermark of its own."""
    records: list[object]
    """The caller's to keep. It is empty if the reader only made headway, or has something unreadable."""
    locate: Callable[[int], str]
    """The position of the record at this index, as in "logs/a.log:17". It stays valid after later polls."""
    unreadable: Unreadable | None = None
    """It comes alone, and is at `locate(0)`."""


class SourceReader(Protocol):
    """One subtask's share of the splits. It finds new ones itself, while it is polled."""

    @property
    def ended(self) -> bool:
        """No poll will return anything again."""

    def poll(self, most: int) -> Polled | None:
        """Up to `most` records of one split, or at once None if there are none for now."""

    def splits(self) -> Collection[str]:
        """Those that may yet yield records, begun or not, and so hold the watermark back. It is cheap."""

    def idle(self) -> Collection[str]:
        """Those of `splits` that are waiting for records to arrive, as opposed to waiting for their turn."""

    def lag(self) -> int | None:
        """How many records wait to be read, if it can tell."""

    def snapshot(self, checkpoint: int) -> bytes:
        """The positions after all that it has returned."""

    def completed(self, checkpoint: int) -> None:
        """The checkpoint is in the journal. Calls may repeat, and may skip checkpoints."""

    def close(self) -> None: ...


class StreamSource(Protocol):
    def check(self) -> None:
        """Fails the job's `Prepare` if the input is not there."""

    def open_reader(
        self, index: int, parallelism: int, restored: Sequence[bytes], setting: Setting
    ) -> SourceReader: ...


class StreamWriter(Protocol):
    def write(self, records: list[object]) -> None: ...

    def snapshot(self, checkpoint: int) -> bytes:
        """Makes all that was written durable, and lists whatever is not yet committed."""

    def completed(self, checkpoint: int) -> None:
        """Commits what that snapshot listed, if this writer took it. Calls may repeat, and may skip."""

    def close(self) -> None:
        """Commits nothing. It is called after a failure too."""


class StreamSink(Protocol):
    """`begin`, `open_writer` and `end` may each be repeated, and may be cut short at any point."""

    def begin(self, restored: Sequence[bytes], setting: Setting) -> None:
        """In the job's `Prepare`, with the state of the savepoint that it starts from."""

    def open_writer(
        self, index: int, parallelism: int, restored: Sequence[bytes], setting: Setting
    ) -> StreamWriter:
        """First commits this subtask's share of what `restored` lists."""

    def end(self, last: Sequence[bytes], setting: Setting) -> None:
        """In `Commit` and `CleanUp`: commits what the last checkpoint lists, and drops all else."""


def decode_states(restored: Sequence[bytes], kind: type[S], label: str) -> list[S]:
    """Each connector's state has a tag of its own, since a savepoint is matched by name alone."""
    try:
        return [msgspec.msgpack.decode(state, type=kind) for state in restored]
    except msgspec.DecodeError:
        raise OperatorFailed(
            f"the state saved for {label} is that of another kind of source or sink\n"
            "give this one a new name=, and pass allow_dropped_state=True to let the old state go"
        ) from None
