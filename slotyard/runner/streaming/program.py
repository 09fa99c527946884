"""A loaded streaming dataflow: where it starts from, and what is done when it ends."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from slotyard import limits
from slotyard.escaping import escape
from slotyard.runner.connectors.streaming import StreamSink, StreamSource
from slotyard.runner.deployment import Beginning, CleanUp, Commit, Prepare, Report, Start
from slotyard.runner.exchange.link import Link
from slotyard.runner.operators.base import Blame
from slotyard.runner.operators.program import call_hook, load_code
from slotyard.runner.program import OperatorFailed, Setting, Unrecoverable
from slotyard.runner.streaming.chain import Round
from slotyard.runner.streaming.ends import hand_over
from slotyard.runner.streaming.folder import JobFolder
from slotyard.runner.streaming.groups import default_key_groups
from slotyard.runner.streaming.host import SlotHost
from slotyard.runner.streaming.plan import StreamPlan, StreamRole, StreamStep
from slotyard.runner.streaming.restore import Checkpoint
from slotyard.runner.streaming.script_classes import use_script


class StreamProgram:
    def __init__(self, plan: StreamPlan, node: str) -> None:
        self.plan = plan
        use_script([step.code for chain in plan.chains for step in chain])
        self._node = node

    def prepare(self, work: Prepare, setting: Setting) -> Report:
        assert work.streaming
        restored = self._starting_point(work.streaming)
        key_groups = self._key_groups(work.streaming, restored)
        warning = call_hook(self.plan.hooks, "on_created")
        for step in self._steps(StreamRole.SOURCE):
            with Blame(step.label):
                cast("StreamSource", load_code(step.code)).check()
        self._folder(setting).create()
        for step in self._steps(StreamRole.SINK):
            staged = _staged(restored, step)
            with Blame(step.label):
                cast("StreamSink", load_code(step.code)).begin(staged, setting)
        handle, path = (restored.handle, escape(str(restored.directory))) if restored else (b"", "")
        return Report(warning=warning, start=Start(key_groups, handle, path))

    def host(self, start: Start, link: Link, setting: Setting) -> SlotHost:
        folder = self._folder(setting)
        folder.require(self._node)
        restored = Checkpoint.named_by(start.checkpoint) if start.checkpoint else None
        folder.roll_back(_own_number(restored, setting), setting.attempt)
        return SlotHost(link, Round(folder, start.key_groups, restored), setting.run, setting.attempt)

    def commit(self, work: Commit, setting: Setting, collected: BinaryIO) -> Report:
        folder, collects = self._folder(setting), list(self._steps(StreamRole.COLLECT))
        # An earlier attempt removes the folder only once it has committed everything.
        if collects and folder.was_removed:
            raise Unrecoverable(
                "the job's output is committed, but what it collected was lost on its way to the JobManager\n"
                "run the flow again"
            )
        if not folder.was_removed:
            folder.require(self._node)
            last = Checkpoint.named_by(work.checkpoint)
            for step in self._steps(StreamRole.SINK):
                _end(step, last, setting)
            for step in collects:
                if state := last.state(step.name, step.state):
                    hand_over(state.items, folder.path, collected)
        warning = call_hook(self.plan.hooks, "on_finished")
        folder.remove()
        return Report(warning=warning)

    def clean_up(self, work: CleanUp, setting: Setting) -> Report:
        """What cannot be cleaned up holds back neither the other sinks nor the hook."""
        failures = list(self._wind_up(work, setting))
        hook = ("on_cancelled",) if work.cancelled else ("on_failed", work.error)
        warning = call_hook(self.plan.hooks, *hook)
        if failures:
            raise failures[0]
        return Report(warning=warning)

    def _wind_up(self, work: CleanUp, setting: Setting) -> Iterator[OperatorFailed]:
        folder = self._folder(setting)
        if work.checkpoint and folder.was_removed:
            return
        try:
            last = Checkpoint.named_by(work.checkpoint) if work.checkpoint else None
        except OperatorFailed as failure:
            yield failure  # Without it, no sink can tell what to keep.
            return
        if last:
            folder.roll_back(last.metadata.checkpoint)
        else:
            folder.remove()
        for step in reversed(list(self._steps(StreamRole.SINK))):
            try:
                _end(step, last, setting)
            except OperatorFailed as failure:
                yield failure

    def _starting_point(self, beginning: Beginning) -> Checkpoint | None:
        if beginning.resume:
            restored = Checkpoint.named_by(beginning.resume)
        elif self.plan.restore_from:
            restored = Checkpoint.at(Path(self.plan.restore_from))
        else:
            return None
        restored.verify()
        kinds = {step.name: step.state for steps in self.plan.chains for step in steps if step.state}
        if not self.plan.allow_dropped_state and (unclaimed := restored.unclaimed(kinds)):
            raise Unrecoverable(
                f"{restored.directory} has state that no operator claims: {', '.join(unclaimed)}\n"
                "give each operator the name= that it had, or pass allow_dropped_state=True to do without"
            )
        return restored

    def _key_groups(self, beginning: Beginning, restored: Checkpoint | None) -> int:
        wanted = self.plan.max_parallelism
        if not restored:
            return wanted or min(default_key_groups(beginning.parallelism), limits.PARALLELISM)
        if wanted not in (0, kept := restored.metadata.key_groups):
            raise Unrecoverable(
                f"the state in {restored.directory} is in {kept:,} key groups, and the flow asks for "
                f"{wanted:,}; the number cannot change, so leave key_groups out"
            )
        return kept

    def _folder(self, setting: Setting) -> JobFolder:
        return JobFolder(self.plan.checkpoint_dir, setting.run)

    def _steps(self, role: StreamRole) -> Iterator[StreamStep]:
        return (step for steps in self.plan.chains for step in steps if step.role is role)


def _own_number(checkpoint: Checkpoint | None, setting: Setting) -> int:
    return checkpoint.metadata.checkpoint if checkpoint and checkpoint.metadata.run == setting.run else 0


def _staged(checkpoint: Checkpoint | None, sink: StreamStep) -> list[bytes]:
    state = checkpoint.state(sink.name, sink.state) if checkpoint else None
    return state.union if state else []


def _end(sink: StreamStep, last: Checkpoint | None, setting: Setting) -> None:
    staged = _staged(last, sink)
    with Blame(sink.label):
        cast("StreamSink", load_code(sink.code)).end(staged, setting)
