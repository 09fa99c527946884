"""Prints messages, tables and JSON. Users' text is never taken for markup or for control codes."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import Final

from slotyard.json_form import to_json
from slotyard.plain_text import plain as plain

_COLOURS: Final = {
    "error": 31,
    "warning": 33,
    "failed": 31,
    "dead": 31,
    "finished": 32,
    "alive": 32,
    "ok": 32,
    "held": 35,
    "draining": 35,
    "drained": 35,
    "stopping": 35,
    "running": 36,
    "disconnected": 33,
    "restarting": 33,
}
_ROWS_MEASURED: Final = 2000


def coloured(word: str, on_terminal: bool) -> str:
    colour = _COLOURS.get(word.strip()) if on_terminal and not os.environ.get("NO_COLOR") else None
    return f"\x1b[{colour}m{word}\x1b[0m" if colour else word


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def say(text: str) -> None:
    """A remark for a person, on standard error, so that standard output holds only the answer."""
    print(plain(text), file=sys.stderr, flush=True)


def outage_notice(tell: Callable[[str], None]) -> Callable[[], None]:
    """Says that the JobManager is away, once however many calls find it so."""
    last = float("-inf")

    def notice() -> None:
        nonlocal last
        earlier, last = last, time.monotonic()
        if last - earlier > 5:
            tell("slotyard: lost the JobManager; waiting for it to come back")

    return notice


def complain(kind: str, text: str) -> None:
    indented = plain(text).replace("\n", "\n" + " " * (len(kind) + 2))
    print(f"{coloured(kind, sys.stderr.isatty())}: {indented}", file=sys.stderr, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Rows are printed as they come, since there may be millions. The first few thousand set the widths."""
    from rich.cells import cell_len

    cleaned = ([plain(cell.replace("\n", "; ").replace("\t", " ")) for cell in row] for row in rows)
    first = [list(headings), *islice(cleaned, _ROWS_MEASURED)]
    widths = [max(cell_len(row[column]) for row in first) for column in range(len(headings))]
    on_terminal = sys.stdout.isatty()
    for row in chain(first, cleaned):
        cells = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [
            coloured(cell, on_terminal and heading == "STATE")
            for cell, heading in zip(cells, headings, strict=True)
        ]
        print("  ".join(cells).rstrip())


def print_json(value: object) -> None:
    print(to_json(value, indent=2))


def print_json_array(values: Iterable[object]) -> None:
    """One element a line, as they come."""
    opening = "["
    for value in values:
        sys.stdout.write(f"{opening}\n  {to_json(value)}")
        opening = ","
    print("[]" if opening == "[" else "\n]")
