"""Turns a flow's graph into a job's vertices and edges, and its operators into what a runner loads."""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Final, cast

from slotyard import limits
from slotyard.blobs import blob_name
from slotyard.calls.local_modules import LocalModules
from slotyard.errors import InvalidRequest
from slotyard.flow.graph import Chain, Graph, Link, Node, Route
from slotyard.flow.streaming import Streaming
from slotyard.runner import values
from slotyard.runner.operators.iterable import IterableSource
from slotyard.runner.operators.outputs import Broadcast, Forward, Rebalance
from slotyard.runner.operators.plan import Plan, Role, Step
from slotyard.runner.operators.shuffle import Combine, Shuffle
from slotyard.runner.operators.weights import Batcher
from slotyard.runner.stateful.transforms import KeysOnly
from slotyard.runner.streaming import senders
from slotyard.runner.streaming.plan import StreamPlan, StreamRole, StreamStep
from slotyard.sizes import format_size
from slotyard.wire.v1 import jobs_pb2 as pb

_SENDERS: Final = {Route.FORWARD: Forward, Route.REBALANCE: Rebalance, Route.BROADCAST: Broadcast}
_STREAM_SENDERS: Final[Mapping[Route, Callable[..., object]]] = {
    Route.FORWARD: senders.Forward,
    Route.REBALANCE: senders.Rebalance,
    Route.BROADCAST: senders.Broadcast,
    Route.KEYED: senders.Keyed,
}
_STREAM_ROLES: Final = {Role.SOURCE: StreamRole.SOURCE, Role.SINK: StreamRole.SINK}
_PATTERNS: Final = {Route.FORWARD: pb.Edge.PATTERN_POINTWISE, Route.BROADCAST: pb.Edge.PATTERN_BROADCAST}


def add_graph(spec: pb.JobSpec, graph: Graph, pipelined: bool) -> None:
    for chain in graph.chains:
        spec.vertices.add(name=chain.name, operators=pb.Operators(parallelism=chain.parallelism))
    for link, consumer in graph.edges:
        spec.edges.add(
            producer=graph.vertex_of[link.node],
            consumer=graph.vertex_of[consumer],
            pattern=_PATTERNS.get(link.route, pb.Edge.PATTERN_ALL_TO_ALL),
            pipelined=pipelined,
        )


class Package:
    """`code`, and the `blobs` that it refers to, by name. Functions are pickled as they now are."""

    def __init__(
        self, graph: Graph, hooks: Mapping[str, object], budget: int, streaming: Streaming | None
    ) -> None:
        self.blobs = {blob_name(node.blob): node.blob for node in graph.names if node.blob}
        self._graph = graph
        self._outputs: defaultdict[Node, list[int]] = defaultdict(list)
        self._inputs: defaultdict[Node, list[int]] = defaultdict(list)
        for number, edge in enumerate(graph.edges):
            self._outputs[edge.link.node].append(number)
            self._inputs[edge.consumer].append(number)
        pickled_hooks = {name: self._pickle(f"the hook {name}", hook) for name, hook in hooks.items()}
        plan: Plan | StreamPlan
        if streaming:
            plan = streaming.plan(
                [self._stream_steps(each, streaming.skips) for each in graph.chains], pickled_hooks
            )
        else:
            plan = Plan(list(map(self._steps, graph.chains)), pickled_hooks, budget)
        archive = LocalModules().refresh()
        modules = self._add_blob("the local modules", archive) if archive else ""
        self.code = pickle.dumps((modules, self._pickle("the flow", plan)), 5)

    def _steps(self, chain: Chain) -> list[Step]:
        steps: list[Step] = []
        step_of: dict[Node, Step] = {}
        for node in chain.nodes:
            if steps:
                step_of[node.inputs[0].node].feeds.append(len(steps))
            step_of[node] = self._operator(node)
            steps.append(step_of[node])
            for number in self._outputs[node]:
                step_of[node].feeds.append(len(steps))
                steps.append(self._sender(number))
        return steps

    def _stream_steps(self, chain: Chain, skips: bool) -> list[StreamStep]:
        steps: list[StreamStep] = []
        step_of: dict[Node, StreamStep] = {}

        def add(link: Link | None, step: StreamStep) -> StreamStep:
            if link:
                feeder = step_of[link.node]
                (feeder.sides.setdefault(link.side, []) if link.side else feeder.feeds).append(len(steps))
            steps.append(step)
            return step

        for node in chain.nodes:
            name, role = self._graph.names[node], _STREAM_ROLES.get(node.role, StreamRole.OPERATOR)
            label, _, code, _ = self._operator(node)
            if node.kind == "collect":
                role, code = StreamRole.COLLECT, b""
            step = StreamStep(name, label, role, code, [], {}, node.state, skips)
            step_of[node] = add(node.inputs[0] if steps else None, step)
            for number in self._outputs[node]:
                link, consumer = self._graph.edges[number]
                sender = KeysOnly if consumer.kind == "count" else _STREAM_SENDERS[link.route]
                code = self._pickle("an edge", partial(sender, number))
                add(link, StreamStep(name, label, StreamRole.OPERATOR, code, [], {}, ""))
        return steps

    def _operator(self, node: Node) -> Step:
        code = node.code
        if node.left_inputs:
            code = partial(cast("Callable[..., object]", code), self._inputs[node][: node.left_inputs])
        return self._step(self._graph.label(node), node.role, code)

    def _sender(self, number: int) -> Step:
        link, consumer = self._graph.edges[number]
        if link.key is None:
            return self._step(
                self._graph.label(link.node), Role.OPERATOR, partial(_SENDERS[link.route], number)
            )
        self._pickle(f"operator {link.key.label}", link.key.function)  # So that it is the one to be named.
        sender = partial(Combine, consumer.combiner) if consumer.combiner else partial(Shuffle)
        return self._step(self._graph.label(consumer), Role.HOLDER, partial(sender, number, *link.key))

    def _step(self, label: str, role: Role, code: object) -> Step:
        return Step(label, role, self._pickle(f"operator {label}", code), [])

    def _pickle(self, what: str, value: object) -> bytes:
        try:
            pickled = values.dumps(value)
        except Exception as error:
            raise InvalidRequest(
                f"{what} cannot be sent to the cluster: {error}\n"
                "make what it cannot pickle, such as a file or a connection, inside the function"
            ) from error
        if len(pickled) <= limits.INLINE_BYTES // 2:
            return pickled
        return pickle.dumps(values.InBlob(self._add_blob(what, pickled)), 5)

    def _add_blob(self, what: str, data: bytes) -> str:
        _check_upload(what, len(data))
        self.blobs[name := blob_name(data)] = data
        return name


def pack_iterable(records: Iterable[object]) -> tuple[IterableSource, bytes]:
    """The source, and the blob that it reads."""
    rest, batcher, firsts, offsets = iter(records), Batcher(), [0], [0]
    with io.BytesIO() as blob:
        while chunk := batcher.take(rest):
            try:
                blob.write(values.dumps(chunk))
            except Exception as error:
                raise InvalidRequest(f"from_iterable: a record cannot be pickled: {error}") from error
            _check_upload("from_iterable's records", blob.tell())
            firsts.append(firsts[-1] + len(chunk))
            offsets.append(blob.tell())
        data = blob.getvalue()
    return IterableSource(blob_name(data), firsts, offsets), data


def _check_upload(what: str, size: int) -> None:
    if size > limits.UPLOAD_BYTES:
        raise InvalidRequest(
            f"{what}: the limit on an upload is {format_size(limits.UPLOAD_BYTES)}; put the data in files "
            "that the nodes can read"
        )
