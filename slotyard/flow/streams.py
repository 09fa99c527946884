"""Streams and keyed streams: each method adds an operator to their flow."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from inspect import isasyncgenfunction, iscoroutinefunction
from types import FunctionType
from typing import TYPE_CHECKING, Generic, Literal, TypeVar, cast, overload

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.flow.graph import Key, Link, Node, Route, call_site, checked_name, checked_parallelism
from slotyard.options import PathLike, whole_number
from slotyard.runner.connectors.csv_files import CsvSink
from slotyard.runner.connectors.jsonl import JsonlSink
from slotyard.runner.connectors.parquet import ParquetSink
from slotyard.runner.connectors.staging import Compression, FileSink
from slotyard.runner.connectors.text import TextSink
from slotyard.runner.operators.aggregate import Aggregate
from slotyard.runner.operators.base import Function
from slotyard.runner.operators.join import Join
from slotyard.runner.operators.outputs import Collect
from slotyard.runner.operators.plan import Role
from slotyard.runner.operators.tables import Aggregation, Binary, Count, Fold, Reduce, Sum
from slotyard.runner.operators.transforms import Expand, Filter, FlatMap, Map, MapBatches
from slotyard.wire.graph_checks import check_choice

if TYPE_CHECKING:
    import pyarrow

    from slotyard.client import Client
    from slotyard.flow.pipeline import Pipeline

T = TypeVar("T")
U = TypeVar("U")
K = TypeVar("K", bound=Hashable)


class _Records:
    """Where some records come from, and how they are to reach the next operator."""

    def __init__(self, pipeline: Pipeline, links: Sequence[Link], parallelism: int = 0) -> None:
        self._pipeline = pipeline
        self._links = links
        self._parallelism = parallelism
        """The next operator's, unless that has its own."""

    def _node(self, kind: str, role: Role, code: object, name: str | None, parallelism: int | None) -> Node:
        width = checked_parallelism(parallelism) or self._parallelism or self._pipeline.parallelism
        return self._pipeline.add(Node(kind, role, code, checked_name(name), width, self._links))

    def _links_of(self, other: _Records, kind: str) -> Sequence[Link]:
        if other._pipeline is not self._pipeline:
            raise InvalidRequest(f"{kind} got streams of two flows; make both from the same Flow")
        return other._links

    # Hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            problem = f"a {type(self).__name__} has no {name!r}"
            if not name.startswith("_") and name in vars(KeyedStream):
                problem += f"; call key_by first, as in stream.key_by(f).{name}(...)"
                if name != "join":
                    problem += ", or key_by(lambda _: None) to take all records together"
            elif not name.startswith("_") and name in vars(Stream):
                problem += "; aggregate it first, with count, sum, reduce, fold or join"
            raise AttributeError(problem)


