"""A source that a user writes, and what runs it in either mode."""

import pickle
import threading
import time
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import Any, Final, Generic, TypeVar

import msgspec

from slotyard import limits
from slotyard.runner import values
from slotyard.runner.connectors.base import Records
from slotyard.runner.connectors.streaming import Polled, decode_states
from slotyard.runner.deployment import Split
from slotyard.runner.program import OperatorFailed, Setting

T = TypeVar("T", covariant=True)

MOST_SPLITS: Final = 1024
READ_AHEAD: Final = 1024
_WEIGHT: Final = 1024 * limits.MIB
"""A split's size is unknown, so each is taken to be worth a subtask."""


class Source(ABC, Generic[T]):
    """Subclass it, and give an instance to `flow.source`. Splits and positions are of your own types."""

    watch: float | None = None
    """Seconds between calls of `splits`. If it is set, the source never ends."""

    def splits(self) -> Iterable[int | str]:
        """The parts that can be read side by side. Every subtask asks, and takes its share."""
        return [0]

    @abstractmethod
    def read(self, split: Any, position: Any) -> Iterable[tuple[T, object]]:
        """Yields each record with the position to resume from after it. At first `position` is None.

        It has a thread of its own, and may block. A position must be picklable, and must not change later.
        """

    def acknowledge(self, split: Any, position: Any) -> None:
        """A completed checkpoint holds this position, so what comes before it will not be asked for again."""


class FunctionSource(Source[T]):
    def __init__(self, function: Callable[[], Iterable[T]]) -> None:
        self._function = function

    def read(self, split: int, position: None) -> Iterator[tuple[T, object]]:
        for record in self._function():
            yield record, None


class _Position(msgspec.Struct, array_like=True):
    split: int | str
    pickled: bytes
    ended: bool


class _Positions(msgspec.Struct, tag="source"):
    splits: list[_Position]


class UserSource:
    def __init__(self, source: Source[object], label: str) -> None:
        self._source = source
        self.label = label

    def list_splits(self, width: int) -> list[Split]:
        if self._source.watch is not None:
            raise OperatorFailed(f'{self.label} has a watch, so it never ends\npass mode="streaming" to Flow')
        return [Split(_WEIGHT, msgspec.msgpack.encode(split)) for split in _listed(self._source)]

    def read(self, split: bytes) -> Iterator[Records]:
        pairs = iter(self._source.read(msgspec.msgpack.decode(split), None))
        while records := [_checked(pair)[0] for pair in islice(pairs, READ_AHEAD)]:
            yield Records("", records)

    def check(self) -> None:
        _listed(self._source)

    def open_reader(
        self, index: int, parallelism: int, restored: Sequence[bytes], setting: Setting
    ) -> "UserReader":
        saved = [each for state in decode_states(restored, _Positions, self.label) for each in state.splits]
        return UserReader(self._source, self.label, index, parallelism, saved)


class _Fetcher:
    """Reads one split ahead, so that a source that blocks never holds up a checkpoint."""

    def __init__(self, source: Source[object], split: int | str, position: object) -> None:
        self.split = split
        self.position = position
        self.pairs: deque[tuple[object, object]] = deque()
        self.ended = False
        self.error: BaseException | None = None
        self._room = threading.Event()
        self._stopped = False
        threading.Thread(target=self._run, args=(source,), name=f"split-{split}", daemon=True).start()

    def take(self, most: int) -> list[tuple[object, object]]:
        taken = list(map(deque.popleft, repeat(self.pairs, min(most, len(self.pairs)))))
        self.position = taken[-1][1]
        self._room.set()
        return taken

    def stop(self) -> None:
        self._stopped = True
        self._room.set()

    def _run(self, source: Source[object]) -> None:
        try:
            pairs = source.read(self.split, self.position)
            for pair in pairs:
                self.pairs.append(_checked(pair))
                while len(self.pairs) >= READ_AHEAD and not self._stopped:
                    self._room.wait()
                    self._room.clear()
                if self._stopped:
                    break
            if isinstance(pairs, Generator):
                pairs.close()
            self.ended = True
        except BaseException as error:  # The subtask raises it, after the records that came before it.
            self.error = error


