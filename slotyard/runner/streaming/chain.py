"""Wires one subtask's operators together, restores them, and takes their snapshots."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import inf
from typing import Final, cast

from slotyard.runner.connectors.streaming import StreamSink, StreamSource
from slotyard.runner.deployment import Subtask
from slotyard.runner.operators.base import Blame, pack
from slotyard.runner.operators.program import load_code
from slotyard.runner.program import OperatorFailed, Setting
from slotyard.runner.streaming.base import (
    Batch,
    Counts,
    MakeOperator,
    Outlet,
    Splits,
    State,
    StreamOperator,
    StreamPlace,
)
from slotyard.runner.streaming.ends import Collect, Write
from slotyard.runner.streaming.files import Saved
from slotyard.runner.streaming.folder import JobFolder
from slotyard.runner.streaming.plan import StreamRole, StreamStep
from slotyard.runner.streaming.restore import Checkpoint
from slotyard.runner.streaming.senders import Sender
from slotyard.runner.streaming.source import Read
from slotyard.runner.values import ATOMS

_NO_STATE: Final = State()


@dataclass(frozen=True, slots=True)
class Round:
    """What the subtasks of one `Run` have in common."""

    folder: JobFolder
    key_groups: int
    restored: Checkpoint | None


class Fanout:
    """Feeds each branch records of its own, so that none sees another's changes."""

    def __init__(
        self, label: str, main: Sequence[StreamOperator], sides: Mapping[str, Sequence[StreamOperator]]
    ) -> None:
        self.watermark = -inf
        self._label = label
        self._main = main
        self._sides = sides
        self._all = [*main, *(each for side in sides.values() for each in side)]

    def emit(self, batch: Batch) -> None:
        self._feed(self._main, batch)

    def emit_side(self, output: str, batch: Batch) -> None:
        self._feed(self._sides.get(output, ()), batch)

    def has_side(self, output: str) -> bool:
        return bool(self._sides.get(output))

    def advance(self, watermark: float) -> None:
        if watermark < inf:
            self.watermark = watermark
        for operator in self._all:
            operator.advance(watermark)

    def set_idle(self, is_idle: bool) -> None:
        for operator in self._all:
            operator.set_idle(is_idle)

    def set_splits(self, splits: Splits) -> None:
        for operator in self._all:
            operator.set_splits(splits)

    def _feed(self, branches: Sequence[StreamOperator], batch: Batch) -> None:
        for branch in branches[:-1]:
            branch.push(batch if isinstance(branch, Sender | Collect) else self._copy(batch))
        if branches:
            branches[-1].push(batch)

    def _copy(self, batch: Batch) -> Batch:
        if ATOMS.issuperset(map(type, batch.records)):
            return replace(batch)
        with Blame(self._label, batch.origin):
            return replace(batch, records=pickle.loads(pack(batch.records)))


class Chain:
    def __init__(
        self,
        steps: Sequence[StreamStep],
        subtask: Subtask,
        shared: Round,
        setting: Setting,
        outlets: Mapping[int, Outlet],
        closing: ExitStack,
    ) -> None:
        self._steps = steps
        self._shared = shared
        self._setting = setting
        self._closing = closing
        restored = shared.restored
        self.counts = restored.counts() if restored and subtask.vertex == subtask.index == 0 else Counts()
        is_own = restored and restored.metadata.run == setting.run
        self._restored_watermark = restored.watermark(subtask.vertex) if restored and is_own else -inf
        self._fanouts: list[Fanout] = []
        made: dict[int, StreamOperator] = {}
        for position, step in reversed(list(enumerate(steps))):
            sides = {name: [made[each] for each in feeds] for name, feeds in step.sides.items()}
            out = Fanout(step.label, [made[each] for each in step.feeds], sides)
            self._fanouts.append(out)
            place = StreamPlace(
                step.label, out, subtask.index, subtask.parallelism, shared.key_groups, self.counts, outlets
            )
            made[position] = self._make(step, place)
        self._operators = [made[position] for position in range(len(steps))]
        self._timed = [each for each in self._operators if type(each).due is not StreamOperator.due]
        self.root = made[0]

    @property
    def watermark(self) -> float:
        return max(self._restored_watermark, *(each.watermark for each in self._fanouts))

    def due(self) -> float:
        return min([each.due() for each in self._timed], default=inf)

    def tick(self, now: float) -> None:
        for operator in self._timed:
            if operator.due() <= now:
                operator.tick(now)

    def finish(self) -> None:
        self._timed = []
        self.root.advance(inf)
        for operator in self._operators:
            operator.finish()

    def flush(self) -> None:
        for operator in self._operators:
            operator.flush()

    def snapshot(self, checkpoint: int) -> dict[str, Saved]:
        states = {}
        for step, operator in zip(self._steps, self._operators, strict=True):
            if step.state:
                with _blamed(step.label):
                    state = (
                        operator.stage(checkpoint)
                        if isinstance(operator, Read | Write)
                        else operator.snapshot()
                    )
                states[step.name] = Saved(step.state, state or _NO_STATE)
        return states

    def completed(self, checkpoint: int) -> None:
        for operator in self._operators:
            operator.completed(checkpoint)

    def _make(self, step: StreamStep, place: StreamPlace) -> StreamOperator:
        restored, setting = self._shared.restored, self._setting
        state = restored.state(step.name, step.state, place.index, place.parallelism) if restored else None
        arguments = place.index, place.parallelism, state.union if state else [], setting
        operator: StreamOperator
        with Blame(step.label):
            if step.role is StreamRole.SOURCE:
                reader = cast("StreamSource", load_code(step.code)).open_reader(*arguments)
                self._closing.callback(reader.close)
                return Read(reader, step.skips_unreadable, place)
            if step.role is StreamRole.SINK:
                writer = cast("StreamSink", load_code(step.code)).open_writer(*arguments)
                self._closing.callback(writer.close)
                return Write(writer, place)
            if step.role is StreamRole.COLLECT:
                operator = Collect(self._shared.folder.path, setting, place)
            else:
                operator = cast("MakeOperator", load_code(step.code))(place)
        if state:
            with _blamed(step.label):
                operator.restore(state)
        return operator


@contextmanager
def _blamed(label: str) -> Iterator[None]:
    """For code that may or may not name its operator itself."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OperatorFailed) and str(error).startswith(f"operator {label} "):
            raise
        with Blame(label):
            raise
