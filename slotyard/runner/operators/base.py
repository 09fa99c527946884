"""What operators share: how records reach them, how they are packed, and who is blamed for an error."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from slotyard.errors import SlotyardError
from slotyard.runner import values
from slotyard.runner.deployment import Subtask
from slotyard.runner.program import Exchange, OperatorFailed

Function = Callable[[object], object]
Emit = Callable[[list[object], str], None]
"""Takes records, which it may keep or change, and the file that they come from, or ""."""

_OWN_CODE: Final = str(Path(__file__).parent.parent) + os.sep


class Pairs(NamedTuple):
    """Keyed records, as two columns."""

    keys: list[object]
    values: list[object]


@dataclass(frozen=True, slots=True)
class Place:
    """One operator's surroundings in one subtask."""

    label: str
    emit: Emit
    subtask: Subtask
    exchange: Exchange
    collected: BinaryIO
    budget: int
    spill: Path


class Operator:
    """It gets batches that are never empty, and then `finish`."""

    only_packs = False
    """It neither keeps records nor shows them to users' code, so it needs no copy of its own."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def push(self, records: list[object], origin: str) -> None:
        raise NotImplementedError

    def receive(self, edge: int, frame: bytes) -> None:
        """For the first operator of a chain."""
        with self.blame():
            records, origin = pickle.loads(frame)
        self.push(records, origin)

    def finish(self) -> None:
        """Emits what it still holds."""

    def blame(self, origin: str = "") -> "Blame":
        return Blame(self.place.label, origin)


class Blame:
    """A context whose errors are one operator's. Nothing is emitted or sent from inside it."""

    __slots__ = ("_label", "_origin")

    def __init__(self, label: str, origin: str = "") -> None:
        self._label = label
        self._origin = origin

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not isinstance(error, Exception | SystemExit):
            return
        where = f" on {self._origin}" if self._origin else ""
        cause = error.__cause__ if isinstance(error, OperatorFailed) else error
        drop_own_frames(cause)
        raise OperatorFailed(f"operator {self._label} failed{where}: {describe(error)}") from cause


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    if isinstance(error, OperatorFailed | SlotyardError):
        return text
    if isinstance(error, ModuleNotFoundError):
        text += "; install it on the nodes, or ship local code with upload=True"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def drop_own_frames(error: BaseException | None) -> None:
    """From its traceback, and from those of the errors that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        while (trace := error.__traceback__) and trace.tb_frame.f_code.co_filename.startswith(_OWN_CODE):
            error.__traceback__ = trace.tb_next
        error = error.__cause__ or error.__context__


def pack(value: object) -> bytes:
    """Plain pickle is several times quicker, but cannot name a class that came from the user's script."""
    try:
        return pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError, TypeError):
        pass
    try:
        return values.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise OperatorFailed(f"a record has to be pickled here, and cannot be: {error}") from None


def pack_pairs(keys: list[object], records: list[object]) -> bytes:
    return pack((keys, records))


def unpack_pairs(frame: bytes) -> Pairs:
    return Pairs(*pickle.loads(frame))
