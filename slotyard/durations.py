"""Reads and prints durations as people write them."""

import re
from datetime import timedelta
from fractions import Fraction
from typing import Final

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.sizes import NUMBER

_SPAN: Final = re.compile(rf"({NUMBER})\s*(ms|s|m|h|d|w)\s*")
_CLOCK: Final = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-5]?[0-9]):([0-5]?[0-9])")
_MILLISECONDS: Final = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}


def parse_duration(value: str | float | timedelta, option: str) -> float:
    """Seconds, from text such as "1h30m" or "2-12:00:00", a timedelta, or a number of seconds."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = _parse_duration_text(value.strip().lower(), option)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    else:
        raise InvalidRequest(f"{option}: {value!r} is not a duration")
    if not 0 <= seconds <= limits.DURATION_SECONDS:
        raise InvalidRequest(f"{option}: {value} must be between zero and ten years")
    return float(seconds)


def _parse_duration_text(text: str, option: str) -> float:
    if text == "0":
        return 0
    if re.fullmatch(NUMBER, text):
        raise InvalidRequest(
            f"{option}: {text} could mean {text} seconds or, as in Slurm, {text} minutes\n"
            f"write {text}s or {text}m"
        )
    if pair := re.fullmatch(r"([0-9]+):([0-9]+)", text):
        left, right = pair.groups()
        raise InvalidRequest(
            f"{option}: {text} could mean hours and minutes or, as in Slurm, minutes and seconds\n"
            f"write {left}h{right}m or {left}m{right}s"
        )
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if not text or _SPAN.sub("", text):
        raise InvalidRequest(
            f"{option}: {text!r} is not a duration; write it like 90s, 1h30m, 2d, 01:30:00 or 2-12:00:00"
        )
    return float(sum(Fraction(number) * _MILLISECONDS[unit] for number, unit in _SPAN.findall(text)) / 1000)


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 3 if seconds < 1 else 1):g}s"
    rest, parts = round(seconds), []
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, length)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts)
