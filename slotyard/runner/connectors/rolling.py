"""Publishes a streaming job's part files in two phases: staged at a barrier, and renamed once it completes.

A part is numbered by the checkpoint after which it was begun. Once checkpoint n is complete, every attempt
that matters starts from n or later, so a staged file with a lower number that n does not list is a leftover.
A writer commits only on word of a checkpoint that it took itself, so a superseded one publishes nothing else.
"""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec

from slotyard.runner.connectors.listing import printable, this_node
from slotyard.runner.connectors.staging import ABORTED, PART, STAGING, FileSink, PartWriter, reporting, sync
from slotyard.runner.connectors.streaming import decode_states
from slotyard.runner.program import OperatorFailed, Setting

RECEIPT: Final = ".done"
"""Marks a staged name as committed, so that a reader may take the part away before a commit is repeated."""

_PART: Final = re.compile(rf"{PART}(\d+)-\d+-([0-9a-f]+)\..*")
_STAGED: Final = re.compile(r"(\d+)-(\d+)-.*")


class _Pending(msgspec.Struct, array_like=True, frozen=True):
    staged: str
    part: str


class _Ledger(msgspec.Struct, tag="parts"):
    """One subtask's state."""

    directory: bytes
    tag: str
    index: int
    base: int
    """Is added to the job's checkpoint ids, so that numbers go on rising after a restore from a savepoint."""
    checkpoint: int
    ancestors: dict[str, int]
    """The jobs that this one continues, by tag. Their parts below this number are part of its output."""
    pending: list[_Pending]


class RollingSink:
    def __init__(self, sink: FileSink) -> None:
        self._sink = sink
        self.label = sink.label

    def likely_parts(self) -> list[str]:
        """Paths that stand for all that it would write or delete."""
        sink = self._sink
        with suppress(OSError):
            if sink.overwrite and (parts := sink.parts()):
                return [str(sink.directory / name) for name in (f"{PART}0{sink.extension}", *parts)]
        return [str(sink.directory / f"{PART}0{sink.extension}")]

    def begin(self, restored: Sequence[bytes], setting: Setting) -> None:
        sink, ledgers = self._sink, decode_states(restored, _Ledger, self.label)
        own = self._continuing(ledgers, 0, setting)
        staging = sink.directory / (STAGING + own.tag)
        with reporting(self.label):
            sink.check_directory()
            # Of two sinks that claim and then look, at least one sees the other.
            staging.mkdir(parents=True, exist_ok=True)
            try:
                self._take_over(ledgers, own)
            except OperatorFailed:
                with suppress(OSError):
                    staging.rmdir()
                raise
            sync(sink.directory)
            sync(sink.directory.parent)

    def open_writer(
        self, index: int, parallelism: int, restored: Sequence[bytes], setting: Setting
    ) -> "RollingWriter":
        ledgers = decode_states(restored, _Ledger, self.label)
        own = self._continuing(ledgers, index, setting)
        with reporting(self.label):
            if not (self._sink.directory / (STAGING + own.tag)).is_dir():
                raise self._sink.out_of_reach()
            for ledger in ledgers:
                # `begin` has committed what other jobs left.
                if ledger.tag == own.tag and ledger.index % parallelism == index:
                    _commit(ledger, ledger.pending)
        return RollingWriter(self._sink, own, parallelism)

    def end(self, last: Sequence[bytes], setting: Setting) -> None:
        tag = self._sink.tag(setting)
        with reporting(self.label):
            for ledger in decode_states(last, _Ledger, self.label):
                if ledger.tag == tag:
                    _commit(ledger, ledger.pending)
            if self._sink.directory.is_dir():
                self._drop_claim(tag)

    def _continuing(self, ledgers: list[_Ledger], index: int, setting: Setting) -> _Ledger:
        own = _Ledger(bytes(self._sink.directory), self._sink.tag(setting), index, 0, 0, {}, [])
        if ledgers and (last := ledgers[0]).tag == own.tag:
            own.base, own.checkpoint, own.ancestors = last.base, last.checkpoint, last.ancestors
        elif ledgers:
            own.base = last.base + last.checkpoint
            own.ancestors = {**last.ancestors, last.tag: own.base}
        return own

    def _take_over(self, ledgers: list[_Ledger], own: _Ledger) -> None:
        sink, names = self._sink, os.listdir(self._sink.directory)
        others = [name.removeprefix(STAGING) for name in names if name.startswith(STAGING)]
        others = [other for other in others if other != own.tag]
        for other in others:
            if other not in own.ancestors:
                sink.check_claim(other, own.tag)
        self._foreign_parts(own)
        for ledger in ledgers:
            directory = Path(os.fsdecode(ledger.directory))
            # With neither its claim nor any of its parts left, that job's output was removed on purpose.
            if directory.is_dir() and any(ledger.tag in name for name in os.listdir(directory)):
                _commit(ledger, ledger.pending)
        for other in [*others, *(name.removeprefix(ABORTED) for name in names if name.startswith(ABORTED))]:
            self._drop_claim(other)
        for name in self._foreign_parts(own):
            (sink.directory / name).unlink(missing_ok=True)

    def _foreign_parts(self, own: _Ledger) -> list[str]:
        def belongs(name: str) -> bool:
            part = _PART.fullmatch(name)
            return part is not None and (part[2] == own.tag or int(part[1]) < own.ancestors.get(part[2], 0))

        parts = [name for name in self._sink.parts() if not belongs(name)]
        if parts and not self._sink.overwrite:
            which = " that is not from before the savepoint" if own.ancestors else ""
            raise OperatorFailed(
                f"{self.label} already holds output{which}, such as {printable(parts[0])}\n"
                "choose another directory, or pass overwrite=True to delete those part-* files"
            )
        return parts

    def _drop_claim(self, tag: str) -> None:
        self._sink.end_claim(tag)
        shutil.rmtree(self._sink.directory / (ABORTED + tag), ignore_errors=True)


