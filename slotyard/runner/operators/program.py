"""Loads a dataflow, and runs its chains, its sinks' commits and its hooks."""

import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Final, cast

import msgspec

from slotyard import limits
from slotyard.runner import values
from slotyard.runner.connectors.base import Sink, Source
from slotyard.runner.deployment import CleanUp, Commit, Prepare, Report, Subtask, encode
from slotyard.runner.operators.base import Blame, Emit, Operator, Place, describe, drop_own_frames
from slotyard.runner.operators.outputs import Write
from slotyard.runner.operators.plan import Plan, Role, Step
from slotyard.runner.operators.transforms import fork
from slotyard.runner.program import Exchange, OperatorFailed, Program, Setting
from slotyard.runner.streaming.plan import StreamPlan

DEFAULT_BUDGET: Final = 256 * limits.MIB
"""For a slot with no limit on memory. One with a limit gives a quarter of it."""

_loading: Final = threading.Lock()
"""A class that travels by value is incomplete while it is being unpickled, and all threads share it."""


def load(code: bytes, blobs: Path) -> Program | StreamPlan:
    values.blob_directory = str(blobs)
    modules, plan = pickle.loads(code)
    # Last, so that a module which the node has at the submitter's path is used from there.
    if modules and str(blobs / modules) not in sys.path:
        sys.path.append(str(blobs / modules))
    loaded = pickle.loads(plan)
    return loaded if isinstance(loaded, StreamPlan) else _Dataflow(loaded)


class _Dataflow:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def prepare(self, work: Prepare, setting: Setting) -> Report:
        report = Report(warning=call_hook(self._plan.hooks, "on_created"), splits={})
        for vertex, width in work.widths.items():
            step = self._plan.chains[vertex][0]
            with Blame(step.label):
                report.splits[vertex] = cast("Source", load_code(step.code)).list_splits(width)
        for _, _, step in self._sinks():
            with Blame(step.label):
                cast("Sink", load_code(step.code)).prepare(setting)
        return report

    def run(self, subtask: Subtask, exchange: Exchange, collected: BinaryIO, setting: Setting) -> bytes:
        steps = self._plan.chains[subtask.vertex]
        holders = sum(step.role is Role.HOLDER for step in steps)
        budget = self._plan.budget or setting.memory // 4 or DEFAULT_BUDGET
        share = budget // (max(setting.sharers, 1) * max(holders, 1))
        operators: dict[int, Operator] = {}
        for position, step in reversed(list(enumerate(steps))):
            emit = fork(step.label, [operators[each] for each in step.feeds]) if step.feeds else _nowhere
            if step.role is Role.SOURCE:
                _read(step, subtask.splits, emit)
            else:
                place = Place(step.label, emit, subtask, exchange, collected, share, setting.spill)
                operators[position] = _make(step, place, setting)
        for frame in exchange.read() if 0 in operators else ():
            operators[0].receive(frame.edge, frame.data)
        for operator in reversed(operators.values()):
            operator.finish()
        written = {at: each.committable for at, each in operators.items() if isinstance(each, Write)}
        return encode(written) if written else b""

    def commit(self, work: Commit, setting: Setting) -> Report:
        written = [
            (each.vertex, msgspec.msgpack.decode(each.data, type=dict[int, bytes]))
            for each in sorted(work.committables, key=lambda each: each.index)
            if each.data
        ]
        for vertex, position, step in self._sinks():
            with Blame(step.label):
                own = [committables[position] for writer, committables in written if writer == vertex]
                cast("Sink", load_code(step.code)).commit(own, setting)
        return Report(warning=call_hook(self._plan.hooks, "on_finished"))

    def clean_up(self, work: CleanUp, setting: Setting) -> Report:
        """A sink that cannot be cleaned up holds back neither the others nor the hook."""
        failures = []
        # Backwards, since a sink may have made a directory that holds a later one's.
        for _, _, step in reversed(list(self._sinks())):
            try:
                with Blame(step.label):
                    cast("Sink", load_code(step.code)).abort(setting)
            except OperatorFailed as failure:
                failures.append(failure)
        warning = (
            call_hook(self._plan.hooks, "on_cancelled")
            if work.cancelled
            else call_hook(self._plan.hooks, "on_failed", work.error)
        )
        if failures:
            raise failures[0]
        return Report(warning=warning)

    def _sinks(self) -> Iterator[tuple[int, int, Step]]:
        for vertex, steps in enumerate(self._plan.chains):
            yield from ((vertex, at, step) for at, step in enumerate(steps) if step.role is Role.SINK)


def call_hook(hooks: Mapping[str, bytes], name: str, *arguments: str) -> str:
    """Returns what went wrong, if anything did."""
    try:
        if name in hooks:
            cast("Callable[..., object]", load_code(hooks[name]))(*arguments)
    except (Exception, SystemExit) as error:
        drop_own_frames(error)
        traceback.print_exception(error)
        return f"the hook {name} raised {describe(error)}"[:500]
    return ""


def load_code(code: bytes) -> object:
    """Each use gets a copy of its own, so no state passes between subtasks or attempts."""
    with _loading:
        return pickle.loads(code)


def _make(step: Step, place: Place, setting: Setting) -> Operator:
    with Blame(step.label):
        if step.role is Role.SINK:
            return Write(cast("Sink", load_code(step.code)), setting, place)
        return cast("Callable[[Place], Operator]", load_code(step.code))(place)


def _read(step: Step, splits: list[bytes], emit: Emit) -> None:
    with Blame(step.label):
        source = cast("Source", load_code(step.code))
    batches = (batch for split in splits for batch in source.read(split))
    while True:
        with Blame(step.label):
            batch = next(batches, None)
        if batch is None:
            return
        if batch.records:
            emit(batch.records, batch.origin)


def _nowhere(records: list[object], origin: str) -> None:
    raise AssertionError("the end of a chain emits nothing")
