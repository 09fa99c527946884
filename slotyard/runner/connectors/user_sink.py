"""A sink that a user writes, and what runs it in either mode."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any, Generic, TypeVar

import msgspec

from slotyard.runner import values
from slotyard.runner.connectors.streaming import decode_states
from slotyard.runner.program import OperatorFailed, Setting

T = TypeVar("T", contravariant=True)


class Sink(ABC, Generic[T]):
    """Subclass it, and give an instance to `stream.sink`. Each subtask has its own copy."""

    def open(self, index: int) -> None:
        """Comes first, with the subtask's index. Connect here, since the sink itself has to be pickled."""

    @abstractmethod
    def write(self, records: Sequence[T]) -> None: ...

    def prepare(self) -> object:
        """Makes all that was written durable, at each checkpoint.

        To commit in two phases, keep it out of sight, and return a picklable token for `commit`.
        """
        return None

    def commit(self, token: Any) -> None:
        """Publishes what `prepare` staged. It may be repeated, and may run in another process."""
        raise OperatorFailed(
            f"{type(self).__name__}.prepare returned {token!r:.100}, and the sink has no commit\n"
            "define commit(self, token), or return None"
        )

    def close(self) -> None:
        """Comes last, after a failure too. It must keep what `prepare` has staged."""


class FunctionSink(Sink[T]):
    def __init__(self, function: Callable[[T], object]) -> None:
        self._function = function

    def write(self, records: Sequence[T]) -> None:
        for record in records:
            self._function(record)


class _Tokens(msgspec.Struct, tag="sink"):
    index: int
    pending: list[tuple[int, bytes]]
    """Each with the checkpoint that it was prepared for."""


class UserSink:
    def __init__(self, sink: Sink[object], label: str) -> None:
        self._sink = sink
        self.label = label

    def prepare(self, setting: Setting) -> None:
        pass

    def open(self, index: int, setting: Setting) -> "UserWriter":
        return self.open_writer(index, 1, (), setting)

    def commit(self, committables: Sequence[bytes], setting: Setting) -> None:
        self.end(committables, setting)

    def abort(self, setting: Setting) -> None:
        pass

    def begin(self, restored: Sequence[bytes], setting: Setting) -> None:
        decode_states(restored, _Tokens, self.label)

    def open_writer(
        self, index: int, parallelism: int, restored: Sequence[bytes], setting: Setting
    ) -> "UserWriter":
        states = decode_states(restored, _Tokens, self.label)
        self._sink.open(index)
        with ExitStack() as failing:
            failing.callback(self._sink.close)
            self._commit([state for state in states if state.index % parallelism == index])
            failing.pop_all()
        return UserWriter(self._sink, index)

    def end(self, last: Sequence[bytes], setting: Setting) -> None:
        if states := [state for state in decode_states(last, _Tokens, self.label) if state.pending]:
            self._sink.open(0)
            with closing(self._sink):
                self._commit(states)

    def _commit(self, states: list[_Tokens]) -> None:
        for state in sorted(states, key=lambda state: state.index):
            for _, token in state.pending:
                self._sink.commit(pickle.loads(token))


class UserWriter:
    def __init__(self, sink: Sink[object], index: int) -> None:
        self._sink = sink
        self._tokens = _Tokens(index, [])
        self._taken: set[int] = set()

    def write(self, records: list[object]) -> None:
        self._sink.write(records)

    def snapshot(self, checkpoint: int) -> bytes:
        if (token := self._sink.prepare()) is not None:
            self._tokens.pending.append((checkpoint, values.dumps(token)))
        self._taken.add(checkpoint)
        return msgspec.msgpack.encode(self._tokens)

    def completed(self, checkpoint: int) -> None:
        # One that it had no part in is a later attempt's, and lists none of its tokens.
        if checkpoint in self._taken:
            pending = self._tokens.pending
            while pending and pending[0][0] <= checkpoint:
                self._sink.commit(pickle.loads(pending[0][1]))
                del pending[0]
            self._taken = {later for later in self._taken if later > checkpoint}

    def finish(self) -> bytes:
        with closing(self):
            return self.snapshot(0)

    def close(self) -> None:
        self._sink.close()