class Stream(_Records, Generic[T]):
    """Records of a flow. It may feed any number of operators, and each gets records of its own."""

    def map(
        self, function: Callable[[T], U], *, name: str | None = None, parallelism: int | None = None
    ) -> Stream[U]:
        code = partial(Map, _function("map", function))
        return Stream(self._pipeline, [Link(self._node("map", Role.OPERATOR, code, name, parallelism))])

    def flat_map(
        self, function: Callable[[T], Iterable[U]], *, name: str | None = None, parallelism: int | None = None
    ) -> Stream[U]:
        code = partial(FlatMap, cast("Expand", _function("flat_map", function)))
        return Stream(self._pipeline, [Link(self._node("flat_map", Role.OPERATOR, code, name, parallelism))])

    def filter(
        self, function: Callable[[T], object], *, name: str | None = None, parallelism: int | None = None
    ) -> Stream[T]:
        code = partial(Filter, _function("filter", function))
        return Stream(self._pipeline, [Link(self._node("filter", Role.OPERATOR, code, name, parallelism))])

    @overload
    def map_batches(
        self,
        function: Callable[[list[T]], Iterable[U]],
        *,
        batch_size: int = ...,
        format: Literal["list"] = ...,
        name: str | None = ...,
        parallelism: int | None = ...,
    ) -> Stream[U]: ...

    @overload
    def map_batches(
        self,
        function: Callable[[pyarrow.RecordBatch], object],
        *,
        batch_size: int = ...,
        format: Literal["arrow"],
        name: str | None = ...,
        parallelism: int | None = ...,
    ) -> Stream[dict[str, object]]: ...

    def map_batches(
        self,
        function: object,
        *,
        batch_size: int = 1024,
        format: str = "list",
        name: str | None = None,
        parallelism: int | None = None,
    ) -> object:
        """Calls `function` with a list of records or, for the format "arrow", a RecordBatch made from dicts.

        It returns any number of records, or an Arrow batch or table, whose rows become dicts.
        """
        choose("format", format, ("list", "arrow"))
        size = whole_number(batch_size, "batch_size", 1, limits.AMOUNT)
        code = partial(MapBatches, _function("map_batches", function), size, format == "arrow")
        return Stream(
            self._pipeline, [Link(self._node("map_batches", Role.OPERATOR, code, name, parallelism))]
        )

    def union(
        self, *others: Stream[U], name: str | None = None, parallelism: int | None = None
    ) -> Stream[T | U]:
        """The records of all, with repeats. They are interleaved in no set order."""
        links = list(self._links)
        for other in others:
            if not isinstance(other, Stream):
                raise TypeError(f"union takes streams, not {type(other).__name__}")
            links += self._links_of(other, "union")
        named = [link._replace(name=checked_name(name) or link.name) for link in links]
        return Stream(self._pipeline, named, checked_parallelism(parallelism) or self._parallelism)

    def rebalance(self, *, name: str | None = None, parallelism: int | None = None) -> Stream[T]:
        """Deals the records out evenly among the next operator's subtasks."""
        width = checked_parallelism(parallelism) or self._parallelism
        return Stream(self._pipeline, self._routed(Route.REBALANCE, name), width)

    def broadcast(self, *, name: str | None = None, parallelism: int | None = None) -> Stream[T]:
        """Gives every record to each of the next operator's subtasks."""
        width = checked_parallelism(parallelism) or self._parallelism
        return Stream(self._pipeline, self._routed(Route.BROADCAST, name), width)

    def key_by(
        self, function: Callable[[T], K], *, name: str | None = None, parallelism: int | None = None
    ) -> KeyedStream[K, T]:
        """Brings together the records whose keys are equal."""
        key = Key(f"{checked_name(name) or 'key_by'} ({call_site()})", _function("key_by", function))
        links = [link._replace(key=key) for link in self._routed(Route.KEYED, None)]
        return KeyedStream(self._pipeline, links, checked_parallelism(parallelism) or self._parallelism)

    def collect(self, client: Client | None = None) -> list[T]:
        """Returns this stream's records. It also runs and commits the flow's sinks that have not yet run.

        The records are in the order of the input, unless a shuffle or a union lies between.
        """
        collector = self._sink("collect", Role.OPERATOR, Collect, None, None)
        return cast("list[T]", self._pipeline.collect(collector, client))

    def write_text(
        self,
        directory: PathLike,
        *,
        overwrite: bool = False,
        compression: Compression = None,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> None:
        """A line for each record."""
        sink = TextSink(self._pipeline.output(directory), overwrite=overwrite, compression=compression)
        self._write("write_text", sink, name, parallelism)

    def write_jsonl(
        self,
        directory: PathLike,
        *,
        overwrite: bool = False,
        compression: Compression = None,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> None:
        """A line of JSON for each record. Tuples become arrays."""
        sink = JsonlSink(self._pipeline.output(directory), overwrite=overwrite, compression=compression)
        self._write("write_jsonl", sink, name, parallelism)

    def write_csv(
        self,
        directory: PathLike,
        *,
        columns: Sequence[str] | None = None,
        header: bool = True,
        delimiter: str = ",",
        overwrite: bool = False,
        compression: Compression = None,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> None:
        """A row for each record."""
        sink = CsvSink(
            self._pipeline.output(directory),
            columns=columns,
            header=header,
            delimiter=delimiter,
            overwrite=overwrite,
            compression=compression,
        )
        self._write("write_csv", sink, name, parallelism)

    def write_parquet(
        self,
        directory: PathLike,
        *,
        columns: Sequence[str] | None = None,
        schema: pyarrow.Schema | None = None,
        overwrite: bool = False,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> None:
        """A row for each record."""
        sink = ParquetSink(
            self._pipeline.output(directory), columns=columns, schema=schema, overwrite=overwrite
        )
        self._write("write_parquet", sink, name, parallelism)

    if not TYPE_CHECKING:

        def __iter__(self):
            raise TypeError("a Stream only describes records; call collect() to run the flow and get them")

    def _routed(self, route: Route, name: str | None) -> list[Link]:
        if route is not Route.BROADCAST and any(link.route is Route.BROADCAST for link in self._links):
            raise InvalidRequest("routing again would undo the broadcast; put an operator between")
        return [Link(link.node, route, name=checked_name(name) or link.name) for link in self._links]

    def _sink(self, kind: str, role: Role, code: object, name: str | None, parallelism: int | None) -> Node:
        """It stays with the operator that feeds it, and so keeps that one's order."""
        stays = all(link.route is Route.FORWARD for link in self._links)
        default = self._links[0].node.parallelism if stays else self._pipeline.parallelism
        width = checked_parallelism(parallelism) or self._parallelism or default
        return Node(kind, role, code, checked_name(name), width, self._links)

    def _write(self, kind: str, sink: FileSink, name: str | None, parallelism: int | None) -> None:
        node = self._sink(kind, Role.SINK, sink, name, parallelism)
        node.detail = sink.label
        self._pipeline.sinks.append(node)


class KeyedStream(_Records, Generic[K, T]):
    """Records grouped by key. An aggregation yields `(key, value)` once for each key."""

    def count(self, *, name: str | None = None, parallelism: int | None = None) -> Stream[tuple[K, int]]:
        return Stream(self._pipeline, self._aggregate("count", Count(), name, parallelism))

    @overload
    def sum(self, *, name: str | None = ..., parallelism: int | None = ...) -> Stream[tuple[K, T]]: ...

    @overload
    def sum(
        self, value: Callable[[T], U], *, name: str | None = ..., parallelism: int | None = ...
    ) -> Stream[tuple[K, U]]: ...

    def sum(self, value: object = None, *, name: str | None = None, parallelism: int | None = None) -> object:
        """Adds up `value(record)`, or the records themselves."""
        aggregation = Sum(None if value is None else _function("sum", value))
        return Stream(self._pipeline, self._aggregate("sum", aggregation, name, parallelism))

    def reduce(
        self, function: Callable[[T, T], T], *, name: str | None = None, parallelism: int | None = None
    ) -> Stream[tuple[K, T]]:
        """Makes two records into one, until one is left. `function` must be associative."""
        aggregation = Reduce(cast("Binary", _function("reduce", function)))
        return Stream(self._pipeline, self._aggregate("reduce", aggregation, name, parallelism))

    def fold(
        self,
        initial: U,
        function: Callable[[U, T], U],
        *,
        name: str | None = None,
        parallelism: int | None = None,
    ) -> Stream[tuple[K, U]]:
        """Starts each key from a copy of `initial`, and applies `function(so_far, record)` to each record."""
        if isinstance(initial, type | FunctionType):
            raise TypeError("fold takes a first value and then a function, as in fold([], add_to_list)")
        aggregation = Fold(initial, cast("Binary", _function("fold", function)))
        return Stream(self._pipeline, self._aggregate("fold", aggregation, name, parallelism))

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
        node = self._node("join", Role.HOLDER, partial(Join, how), name, parallelism)
        node.inputs, node.left_inputs, node.detail = inputs, len(self._links), how
        return Stream(self._pipeline, [Link(node)])

    def _aggregate(
        self, kind: str, aggregation: Aggregation, name: str | None, parallelism: int | None
    ) -> list[Link]:
        node = self._node(kind, Role.HOLDER, partial(Aggregate, aggregation), name, parallelism)
        node.combiner = None if isinstance(aggregation, Fold) else aggregation
        return [Link(node)]


def choose(what: str, name: object, known: Sequence[str]) -> None:
    check_choice(what, name if isinstance(name, str) and name else repr(name), known)


def _function(kind: str, function: object) -> Function:
    if not callable(function):
        hint = f", as in lambda record: record[{function!r}]" if isinstance(function, str | int) else ""
        raise TypeError(f"{kind} takes a function{hint}, not {type(function).__name__}")
    if iscoroutinefunction(function) or isasyncgenfunction(function):
        raise TypeError(f"{kind} takes a plain function, not an async one; call asyncio.run inside it")
    return function
