"""Describes a flow's chains, edges and regions."""

from collections.abc import Iterator

from slotyard.flow.graph import Chain, Graph, Node, Route


def explain(graph: Graph, heading: str, pipelined: bool, streaming: bool) -> str:
    lines = [heading, "", "chains"]
    for chain in graph.chains:
        default = "of the flow" if streaming else "chosen by the cluster"
        lines.append(f"  {chain.name}: parallelism {chain.parallelism or default}")
        lines += _operators(graph, chain, chain.nodes[0], 2)
    lines += ["", "edges"]
    for link, consumer in graph.edges:
        ends = (graph.chains[graph.vertex_of[node]].name for node in (link.node, consumer))
        facts = [f"keyed by {link.key.label}" if link.key else link.route.value]
        facts += [f"named {link.name}"] if link.name else []
        facts += [f"{link.side} records"] if link.side else []
        facts += ["combined first"] if consumer.combiner else []
        lines.append(f"  {' -> '.join(ends)}: {', '.join(facts)}, {'pipelined' if pipelined else 'blocking'}")
    lines += [] if graph.edges else ["  none"]
    if streaming:
        kept = [f"  {name}: {node.state}" for node, name in graph.names.items() if node.state]
        return "\n".join([*lines, "", "state, by operator name", *kept])
    return "\n".join([*lines, "", "regions", *_regions(graph, pipelined)])


def _operators(graph: Graph, chain: Chain, node: Node, depth: int) -> Iterator[str]:
    """Only a fork adds a level of indentation."""
    kind = node.kind if node.name else ""
    side = f"of the {side} records" if node is not chain.nodes[0] and (side := node.inputs[0].side) else ""
    yield " ".join(filter(None, ["  " * depth + graph.label(node), kind, node.detail, side]))
    fed = [each for each in chain.nodes[1:] if each.inputs[0].node is node]
    for each in fed:
        first, *rest = _operators(graph, chain, each, depth + (len(fed) > 1))
        yield f"{'  ' * depth}+ {first.lstrip()}" if len(fed) > 1 else first
        yield from rest


def _regions(graph: Graph, pipelined: bool) -> Iterator[str]:
    """A flow's edges are all of one kind, so no regions wait for one another, and none has to be merged."""
    groups = [frozenset([vertex]) for vertex in range(len(graph.chains))]
    for link, consumer in graph.edges if pipelined else ():
        joined = groups[graph.vertex_of[link.node]] | groups[graph.vertex_of[consumer]]
        groups = [joined if group <= joined else group for group in groups]
    crossed = {graph.vertex_of[edge.consumer] for edge in graph.edges if edge.link.route is not Route.FORWARD}
    for group in dict.fromkeys(groups):
        names = ", ".join(graph.chains[vertex].name for vertex in sorted(group))
        width = graph.chains[min(group)].parallelism
        if width == 1 or (len(group) > 1 and group & crossed):
            yield f"  {names}: one region"
        else:
            each = f"one for each {'index' if len(group) > 1 else 'subtask'}"
            yield f"  {names}: {width} regions, {each}" if width else f"  {names}: {each}"
