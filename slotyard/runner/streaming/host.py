"""What the subtasks of one slot share: the JobManager's orders, the writing of checkpoints, and gauges."""

import gc
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

import msgspec

from slotyard.escaping import escape, unescape
from slotyard.runner import events
from slotyard.runner.channel import wire_text
from slotyard.runner.deployment import Subtask, encode
from slotyard.runner.exchange.errors import ExchangeFailed
from slotyard.runner.exchange.link import Link
from slotyard.runner.exchange.messages import Event
from slotyard.runner.exchange.pipelined import PipelinedPartition
from slotyard.runner.streaming import files
from slotyard.runner.streaming.chain import Round
from slotyard.runner.streaming.subtask import StreamSubtask

_ORDERS: Final["msgspec.msgpack.Decoder[events.Order]"] = msgspec.msgpack.Decoder(events.Order)
_REPORT_SECONDS: Final = 1.0
_MESSAGE_LENGTH: Final = 1000
_SWITCH_SECONDS: Final = 0.001
"""A record passes from thread to thread, and at each step may wait this long for the interpreter."""
_YOUNG_OBJECTS: Final = 50_000
"""More than a batch has. Otherwise records pass for long-lived, and set off collections of all the state."""


class SlotHost:
    def __init__(self, link: Link, shared: Round, run: str, attempt: int) -> None:
        self.shared = shared
        self._link = link
        self._run = run
        self._attempt = attempt
        self._subtasks: list[StreamSubtask] = []
        self._chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        """They are few, since one checkpoint is under way at a time."""
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._do_chores, name="slotyard-checkpoints", daemon=True),
            threading.Thread(target=self._keep_reporting, name="slotyard-gauges", daemon=True),
        ]

    def add(self, subtask: Subtask, partitions: Mapping[int, PipelinedPartition]) -> StreamSubtask:
        self._subtasks.append(StreamSubtask(subtask, self._link, partitions, self))
        return self._subtasks[-1]

    def start(self) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.set_threshold(_YOUNG_OBJECTS)
        self._link.on_event = self._hear
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        with self._link.lock:
            self._link.on_event = None
        self._closed.set()
        self._chores.put(None)
        for thread in self._threads:
            thread.join()

    def save(
        self, checkpoint: int, subtask: Subtask, states: Mapping[str, files.Saved], tally: files.Tally
    ) -> None:
        def write() -> events.Notice:
            directory = self.shared.folder.checkpoint(checkpoint)
            directory.mkdir(exist_ok=True)
            entries = files.write_part(files.part_path(directory, subtask.vertex, subtask.index), states)
            part = files.Part(subtask.vertex, subtask.index, entries, tally)
            return events.Acknowledged(checkpoint, subtask.vertex, subtask.index, encode(part), part.size)

        self._chores.put(partial(self._answer, checkpoint, write))

    def report(self) -> None:
        with self._link.lock:
            self._tell(events.Progress(list(filter(None, (each.gauge() for each in self._subtasks)))))

    def _hear(self, event: Event) -> None:
        if event.attempt != self._attempt:
            return
        order = _ORDERS.decode(event.data)
        if isinstance(order, events.Seal):
            self._chores.put(partial(self._answer, order.checkpoint, partial(self._seal, order)))
            return
        if isinstance(order, events.Settled) and order.prune:
            self._chores.put(partial(self._prune, order))
        for subtask in self._subtasks:
            subtask.order(order)

    def _seal(self, order: events.Seal) -> events.Notice:
        ordered = sorted(order.parts, key=lambda each: (each.vertex, each.index))
        parts = [msgspec.msgpack.decode(each.data, type=files.Part) for each in ordered]
        metadata = files.Metadata(self._run, self._attempt, order.checkpoint, self.shared.key_groups, parts)
        directory = self.shared.folder.checkpoint(order.checkpoint)
        sealed = events.Sealed(
            order.checkpoint, encode(files.write_metadata(directory, metadata)), escape(str(directory))
        )
        if target := os.fsdecode(unescape(order.savepoint)):
            try:
                sealed.savepoint = escape(str(self.shared.folder.copy(metadata, Path(target))))
            except OSError as error:
                sealed.savepoint_error = _cannot_write(target, error)
        return sealed

    def _prune(self, order: events.Settled) -> None:
        with suppress(OSError):  # The next checkpoint tries again.
            self.shared.folder.prune(order.up_to, order.completed)

    def _answer(self, checkpoint: int, write: Callable[[], events.Notice]) -> None:
        try:
            notice = write()
        except Exception as error:
            if not isinstance(error, OSError):
                traceback.print_exception(error)
            notice = events.Declined(checkpoint, _cannot_write(self.shared.folder.path, error))
        self._tell(notice)

    def _tell(self, notice: events.Notice) -> None:
        # Without its socket, the runner is about to be ended.
        with self._link.lock, suppress(ExchangeFailed):
            self._link.send(Event(self._attempt, encode(notice)))

    def _do_chores(self) -> None:
        while chore := self._chores.get():
            chore()
            del chore  # It holds a snapshot.

    def _keep_reporting(self) -> None:
        while not self._closed.wait(_REPORT_SECONDS):
            self.report()


def _cannot_write(directory: Path | str, error: Exception) -> str:
    cause = (error.strerror if isinstance(error, OSError) else None) or error
    return wire_text(f"cannot write in {directory}: {cause}", _MESSAGE_LENGTH)
