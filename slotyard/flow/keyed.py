"""Keyed streams and their windows: each method adds an operator that keeps something for each key."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Final, Generic, Literal, TypeVar, cast, overload

from slotyard.errors import InvalidRequest
from slotyard.flow.arguments import checked_function, choose
from slotyard.flow.ends import Records, have_times
from slotyard.flow.graph import Link
from slotyard.flow.streaming import describe_shape, window_shape
from slotyard.flow.streams import Stream
from slotyard.options import Duration
from slotyard.runner.operators import tables
from slotyard.runner.operators.aggregate import Aggregate
from slotyard.runner.operators.join import Join
from slotyard.runner.operators.plan import Role
from slotyard.runner.stateful import accumulators
from slotyard.runner.stateful.guarded import BAD, LATE, BadRecord
from slotyard.runner.stateful.process import Clock, KeyContext, Process
from slotyard.runner.stateful.running import Running, RunningCount, RunningJoin
from slotyard.runner.stateful.windows import FixedWindows, Sessions, Shape

if TYPE_CHECKING:
    from slotyard.flow.pipeline import Pipeline

T = TypeVar("T")
U = TypeVar("U")
S = TypeVar("S")
K = TypeVar("K", bound=Hashable)
_Maker = Callable[..., object]

_AGGREGATIONS: Final[Mapping[str, Callable[..., tables.Aggregation]]] = {
    "count": tables.Count,
    "sum": tables.Sum,
    "reduce": tables.Reduce,
    "fold": tables.Fold,
}
_ACCUMULATORS: Final[Mapping[str, Callable[..., accumulators.Accumulator]]] = {
    "count": accumulators.Count,
    "sum": accumulators.Sum,
    "reduce": accumulators.Reduce,
    "fold": accumulators.Fold,
}


class KeyedStream(Records, Generic[K, T]):
    """Records grouped by key.

    An aggregation yields `(key, value)` once for each key or, in streaming mode, for each record.
    """

    def count(self, *, name: str | None = None, parallelism: int | None = None) -> Stream[tuple[K, int]]:
        return Stream(self._pipeline, self._aggregate("count", (), name, parallelism))

    @overload
    def sum(self, *, name: str | None = ..., parallelism: int | None = ...) -> Stream[tuple[K, T]]: ...

    @overload
    def sum(
        self, value: Callable[[T], U], *, name: str | None = ..., parallelism: int | None = ...
    ) -> Stream[tuple[K, U]]: ...

    def sum(self, value: object = None, *, name: str | None = None, parallelism: int | None = None) -> object:
        """Adds up `value(record)`, or the records themselves."""
        return Stream(self._pipeline, self._aggregate("sum", _sum(value), name, parallelism))

    def reduce(
        self, function: Callable[[T, T], T], *, name: str | None = None, parallelism: int | None = None
    ) -> Stream[tuple[K, T]]:
        """Makes two records into one, until one is left. `function` must be associative."""
        arguments = (checked_function("reduce", function),)
        return Stream(self._pipeline, self._aggregate("reduce", arguments, name, parallelism))

    def fold(
        self,
        initial: U,
        function: Callable[[U, T], U],
        *,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> Stream[tuple[K, U]]:
        """Starts each key from a copy of `initial`, and applies `function(so_far, record)` to each record."""
        return Stream(self._pipeline, self._aggregate("fold", _fold(initial, function), name, parallelism))

    @overload
    def join(
        self,
        other: KeyedStream[K, U],
        how: Literal["inner"] = ...,
        *,
        name: str | None = ...,
        parallelism: int | None = ...,
    ) -> Stream[tuple[K, tuple[T, U]]]: ...

    @overload
    def join(
        self,
        other: KeyedStream[K, U],
        how: Literal["left", "right", "outer"],
        *,
        name: str | None = ...,
        parallelism: int | None = ...,
    ) -> Stream[tuple[K, tuple[T | None, U | None]]]: ...

    def join(
        self, other: object, how: str = "inner", *, name: str | None = None, parallelism: int | None = None
    ) -> object:
        """`(key, (left, right))` for each pair with equal keys. None stands for a side with no match."""
        if not isinstance(other, KeyedStream):
            raise TypeError(
                f"join takes a keyed stream, not {type(other).__name__}; call key_by on both sides"
            )
        choose("kind of join", how, ("inner", "left", "right", "outer"))
        inputs = [*self._links, *self._links_of(other, "join")]
        if self._pipeline.streaming and how != "inner":
            raise InvalidRequest(
                f"a stream never shows that a record has no match, so it has no {how} join; use an inner "
                "join, or union the sides and wait for a match with process and a timer"
            )
        code = partial(RunningJoin, self._pipeline.skips) if self._pipeline.streaming else partial(Join, how)
        node = self._node("join", Role.HOLDER, code, name, parallelism)
        node.state, node.timed = "join", have_times(inputs)
        node.inputs, node.left_inputs, node.detail = inputs, len(self._links), how
        return Stream(self._pipeline, [Link(node)])

    def window(
        self,
        size: Duration | None = None,
        *,
        slide: Duration | None = None,
        gap: Duration | None = None,
        time: Clock = "event",
    ) -> WindowedStream[K, T]:
        """Windows of `size` that start every `slide` or end to end, or sessions that a `gap` ends."""
        self._pipeline.require_streaming(
            "window", "; or put the window in the key, as in (user, seconds // 60)"
        )
        shape = window_shape(size, slide, gap, time)
        if shape.in_event_time and not have_times(self._links):
            raise InvalidRequest(
                "these records have no event times; give each source an event_time, as in "
                'read_jsonl(path, event_time=lambda row: row["time"]), or use window(..., time="processing")'
            )
        return WindowedStream(self._pipeline, self._links, self._parallelism, shape)

    def process(
        self,
        function: Callable[[T, KeyContext[K, S]], Iterable[U] | None],
        on_timer: Callable[[KeyContext[K, S]], Iterable[U] | None] | None = None,
        *,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> Stream[U]:
        """Calls `function(record, context)`, and `on_timer(context)` for the timers that they set.

        Each yields records, or returns a list of them or None. The context has the key's state.
        """
        self._pipeline.require_streaming("process", "; or use fold")
        checked_function("process", function)
        if on_timer is not None:
            checked_function("on_timer", on_timer)
        code = partial(
            cast("_Maker", Process), function, on_timer, have_times(self._links), self._pipeline.skips
        )
        node = self._node("process", Role.HOLDER, code, name, parallelism)
        node.state = "process"
        return Stream(self._pipeline, [Link(node)])

    def bad_records(self) -> Stream[BadRecord]:
        """Diverts the records that have no valid key, each in a dict with its error."""
        return Stream(self._pipeline, self._side(BAD, "bad_records", "key_by"))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise _unaggregated(self, name, "count, sum, reduce, fold or join")

    def _aggregate(
        self, kind: str, arguments: tuple[object, ...], name: str | None, parallelism: int | None
    ) -> list[Link]:
        node, skips = self._node(kind, Role.HOLDER, None, name, parallelism), self._pipeline.skips
        if not self._pipeline.streaming:
            aggregation = _AGGREGATIONS[kind](*arguments)
            node.code, node.combiner = (
                partial(Aggregate, aggregation),
                None if kind == "fold" else aggregation,
            )
        elif kind == "count":
            node.code = partial(RunningCount, skips)
        else:
            node.code = partial(Running, _ACCUMULATORS[kind](*arguments), skips)
        node.state = kind
        return [Link(node)]


class WindowedStream(Records, Generic[K, T]):
    """Records grouped by key and window. An aggregation yields `(key, start, end, value)` as each closes."""

    def __init__(self, pipeline: Pipeline, links: Sequence[Link], parallelism: int, shape: Shape) -> None:
        super().__init__(pipeline, links, parallelism)
        self._shape = shape

    def count(
        self, *, name: str | None = None, parallelism: int | None = None
    ) -> Stream[tuple[K, float, float, int]]:
        return Stream(self._pipeline, self._aggregate("count", (), name, parallelism))

    @overload
    def sum(
        self, *, name: str | None = ..., parallelism: int | None = ...
    ) -> Stream[tuple[K, float, float, T]]: ...

    @overload
    def sum(
        self, value: Callable[[T], U], *, name: str | None = ..., parallelism: int | None = ...
    ) -> Stream[tuple[K, float, float, U]]: ...

    def sum(self, value: object = None, *, name: str | None = None, parallelism: int | None = None) -> object:
        """Adds up `value(record)`, or the records themselves."""
        return Stream(self._pipeline, self._aggregate("sum", _sum(value), name, parallelism))

    def reduce(
        self, function: Callable[[T, T], T], *, name: str | None = None, parallelism: int | None = None
    ) -> Stream[tuple[K, float, float, T]]:
        """Makes two records into one, until one is left. `function` must be associative."""
        arguments = (checked_function("reduce", function),)
        return Stream(self._pipeline, self._aggregate("reduce", arguments, name, parallelism))

    def fold(
        self,
        initial: U,
        function: Callable[[U, T], U],
        *,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> Stream[tuple[K, float, float, U]]:
        """Starts each window from a copy of `initial`. A session keeps its records until it closes."""
        return Stream(self._pipeline, self._aggregate("fold", _fold(initial, function), name, parallelism))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise _unaggregated(self, name, "count, sum, reduce or fold")

    def _aggregate(
        self, kind: str, arguments: tuple[object, ...], name: str | None, parallelism: int | None
    ) -> list[Link]:
        shape, accumulator = self._shape, _ACCUMULATORS[kind](*arguments)
        code = partial(FixedWindows if shape.slide else Sessions, shape, accumulator, self._pipeline.skips)
        node = self._node(f"window_{kind}", Role.HOLDER, code, name, parallelism)
        node.detail, node.timed = describe_shape(shape), shape.in_event_time
        node.state, node.sides = f"{kind} over {node.detail}", [BAD, LATE] if node.timed else [BAD]
        return [Link(node)]


def _sum(value: object) -> tuple[object, ...]:
    return () if value is None else (checked_function("sum", value),)


def _fold(initial: object, function: object) -> tuple[object, ...]:
    if isinstance(initial, type | FunctionType):
        raise TypeError("fold takes a first value and then a function, as in fold([], add_to_list)")
    return initial, checked_function("fold", function)


def _unaggregated(records: Records, name: str, ways: str) -> AttributeError:
    problem = f"a {type(records).__name__} has no {name!r}"
    if not name.startswith("_") and hasattr(Stream, name):
        problem += f"; aggregate it first, with {ways}"
    return AttributeError(problem)
