"""A stream: each method adds an operator to its flow."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.flow.arguments import checked_function, choose
from slotyard.flow.ends import Writable, have_times
from slotyard.flow.graph import Key, Link, Node, Route, call_site, checked_name, checked_parallelism
from slotyard.options import whole_number
from slotyard.runner.operators import transforms as batch
from slotyard.runner.operators.plan import Role
from slotyard.runner.stateful import transforms as streaming
from slotyard.runner.stateful.guarded import BAD, LATE, BadRecord

if TYPE_CHECKING:
    import pyarrow

    from slotyard.flow.keyed import KeyedStream

T = TypeVar("T")
U = TypeVar("U")
K = TypeVar("K", bound=Hashable)


class Stream(Writable[T]):
    """Records of a flow. It may feed any number of operators, and each gets records of its own."""

    def map(
        self, function: Callable[[T], U], *, name: str | None = None, parallelism: int | None = None
    ) -> Stream[U]:
        return Stream(
            self._pipeline, self._step("map", (batch.Map, streaming.Map), function, name, parallelism)
        )

    def flat_map(
        self, function: Callable[[T], Iterable[U]], *, name: str | None = None, parallelism: int | None = None
    ) -> Stream[U]:
        makers = batch.FlatMap, streaming.FlatMap
        return Stream(self._pipeline, self._step("flat_map", makers, function, name, parallelism))

    def filter(
        self, function: Callable[[T], object], *, name: str | None = None, parallelism: int | None = None
    ) -> Stream[T]:
        makers = batch.Filter, streaming.Filter
        return Stream(self._pipeline, self._step("filter", makers, function, name, parallelism))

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
        makers = batch.MapBatches, streaming.MapBatches
        links = self._step("map_batches", makers, function, name, parallelism, size, format == "arrow")
        return Stream(self._pipeline, links)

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
        from slotyard.flow.keyed import KeyedStream  # It imports this module.

        key = Key(f"{checked_name(name) or 'key_by'} ({call_site()})", checked_function("key_by", function))
        links = [link._replace(key=key) for link in self._routed(Route.KEYED, None)]
        if self._pipeline.streaming:
            links = [self._keying(link, key, checked_name(name) * (link is links[0])) for link in links]
        return KeyedStream(self._pipeline, links, checked_parallelism(parallelism) or self._parallelism)

    def late_records(self) -> Stream[Any]:
        """Of a window's results: the records that came after all of their windows had closed."""
        return Stream(
            self._pipeline, self._side(LATE, "late_records", "an aggregate of a window in event time")
        )

    def bad_records(self) -> Stream[BadRecord]:
        """Diverts the records that this stream's operator or source fails on, as dicts with their errors."""
        return Stream(self._pipeline, self._side(BAD, "bad_records", "a source or an operator"))

    # Hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            from slotyard.flow.keyed import KeyedStream

            problem = f"a Stream has no {name!r}"
            if not name.startswith("_") and name in vars(KeyedStream):
                problem += f"; call key_by first, as in stream.key_by(f).{name}(...)"
                if name != "join":
                    problem += ", or key_by(lambda _: None) to take all records together"
            raise AttributeError(problem)

        def __iter__(self):
            raise TypeError("a Stream only describes records; call collect() to run the flow and get them")

    def _routed(self, route: Route, name: str | None) -> list[Link]:
        if route is not Route.BROADCAST and any(link.route is Route.BROADCAST for link in self._links):
            raise InvalidRequest("routing again would undo the broadcast; put an operator between")
        return [link._replace(route=route, name=checked_name(name) or link.name) for link in self._links]

    def _step(
        self,
        kind: str,
        makers: tuple[Callable[..., object], Callable[..., object]],
        function: object,
        name: str | None,
        parallelism: int | None,
        *more: object,
    ) -> list[Link]:
        """`makers` are for batch and for streaming mode."""
        arguments = checked_function(kind, function), *more
        code = partial(makers[0], *arguments)
        if self._pipeline.streaming:
            code = partial(makers[1], *arguments, self._pipeline.skips)
        return [Link(self._node(kind, Role.OPERATOR, code, name, parallelism))]

    def _keying(self, link: Link, key: Key, name: str) -> Link:
        """In streaming mode keys are found by an operator, so that it can have bad records."""
        code, feeder = (
            partial(streaming.KeyBy, key.function, self._pipeline.skips),
            Link(link.node, side=link.side),
        )
        node = Node("key_by", Role.OPERATOR, code, name, link.node.parallelism, [feeder], sides=[BAD])
        node.timed, node.glued = have_times([feeder]), True
        return link._replace(node=self._pipeline.add(node), side="")
