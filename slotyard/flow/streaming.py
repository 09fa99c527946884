"""Checks what only a streaming flow has: its checkpoint settings, event times and windows."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import datetime
from functools import partial
from typing import Any, Final, Literal, TypedDict

from slotyard.durations import format_duration, parse_duration
from slotyard.errors import InvalidRequest
from slotyard.flow.arguments import checked_function, choose
from slotyard.flow.graph import Link, Node
from slotyard.options import Duration, PathLike, whole_number
from slotyard.runner.connectors.listing import checked_path
from slotyard.runner.operators.plan import Role
from slotyard.runner.stateful.event_time import EventTime
from slotyard.runner.stateful.guarded import BAD
from slotyard.runner.stateful.windows import MICROSECONDS, Shape
from slotyard.runner.streaming.plan import StreamPlan, StreamStep
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.values import duration

_INTERVAL_SECONDS: Final = 10
_DIRECTORY: Final = ".slotyard-checkpoints"
_MOST_KEY_GROUPS: Final = 32_768
_MOST_OVERLAP: Final = 10_000


class Timing(TypedDict, total=False):
    """What every source takes in streaming mode."""

    event_time: Callable[[Any], float | datetime] | None
    """A record's time: a datetime, or seconds since 1970."""
    max_delay: Duration | None
    """How far behind the latest of its split a record may be."""
    idle_after: Duration | None
    """A split that yields nothing for this long stops holding back the watermark."""


@dataclass(frozen=True, slots=True)
class Settings:
    """As the user gave them."""

    checkpoint_interval: Duration | None
    checkpoint_timeout: Duration | None
    checkpoint_dir: PathLike | None
    restore_from: PathLike | None
    allow_dropped_state: bool
    key_groups: int | None
    on_error: Literal["fail", "skip"]

    def refuse(self) -> None:
        """For batch mode, which would ignore them."""
        defaults = Settings(None, None, None, None, False, None, "fail")
        for name in (each.name for each in fields(self)):
            if getattr(self, name) != getattr(defaults, name):
                raise InvalidRequest(f'{name} is for streaming flows; add mode="streaming", or leave it out')


class Streaming:
    def __init__(self, given: Settings, cwd: PathLike | None) -> None:
        choose("on_error", given.on_error, ("fail", "skip"))
        self.skips = given.on_error == "skip"
        interval = _INTERVAL_SECONDS if given.checkpoint_interval is None else given.checkpoint_interval
        self.wire = pb.Streaming(
            checkpoint_interval=duration(parse_duration(interval, "checkpoint_interval"))
        )
        if given.checkpoint_timeout is not None:
            timeout = _positive(given.checkpoint_timeout, "checkpoint_timeout")
            self.wire.checkpoint_timeout.CopyFrom(duration(timeout))
        directory = _DIRECTORY if given.checkpoint_dir is None else given.checkpoint_dir
        self._directory = _absolute(directory, "checkpoint_dir", cwd)
        self._restore_from = ""
        if given.restore_from is not None:
            self._restore_from = _absolute(given.restore_from, "restore_from", cwd)
        self._allow_dropped_state = bool(given.allow_dropped_state)
        self._key_groups = 0
        if given.key_groups is not None:
            self._key_groups = whole_number(given.key_groups, "key_groups", 1, _MOST_KEY_GROUPS)

    def plan(self, chains: list[list[StreamStep]], hooks: dict[str, bytes]) -> StreamPlan:
        return StreamPlan(
            chains, hooks, self._directory, self._restore_from, self._allow_dropped_state, self._key_groups
        )

    def check_width(self, parallelism: int) -> None:
        if 0 < self._key_groups < parallelism:
            raise InvalidRequest(
                f"key_groups, {self._key_groups}, is below the parallelism, {parallelism}, and each subtask "
                "needs one; raise it, or leave it out"
            )

    def describe(self) -> str:
        seconds = self.wire.checkpoint_interval.ToTimedelta().total_seconds()
        when = f"every {format_duration(seconds)}" if seconds else "only to rescale, save and end"
        lines = [f"checkpoints {when}, in {self._directory}"]
        lines += [f"restored from {self._restore_from}"] if self._restore_from else []
        return "\n".join(lines)


def event_time_node(source: Node, timing: Timing, skips: bool) -> Node | None:
    """What follows the source, if its records are to have times."""
    if (function := timing.get("event_time")) is None:
        if given := [name for name, value in timing.items() if value is not None]:
            raise InvalidRequest(f"{given[0]} is about event times; give the source an event_time too")
        return None
    max_delay, idle_after = timing.get("max_delay"), timing.get("idle_after")
    delay = 0.0 if max_delay is None else parse_duration(max_delay, "max_delay")
    idle = None if idle_after is None else _positive(idle_after, "idle_after")
    code = partial(EventTime, checked_function("event_time", function), delay, idle, skips)
    node = Node("event_time", Role.OPERATOR, code, "", source.parallelism, [Link(source)], sides=[BAD])
    node.timed = node.glued = True
    node.detail = f"up to {format_duration(delay)} late"
    node.detail += f", idle after {format_duration(idle)}" if idle else ""
    return node


def window_shape(size: Duration | None, slide: Duration | None, gap: Duration | None, time: str) -> Shape:
    choose("time", time, ("event", "processing"))
    if gap is not None and size is None and slide is None:
        return Shape(_microseconds(gap, "gap"), 0, time == "event")
    if size is None or gap is not None:
        raise InvalidRequest(
            'a window has a size or a gap, as in window("1m"), window("1h", slide="5m") or window(gap="30s")'
        )
    length = _microseconds(size, "size")
    step = length if slide is None else _microseconds(slide, "slide")
    if step > length:
        raise InvalidRequest("slide is above size, so some records would be in no window; swap them")
    if length > step * _MOST_OVERLAP:
        raise InvalidRequest(
            f"each record would be in {length // step:,} windows, and the limit is {_MOST_OVERLAP:,}; "
            "lengthen the slide"
        )
    return Shape(length, step, time == "event")


def describe_shape(shape: Shape) -> str:
    """It is part of the kind of state, so its wording must not change."""
    size, slide = (f"{each / MICROSECONDS:.15g}s" for each in (shape.size, shape.slide))
    windows = f"windows of {size}" + ("" if slide == size else f" every {slide}")
    clock = "event" if shape.in_event_time else "processing"
    return f"{windows if shape.slide else f'sessions with a gap of {size}'} in {clock} time"


def _microseconds(value: Duration, option: str) -> int:
    return max(1, round(_positive(value, option) * MICROSECONDS))


def _positive(value: Duration, option: str) -> float:
    if not (seconds := parse_duration(value, option)):
        raise InvalidRequest(f"{option} must be above zero")
    return seconds


def _absolute(path: PathLike, option: str, cwd: PathLike | None) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidRequest(f"{option}: {path!r} is not a path")
    return os.path.abspath(os.path.join(os.path.expanduser(cwd or ""), checked_path(path)))
