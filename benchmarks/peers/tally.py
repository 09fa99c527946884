"""How a peer's program hands its counts and its timing back."""

import json
import time
from collections.abc import Sequence
from pathlib import Path


def save(output: str, started: float, counts: Sequence[tuple[str, int]]) -> None:
    """`started` is from `time.monotonic`, which all processes on Linux share."""
    Path(output).write_text(json.dumps([started, time.monotonic(), counts]))
