"""What the operators expect of a source and of a sink. Both are made by the client, and pickled."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from slotyard.runner.deployment import Split
from slotyard.runner.program import Setting


class Records(NamedTuple):
    origin: str
    """Where they come from, for errors, as in "logs/a.log"."""
    records: list[object]


class Source(Protocol):
    def list_splits(self, width: int) -> list[Split]:
        """Cuts the input so that up to `width` subtasks, each with a run of splits, get even shares."""

    def read(self, split: bytes) -> Iterator[Records]:
        """In batches small enough to stay in a processor's cache."""


class SinkWriter(Protocol):
    def write(self, records: list[object]) -> None: ...

    def finish(self) -> bytes:
        """Makes what was written durable, and says what there is to commit."""


class Sink(Protocol):
    """`prepare`, `commit` and `abort` may each be repeated, and may be cut short at any point."""

    def prepare(self, setting: Setting) -> None: ...

    def open(self, index: int, setting: Setting) -> SinkWriter: ...

    def commit(self, committables: Sequence[bytes], setting: Setting) -> None:
        """Publishes these, in the order of their subtasks, and removes what other attempts left."""

    def abort(self, setting: Setting) -> None:
        """Removes all that the job wrote, even what a commit had published."""
