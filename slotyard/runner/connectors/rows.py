"""Lays records out as the rows of one table."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from slotyard.errors import InvalidRequest
from slotyard.runner.connectors.staging import Unwritable


def checked_names(option: str, names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    listed = () if isinstance(names, str | set) or not isinstance(names, Iterable) else tuple(names)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise InvalidRequest(f'{option}={names!r:.100} must be a list of names, as in ["word", "count"]')
    if (twice := repeated(listed)) is not None:
        raise InvalidRequest(f"{option}= has {twice!r} twice")
    return listed


def repeated(names: Sequence[str]) -> str | None:
    last = {name: position for position, name in enumerate(names)}
    return next((name for position, name in enumerate(names) if last[name] != position), None)


class Table:
    """Has the given columns, which a record may lack, or else exactly those of its first record."""

    def __init__(self, columns: tuple[str, ...] | None) -> None:
        self._given = columns is not None
        self._keys: tuple[object, ...] = columns or ()
        self._known: frozenset[object] = frozenset(self._keys)
        self._width = len(self._keys)

    @property
    def named(self) -> bool:
        return bool(self._keys)

    @property
    def columns(self) -> list[str]:
        return list(map(str, self._keys)) or [f"column{position}" for position in range(self._width)]

    def rows(self, records: list[object]) -> list[Sequence[object]]:
        if not self._width:
            self._adopt(records[0])
        return list(map(self._row, records))

    def _adopt(self, record: object) -> None:
        if (fields := _fields(record)) is not None:
            self._keys = tuple(fields)
            self._known = frozenset(fields)
            self._width = len(fields)
        elif isinstance(record, tuple | list):
            self._width = len(record)
        if not self._width:
            raise _no_row(record)

    def _row(self, record: object) -> Sequence[object]:
        if isinstance(record, tuple | list) and not self._goes_by_name(record):
            if len(record) != self._width:
                raise Unwritable(
                    f"{record!r:.100} has {len(record)} fields, and the table has {self._width}\n"
                    "give every record the same columns"
                )
            return record
        fields = _fields(record)
        if fields is None:
            raise _no_row(record)
        if not (fields.keys() <= self._known if self._given else fields.keys() == self._known):
            raise Unwritable(
                f"a record has the columns {list(fields)!r:.300}, and the table has {self.columns!r:.300}\n"
                "give every record the same ones, or list all that may occur with columns="
            )
        return list(map(fields.get, self._keys))

    def _goes_by_name(self, record: object) -> bool:
        """Given columns rename a named tuple's fields, unless they include them all."""
        return hasattr(record, "_fields") and (not self._given or self._known.issuperset(record._fields))


def _fields(record: object) -> Mapping[object, object] | None:
    if isinstance(record, dict | Mapping):
        return record
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return dict(zip(record._fields, record, strict=True))
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return None


def _no_row(record: object) -> Unwritable:
    return Unwritable(f"{record!r:.100} has no columns\nmap each record to a dict or a tuple first")
