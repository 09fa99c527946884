"""The rules on a JobSpec's edges, and on the scheduler and strategy that are to follow them."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import chain

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.indexes import Indexes
from slotyard.scheduler_names import STRATEGIES, Scheduler, Strategy, strategy_for
from slotyard.wire.v1 import jobs_pb2 as pb


class Step:
    """A command's vertex, as its edges see it."""

    def __init__(self, name: str, vertex: pb.Vertex, indexes: Indexes) -> None:
        self.name = name
        self.is_gang = vertex.HasField("gang")
        self.indexes = indexes

    @cached_property
    def digest(self) -> bytes:
        """Of the indexes in order, however they are cut into ranges. A step may have a thousand edges."""
        return hashlib.sha256(array("q", chain.from_iterable(self.indexes.ranges))).digest()


def check_edges(spec: pb.JobSpec) -> None:
    names = [vertex.name for vertex in spec.vertices]
    if len(spec.edges) > limits.EDGES:
        raise InvalidRequest(f"the job has {len(spec.edges):,} edges, and the limit is {limits.EDGES:,}")
    for number, edge in enumerate(spec.edges):
        for end in (edge.producer, edge.consumer):
            if not 0 <= end < len(names):
                raise InvalidRequest(
                    f"edge {number} names vertex {end}, and the vertices are numbered 0 to {len(names) - 1}"
                )
        if edge.pattern not in pb.Edge.Pattern.values():
            raise InvalidRequest(f"edge {number} has the unknown pattern {edge.pattern}")
    if cycle := find_cycle((edge.producer, edge.consumer) for edge in spec.edges):
        raise InvalidRequest(describe_cycle([names[vertex] or "main" for vertex in cycle]))


def find_cycle(edges: Iterable[tuple[int, int]]) -> list[int]:
    """Vertices of which each waits for the next, and the last for the first. Empty if there are none."""
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for producer, consumer in edges:
        sorter.add(consumer, producer)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle: list[int] = error.args[1][:0:-1]
        first = cycle.index(min(cycle))
        return cycle[first:] + cycle[:first]
    return []


def describe_cycle(names: Sequence[str]) -> str:
    if len(names) == 1:
        return f"{names[0]} waits for itself, so it could never start"
    rest = [*names[1:], names[0]]
    chained = ", which waits for ".join(rest[:10]) + (f", and so on back to {names[0]}" if rest[10:] else "")
    return f"there is a cycle: {names[0]} waits for {chained}\nremove one of these dependencies"


def check_dependencies(edges: Iterable[pb.Edge], steps: Sequence[Step]) -> None:
    """Edges between commands."""
    seen = set()
    for edge in edges:
        producer, consumer = steps[edge.producer], steps[edge.consumer]
        if edge.pipelined or edge.pattern == pb.Edge.PATTERN_BROADCAST:
            raise InvalidRequest(
                f"no records pass between the commands {producer.name} and {consumer.name}, "
                "so their edge can be neither pipelined nor a broadcast"
            )
        if (edge.producer, edge.consumer) in seen:
            raise InvalidRequest(f"{consumer.name} waits for {producer.name} twice; keep one of the edges")
        seen.add((edge.producer, edge.consumer))
        if edge.pattern == pb.Edge.PATTERN_POINTWISE:
            check_paired(producer, consumer)


def check_paired(producer: Step, consumer: Step) -> None:
    refusal = f"{consumer.name} cannot follow {producer.name} index by index"
    before, after = producer.indexes, consumer.indexes
    for step in (producer, consumer):
        if step.is_gang:
            raise InvalidRequest(f"{refusal}: {step.name} is a gang, which runs as one\nuse after")
    advice = "give both the same array, or use after"
    if len(before) != len(after):
        raise InvalidRequest(
            f"{refusal}: their numbers of tasks are {len(after):,} and {len(before):,}\n{advice}"
        )
    if len(after) > limits.PAIRED_TASKS:
        raise InvalidRequest(
            f"{refusal}: each has {len(after):,} tasks, and the limit for that is {limits.PAIRED_TASKS:,}\n"
            "use after"
        )
    if producer.digest != consumer.digest:
        pairs = zip(chain(*after.ranges), chain(*before.ranges), strict=True)
        own, other = next(pair for pair in pairs if pair[0] != pair[1])
        raise InvalidRequest(f"{refusal}: it has index {own} where {producer.name} has {other}\n{advice}")


