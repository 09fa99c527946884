"""One job's folder of checkpoints, which all of its nodes must share."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Final

from slotyard.files import remove_tree, sync_directory
from slotyard.runner.program import Unrecoverable
from slotyard.runner.streaming import files

_MARKER: Final = "job"
_PREFIX: Final = "chk-"


def _checkpoints(folder: Path) -> dict[int, Path]:
    numbers = {path.name.removeprefix(_PREFIX): path for path in folder.glob(f"{_PREFIX}*")}
    return {int(number): path for number, path in numbers.items() if number.isdecimal()}


def whole_checkpoints(folder: Path) -> dict[int, Path]:
    """Those that have been sealed, by id."""
    return {number: path for number, path in _checkpoints(folder).items() if (path / files.METADATA).exists()}


class JobFolder:
    def __init__(self, checkpoint_dir: str, run: str) -> None:
        self.path = Path(checkpoint_dir) / run
        self._run = run

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / _MARKER).touch()
            sync_directory(self.path)
            sync_directory(self.path.parent)
        except OSError as error:
            raise Unrecoverable(
                f"cannot keep checkpoints in {self.path.parent}: {error.strerror}\n"
                "set checkpoint_dir to a directory that every node can write to"
            ) from None

    def require(self, node: str) -> None:
        if not os.path.exists(self.path / _MARKER):
            raise Unrecoverable(
                f"node {node} does not see {self.path}, which the job made for its checkpoints: the nodes "
                "do not share that directory, or it has been deleted\n"
                "set checkpoint_dir to a directory on a file system that all of them mount"
            )

    @property
    def was_removed(self) -> bool:
        return self.path.parent.is_dir() and not self.path.exists()

    def checkpoint(self, number: int) -> Path:
        return self.path / f"{_PREFIX}{number}"

    def prune(self, up_to: int, completed: int) -> None:
        """Keeps the latest completed checkpoint, the one before it, and any that is under way."""
        before = max((number for number in whole_checkpoints(self.path) if number < completed), default=0)
        for number, path in _checkpoints(self.path).items():
            if number <= up_to and number not in (completed, before):
                _discard(path)

    def roll_back(self, completed: int, attempt: int | None = None) -> None:
        """Discards later checkpoints. They never counted, and the output that they list is being dropped.

        With `attempt`, only those that earlier attempts sealed, since the caller may itself be superseded.
        """
        for number, path in _checkpoints(self.path).items():
            with suppress(files.Damage, OSError):
                if number > completed and (attempt is None or files.read_metadata(path)[0].attempt < attempt):
                    _discard(path)

    def copy(self, metadata: files.Metadata, directory: Path) -> Path:
        """Makes a savepoint, which appears whole or not at all."""
        savepoint = directory / f"savepoint-{self._run}-{metadata.checkpoint}"
        source, unfinished = self.checkpoint(metadata.checkpoint), directory / f".{savepoint.name}"
        try:
            unfinished.mkdir(parents=True, exist_ok=True)
            for part in metadata.parts:
                path = files.part_path(source, part.vertex, part.index)
                with open(shutil.copyfile(path, unfinished / path.name), "rb") as copied:
                    os.fsync(copied.fileno())
            files.write_metadata(unfinished, metadata)
            unfinished.rename(savepoint)
            sync_directory(directory)
        finally:
            remove_tree(unfinished)
        return savepoint

    def remove(self) -> None:
        """It goes in one step, so that a `Commit` that is repeated finds all of it or nothing."""
        aside = self.path.with_name(f".{self._run}.removed")
        with suppress(OSError):
            self.path.rename(aside)
        remove_tree(aside)


def _discard(checkpoint: Path) -> None:
    with suppress(OSError):
        (checkpoint / files.METADATA).unlink()  # First, so that what is left never passes for whole.
    remove_tree(checkpoint)