class RollingWriter:
    def __init__(self, sink: FileSink, ledger: _Ledger, parallelism: int) -> None:
        self._sink = sink
        self._ledger = ledger
        self._parallelism = parallelism
        self._token = os.urandom(6).hex()
        self._writing: tuple[PartWriter, _Pending] | None = None
        self._taken: dict[int, list[_Pending]] = {}
        """What each of its snapshots lists, since the last that completed."""

    def write(self, records: list[object]) -> None:
        if not records:
            return
        if self._writing is None:
            ledger = self._ledger
            stem = f"{ledger.base + ledger.checkpoint:010}-{ledger.index:05}"
            pending = _Pending(f"{stem}-{self._token}", f"{PART}{stem}-{ledger.tag}{self._sink.extension}")
            self._writing = self._sink.stage(pending.staged, ledger.tag), pending
        self._writing[0].write(records)

    def snapshot(self, checkpoint: int) -> bytes:
        if self._writing:
            part, pending = self._writing
            part.finish()
            self._ledger.pending.append(pending)
            self._writing = None
        self._ledger.checkpoint = checkpoint
        self._taken[checkpoint] = self._ledger.pending.copy()
        return msgspec.msgpack.encode(self._ledger)

    def completed(self, checkpoint: int) -> None:
        if (listed := self._taken.get(checkpoint)) is None:
            return
        ledger, due = self._ledger, set(listed)
        with reporting(self._sink.label):
            _commit(ledger, [pending for pending in ledger.pending if pending in due])
            self._sweep(ledger.base + checkpoint, {pending.staged for pending in listed})
        ledger.pending = [pending for pending in ledger.pending if pending not in due]
        self._taken = {later: each for later, each in self._taken.items() if later > checkpoint}

    def close(self) -> None:
        if self._writing:
            self._writing[0].abandon()
            self._writing = None

    def _sweep(self, below: int, listed: set[str]) -> None:
        staging = self._sink.directory / (STAGING + self._ledger.tag)
        for name in os.listdir(staging):
            if (
                (staged := _STAGED.fullmatch(name))
                and int(staged[1]) < below
                and int(staged[2]) % self._parallelism == self._ledger.index
                and name.removesuffix(RECEIPT) not in listed
            ):
                (staging / name).unlink(missing_ok=True)


def _commit(ledger: _Ledger, parts: Iterable[_Pending]) -> None:
    directory = Path(os.fsdecode(ledger.directory))
    staging = directory / (STAGING + ledger.tag)
    for pending in parts:
        receipt = staging / (pending.staged + RECEIPT)
        try:
            (staging / pending.staged).rename(directory / pending.part)
        except FileNotFoundError:
            if not (directory / pending.part).exists() and not receipt.exists():
                raise OperatorFailed(
                    printable(f"a checkpoint holds {directory / pending.part}, and {this_node()} finds it ")
                    + "neither committed nor staged, so its records may be lost\nif it was committed and "
                    "then moved, put it back, or an empty file of that name; else use an earlier savepoint"
                ) from None
        sync(directory)
        with suppress(FileNotFoundError):  # The claim has ended.
            receipt.touch()