def check_choice(what: str, name: str, known: Sequence[str]) -> None:
    if name and name not in known:
        from slotyard.yaml_nodes import suggest  # A client that names them correctly loads no YAML parser.

        raise InvalidRequest(
            f'unknown {what} "{name[:80]}"{suggest(name[:80], list(known))}\nuse one of {", ".join(known)}'
        )


def check_scheduling(spec: pb.JobSpec) -> None:
    """Refuses what could never run."""
    check_choice("scheduler", spec.scheduler, [each.value for each in Scheduler])
    check_choice("strategy", spec.strategy, [each.value for each in Strategy])
    if spec.dataflow.HasField("streaming"):
        _check_streaming(spec)
        return
    scheduler = Scheduler(spec.scheduler or Scheduler.DEFAULT)
    strategy = strategy_for(scheduler, spec.strategy)
    if strategy not in STRATEGIES[scheduler]:
        reason = (
            "it knows nothing of regions"
            if scheduler is Scheduler.LEGACY
            else "it sizes each vertex once that vertex's inputs have finished"
        )
        raise InvalidRequest(
            f"the {scheduler} scheduler cannot use the strategy {strategy}: {reason}\n"
            f"choose {' or '.join(STRATEGIES[scheduler])}, or the default scheduler"
        )
    for edge in spec.edges:
        producer, consumer = spec.vertices[edge.producer].name, spec.vertices[edge.consumer].name
        if edge.pipelined:
            _check_pipelined(scheduler, strategy, f"the edge from {producer} to {consumer} is pipelined")
        elif strategy is Strategy.EAGER:
            other = "make every edge pipelined, or " if spec.HasField("dataflow") else ""
            raise InvalidRequest(
                f"the strategy eager starts every task at once, but {consumer} must wait until {producer} "
                f"has finished\n{other}choose another strategy, such as {STRATEGIES[scheduler][0]}"
            )


def _check_streaming(spec: pb.JobSpec) -> None:
    if spec.scheduler == Scheduler.ADAPTIVE_BATCH:
        raise InvalidRequest(
            "the adaptive-batch scheduler sizes each vertex from its finished inputs, and a stream never "
            "finishes\nchoose the adaptive scheduler"
        )
    if spec.strategy in (Strategy.LAZY_FROM_SOURCES, Strategy.VERTEXWISE):
        raise InvalidRequest(
            f"the strategy {spec.strategy} starts a task only once its inputs have finished, and a "
            "stream never finishes\nleave the strategy out"
        )
    if not all(edge.pipelined for edge in spec.edges):
        raise InvalidRequest("a stream never finishes, so all of its edges must be pipelined")


def _check_pipelined(scheduler: Scheduler, strategy: Strategy, fact: str) -> None:
    if scheduler in (Scheduler.ADAPTIVE, Scheduler.ADAPTIVE_BATCH):
        raise InvalidRequest(
            f"the {scheduler} scheduler sizes each vertex of a batch job from its finished inputs, "
            f"but {fact}\nuse blocking edges, or the default scheduler"
        )
    if strategy in (Strategy.LAZY_FROM_SOURCES, Strategy.VERTEXWISE):
        whose = "the legacy scheduler's strategy" if scheduler is Scheduler.LEGACY else "the strategy"
        other = Strategy.EAGER if scheduler is Scheduler.LEGACY else Strategy.PIPELINED_REGION
        raise InvalidRequest(
            f"{whose} {strategy} starts a task only once its inputs have finished, but {fact}, so both ends "
            f"must run together\nuse blocking edges, or the strategy {other}"
        )
