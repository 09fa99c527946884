"""Tasks' output on standard output and error, with a progress bar that stays below it."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from itertools import groupby
from typing import Final

from slotyard.durations import format_duration
from slotyard.log_lines import STDOUT, Piece
from slotyard.status import VertexStatus, task_name
from slotyard_cli.terminal import plain

_ERASE_LINE: Final = b"\r\x1b[K"
_BAR_WIDTH: Final = 24


class Screen:
    """Output is written as the bytes that it is, which rules out a library that redraws through text."""

    def __init__(self, steps: Sequence[VertexStatus] = ()) -> None:
        """On a terminal, lines from `steps` follow their task's name. Elsewhere they stay as written."""
        self._sizes = {step.name: sum(step.tasks.values()) for step in steps}
        self._width = max((len(self._name(name, size - 1)) for name, size in self._sizes.items()), default=0)
        self._lock = threading.Lock()
        self._began = time.monotonic()
        self._bar = b""
        self._drawn = self._mid_line = self._closed = False

    def write(self, pieces: Sequence[Piece]) -> None:
        with self._lock:
            for stream, run in groupby(pieces, key=lambda piece: piece.stream):
                descriptor = sys.stdout.fileno() if stream == STDOUT else sys.stderr.fileno()
                named = bool(self._sizes) and os.isatty(descriptor)
                if data := b"".join(self._named(piece) if named else piece.data for piece in run):
                    self._erase()
                    _write_all(descriptor, data)
                    if os.isatty(descriptor):
                        self._mid_line = not data.endswith(b"\n")
            self._draw()

    def say(self, text: str) -> None:
        if not self._closed:
            self.write([Piece(0, plain(text).encode() + b"\n")])

    def show_progress(self, done: int, total: int, counts: str) -> None:
        filled, spent = _BAR_WIDTH * done // total, time.monotonic() - self._began
        left = (
            f", about {format_duration(max(round(spent * (total - done) / done), 1))} left"
            if done and done < total
            else ""
        )
        line = f"{'█' * filled}{'░' * (_BAR_WIDTH - filled)} {done:,}/{total:,}  {counts}{left}"
        with self._lock:
            self._bar = line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1].encode()
            self._erase()
            self._draw()

    def close(self) -> None:
        self._closed = True
        # A writer that is stuck behind a stalled reader must not hold up the exit.
        if self._lock.acquire(timeout=1):
            try:
                self._erase()
                if self._mid_line and sys.stderr.isatty():
                    _write_all(sys.stderr.fileno(), b"\n")
            finally:
                self._lock.release()

    def _name(self, vertex: str, index: int) -> str:
        return vertex if self._sizes.get(vertex) == 1 else task_name(vertex, index)

    def _named(self, piece: Piece) -> bytes:
        if not piece.vertex or not piece.data:
            return piece.data
        prefix = f"{self._name(piece.vertex, piece.task):<{self._width}} | ".encode()
        ending = b"" if piece.data.endswith((b"\n", b"\r")) else b"\n"
        return b"".join(prefix + line for line in piece.data.splitlines(keepends=True)) + ending

    def _erase(self) -> None:
        if self._drawn:
            _write_all(sys.stderr.fileno(), _ERASE_LINE)
            self._drawn = False

    def _draw(self) -> None:
        if self._bar and not (self._drawn or self._mid_line or self._closed):
            _write_all(sys.stderr.fileno(), self._bar)
            self._drawn = True


def _write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]
