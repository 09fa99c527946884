"""Says, with numbers, why a shape has no allocation."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches

from jobmanager.core.objects import Node, Shape
from slotyard.resources import MEMORY, VCORE, describe


@dataclass(frozen=True, slots=True)
class Explanation:
    reason: str
    message: str


def why_impossible(shape: Shape, nodes: Collection[Node]) -> str | None:
    """Why none of the nodes could run the shape even when empty, or None if one could."""
    if any(node.could_run(shape) for node in nodes):
        return None
    for label, value in sorted(shape.constraints):
        values = sorted({node.labels[label] for node in nodes if label in node.labels})
        if value not in values:
            seen = f"nodes have {label}={', '.join(values[:8])}" if values else "no node has that label"
            return f"it requires {label}={value}, and {seen}"
    labels = ", ".join(f"{label}={value}" for label, value in sorted(shape.constraints))
    labelled = [node for node in nodes if node.has_labels(shape)]
    if not labelled:
        return f"it requires {labels}, and no one node has all of those"
    among = f" with {labels}" if labels else ""
    for name, amount in shape.resources.items():
        largest = max(labelled, key=lambda node: node.capacity[name])
        if not largest.capacity[name]:
            known = {offered for node in labelled for offered in node.capacity} - {VCORE, MEMORY}
            guess = "".join(f' (did you mean "{close}"?)' for close in get_close_matches(name, known, 1))
            return f"it asks for {describe(name, amount)}, and no node{among} has any{guess}"
        if largest.capacity[name] < amount:
            has = describe(name, largest.capacity[name])
            return (
                f"it asks for {describe(name, amount)}, and the largest node{among}, {largest.id}, has {has}"
            )
    return f"it asks for {shape.resources}, and no one node{among} has all of that"


def why_waiting(shape: Shape, nodes: Collection[Node]) -> Explanation:
    if not nodes:
        return Explanation("no-nodes", "the cluster has no nodes; start one with `slotyard taskmanager`")
    if cause := why_impossible(shape, nodes):
        return Explanation("no-matching-node", f"no node can run a task: {cause}")
    able = [node for node in nodes if node.schedulable and node.could_run(shape)]
    if not able:
        return Explanation("no-nodes", "every node that could run a task is disconnected")
    for node in able:
        others = [held.ask.application.id for held in node.reservations if held.ask.shape != shape]
        if others and shape.resources.fits_in(node.free):
            return Explanation("reserved", f"the room on {node.id} is held for {others[0]}")
    clauses = [f"a task needs {shape.resources}"]
    for name, amount in shape.resources.items():
        if short := [node.free[name] for node in able if node.free[name] < amount]:
            where = f"{len(short)} of the {len(able)} nodes that could run it" if able[1:] else able[0].id
            clauses.append(f"at most {describe(name, max(short))} free on {where}")
    holders = Counter(each.ask.application.id for node in able for each in node.allocations.values())
    if holders:
        clauses.append("held mostly by " + ", ".join(job for job, _ in holders.most_common(3)))
    return Explanation("no-room", "; ".join(clauses))
