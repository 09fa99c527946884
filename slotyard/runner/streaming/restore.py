"""Finds a checkpoint, checks that it is whole and fits the flow, and reads a subtask's share of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from math import inf, isfinite
from pathlib import Path
from typing import NamedTuple

import msgspec

from slotyard.runner.deployment import encode
from slotyard.runner.program import OperatorFailed, Unrecoverable
from slotyard.runner.streaming import files
from slotyard.runner.streaming.base import Counts, State
from slotyard.runner.streaming.files import Damage, Entry, Extent, Handle
from slotyard.runner.streaming.folder import whole_checkpoints
from slotyard.runner.streaming.groups import owned_groups, share_of


class _Stored(NamedTuple):
    path: Path
    entry: Entry


class Checkpoint:
    """One that is on disk. Damage raises `Unrecoverable`."""

    def __init__(self, directory: Path, checksum: int | None = None) -> None:
        self.directory = directory
        self._stored: dict[str, list[_Stored]] = {}
        with self._reading():
            self.metadata, handle = files.read_metadata(directory)
            if checksum not in (None, handle.checksum):
                raise Damage(f"{directory / files.METADATA} has been replaced")
            for part in self.metadata.parts:
                path = files.part_path(directory, part.vertex, part.index)
                for name, entry in files.read_entries(directory, part).items():
                    self._stored.setdefault(name, []).append(_Stored(path, entry))
        self.handle = encode(handle)

    @staticmethod
    def named_by(handle: bytes) -> "Checkpoint":
        decoded = msgspec.msgpack.decode(handle, type=Handle)
        return Checkpoint(decoded.directory, decoded.checksum)

    @staticmethod
    def at(path: Path) -> "Checkpoint":
        """`path` is a savepoint, a checkpoint, or a job's folder, which stands for its latest."""
        if whole := whole_checkpoints(path):
            return Checkpoint(whole[max(whole)])
        if (path / files.METADATA).exists() or any(path.glob("state-*")):
            return Checkpoint(path)
        if not path.exists():
            raise Unrecoverable(
                f"restore_from: {path} does not exist on the node; check the path, and that nodes share it"
            )
        inside = sorted(each for each in path.glob("*") if _is_restorable(each))
        hint = f"name one of those in it, such as {inside[-1]}" if inside else "check the path"
        raise Unrecoverable(f"restore_from: {path} is neither a savepoint nor a checkpoint; {hint}")

    def verify(self) -> None:
        with self._reading():
            for path, entry in (each for stored in self._stored.values() for each in stored):
                for _ in files.read_blobs(path, entry.extents):
                    pass

    def unclaimed(self, kinds: Mapping[str, str]) -> list[str]:
        """Describes the state that none of these operators, given by name, could restore."""
        found = []
        for name, stored in self._stored.items():
            kind = stored[0].entry.kind
            if kinds.get(name) != kind and any(each.size for _, entry in stored for each in entry.extents):
                now = f", but now {kinds[name]}" if name in kinds else ""
                found.append(f"{name!r} ({kind}{now})")
        return found

    def state(self, name: str, kind: str, index: int = 0, parallelism: int = 1) -> State | None:
        stored = self._stored.get(name)
        if not stored or stored[0].entry.kind != kind:
            return None
        groups, state = owned_groups(index, parallelism, self.metadata.key_groups), State()
        items = [[(path, extent) for extent in entry.items] for path, entry in stored]
        with self._reading():
            for path, entry in stored:
                own = {group: extent for group, extent in entry.keyed.items() if group in groups}
                state.keyed.update(zip(own, _read(path, list(own.values())), strict=True))
                state.union += _read(path, entry.union)
            for path, extent in share_of(items, index, parallelism):
                state.items += _read(path, [extent])
        return state

    def counts(self) -> Counts:
        tallies = [part.tally for part in self.metadata.parts]
        return Counts(sum(each.late for each in tallies), sum(each.bad for each in tallies))

    def watermark(self, vertex: int) -> float:
        marks = (part.tally.watermark for part in self.metadata.parts if part.vertex == vertex)
        return min(filter(isfinite, marks), default=-inf)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Damage as damage:
            message = f"the state in {self.directory} cannot be restored: {damage}"
            raise Unrecoverable(f"{message}\n{self._way_out()}") from None
        except OSError as error:
            raise OperatorFailed(f"cannot read the state in {self.directory}: {error.strerror}") from None

    def _way_out(self) -> str:
        """It is left to the user, since going back repeats output that has been committed."""
        with suppress(OSError, ValueError):
            whole = whole_checkpoints(self.directory.parent)
            own = int(self.directory.name.removeprefix("chk-"))
            if older := [number for number in whole if number < own]:
                return (
                    f"to go back to the checkpoint before it, submit the flow with "
                    f'restore_from="{whole[max(older)]}"; output since then will be written again'
                )
        return "submit the flow with restore_from set to another savepoint, or without it to start empty"


def _read(path: Path, extents: list[Extent]) -> list[bytes]:
    return list(files.read_blobs(path, extents)) if extents else []


def _is_restorable(path: Path) -> bool:
    return not path.name.startswith(".") and (
        (path / files.METADATA).exists() or bool(whole_checkpoints(path))
    )