class UserReader:
    def __init__(
        self, source: Source[object], label: str, index: int, parallelism: int, saved: list[_Position]
    ) -> None:
        self._source = source
        self._label = label
        self._index = index
        self._parallelism = parallelism
        self._resting = {each.split: each for each in saved if self._owns(each.split)}
        """Those that have ended, or are not listed for now."""
        self._fetchers: dict[str, _Fetcher] = {}
        self._taken: dict[int, list[_Position]] = {}
        self._next_listing = 0.0
        self._list()

    @property
    def ended(self) -> bool:
        return self._source.watch is None and not self._fetchers

    def poll(self, most: int) -> Polled | None:
        if self._source.watch is not None and time.monotonic() >= self._next_listing:
            self._list()
        for name, fetcher in self._fetchers.items():
            # Read before the records, since its thread may add the last of them at any moment.
            ended, error = fetcher.ended, fetcher.error
            if fetcher.pairs:
                self._fetchers[name] = self._fetchers.pop(name)  # It goes to the back of the line.
                pairs = fetcher.take(most)
                return Polled(name, [pair[0] for pair in pairs], partial(_locate, name, pairs))
            if error:
                raise error
            if ended:
                self._resting[fetcher.split] = _save(self._fetchers.pop(name), ended=True)
                return Polled(name, [], str)
        return None

    def splits(self) -> Collection[str]:
        return self._fetchers.keys()

    def idle(self) -> Collection[str]:
        return [name for name, fetcher in self._fetchers.items() if not fetcher.pairs]

    def lag(self) -> int | None:
        return None

    def snapshot(self, checkpoint: int) -> bytes:
        splits = [*self._resting.values(), *(_save(each, ended=False) for each in self._fetchers.values())]
        self._taken[checkpoint] = splits
        return msgspec.msgpack.encode(_Positions(splits))

    def completed(self, checkpoint: int) -> None:
        for each in self._taken.get(checkpoint, ()):
            if (position := pickle.loads(each.pickled)) is not None:
                self._source.acknowledge(each.split, position)
        self._taken = {later: each for later, each in self._taken.items() if later > checkpoint}

    def close(self) -> None:
        for fetcher in self._fetchers.values():
            fetcher.stop()

    def _owns(self, split: int | str) -> bool:
        number = split if isinstance(split, int) else zlib.crc32(split.encode())
        return number % self._parallelism == self._index

    def _list(self) -> None:
        listed = dict.fromkeys(filter(self._owns, _listed(self._source)))
        self._next_listing = time.monotonic() + (self._source.watch or 0)
        self._resting = {
            split: saved for split, saved in self._resting.items() if split in listed or not saved.ended
        }
        for split in listed:
            name, saved = f"{self._label} split {split!r}", self._resting.get(split)
            if name in self._fetchers or (saved and saved.ended):
                continue
            if len(self._fetchers) >= MOST_SPLITS:
                raise OperatorFailed(
                    f"{self._label} has more than {MOST_SPLITS:,} open splits for one subtask, the limit\n"
                    "list fewer and larger ones, or raise the parallelism"
                )
            self._resting.pop(split, None)
            position = pickle.loads(saved.pickled) if saved else None
            self._fetchers[name] = _Fetcher(self._source, split, position)


def _listed(source: Source[object]) -> list[int | str]:
    splits = source.splits()
    if isinstance(splits, str | bytes) or not isinstance(splits, Iterable):
        raise OperatorFailed(f"splits() returned {splits!r:.100}\nreturn a list of integers or strings")
    listed = list(splits)
    for split in listed:
        if type(split) not in (int, str):
            raise OperatorFailed(f"splits() listed {split!r:.100}\nname each by an integer or a string")
    return list(dict.fromkeys(listed))


def _checked(pair: object) -> tuple[object, object]:
    if type(pair) is not tuple or len(pair) != 2:
        raise OperatorFailed(
            f"read() yielded {pair!r:.100}, not (record, position)\n"
            "yield None as the position if there is none, or give flow.source a function that yields records"
        )
    return pair


def _save(fetcher: _Fetcher, *, ended: bool) -> _Position:
    return _Position(fetcher.split, values.dumps(fetcher.position), ended)


def _locate(name: str, pairs: list[tuple[object, object]], index: int) -> str:
    position = pairs[index][1]
    return name if position is None else f"{name}, position {position!r:.100}"
