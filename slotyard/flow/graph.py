"""The operators that a user has described, and how they are fused into chains."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import count
from typing import Final, NamedTuple

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.options import whole_number
from slotyard.runner.operators.base import Function
from slotyard.runner.operators.plan import Role
from slotyard.runner.operators.tables import Aggregation
from slotyard.wire.checks import check_name

_LONGEST_CHAIN: Final = 100
"""Each operator calls the next, so a longer chain would use up the stack."""
_VERTEX_NAME_LENGTH: Final = 100
_RESERVED: Final = ("prepare", "commit", "clean-up")
_numbers: Final = count()


class Route(StrEnum):
    FORWARD = "forward"
    """It becomes a rebalance where the two ends differ in parallelism."""
    REBALANCE = "rebalance"
    BROADCAST = "broadcast"
    KEYED = "keyed"


class Key(NamedTuple):
    label: str
    function: Function


class Link(NamedTuple):
    node: "Node"
    route: Route = Route.FORWARD
    key: Key | None = None
    name: str = ""
    side: str = ""
    """The side output of `node` that it reads, if not the main one."""


@dataclass(eq=False, slots=True)
class Node:
    kind: str
    role: Role
    code: object
    """What its `Step` has pickled."""
    name: str
    parallelism: int
    """0: the cluster chooses."""
    inputs: Sequence[Link] = ()
    detail: str = ""
    combiner: Aggregation | None = None
    left_inputs: int = 0
    """For a join, whose code then takes their edges first."""
    blob: bytes = b""
    """An upload that its code reads."""
    state: str = ""
    """In streaming mode, the kind of state that it keeps."""
    timed: bool = False
    """Its records have event times."""
    glued: bool = False
    """It completes the operator that feeds it, so it is in that one's chain whatever the settings."""
    sides: Sequence[str] = ()
    site: str = field(default_factory=lambda: call_site())
    number: int = field(default_factory=lambda: next(_numbers))
    """It is above those of its inputs."""


class Edge(NamedTuple):
    link: Link
    consumer: Node


class Chain(NamedTuple):
    name: str
    nodes: list[Node]
    """A tree, with each node after the one that feeds it."""

    @property
    def parallelism(self) -> int:
        return self.nodes[0].parallelism


class Graph:
    """What some sinks need, and nothing else."""

    def __init__(self, sinks: Iterable[Node], chaining: bool) -> None:
        nodes = _upstream(sinks)
        self.names = _operator_names(nodes)
        self.edges: list[Edge] = []
        self.vertex_of: dict[Node, int] = {}
        members: list[list[Node]] = []
        for node in nodes:
            links = [_settled(link, node) for link in node.inputs]
            fuses = chaining and len(links) == 1 and links[0].route is Route.FORWARD
            if node.glued or (fuses and len(members[self.vertex_of[links[0].node]]) < _LONGEST_CHAIN):
                self.vertex_of[node] = self.vertex_of[links[0].node]
            else:
                self.vertex_of[node] = len(members)
                members.append([])
                self.edges += [Edge(link, node) for link in links]
            members[self.vertex_of[node]].append(node)
        words = [_vertex_name([self.names[node] for node in each]) for each in members]
        self.chains = list(map(Chain, _made_unique(words, _RESERVED), members))

    def label(self, node: Node) -> str:
        return f"{self.names[node]} ({node.site})"


def call_site() -> str:
    """Where the user's code called this package, as in "job.py:14"."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def checked_name(name: str | None) -> str:
    if name is not None and not (isinstance(name, str) and name):
        raise InvalidRequest(f"name: {name!r} must be a string that is not empty")
    check_name("an operator's name", name or "")
    return name or ""


def checked_parallelism(parallelism: int | None, option: str = "parallelism") -> int:
    return 0 if parallelism is None else whole_number(parallelism, option, 1, limits.PARALLELISM)


def _upstream(sinks: Iterable[Node]) -> list[Node]:
    found, waiting = set[Node](), list(sinks)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [link.node for link in node.inputs]
    return sorted(found, key=lambda node: node.number)


def _settled(link: Link, consumer: Node) -> Link:
    if link.route is Route.FORWARD and link.node.parallelism != consumer.parallelism:
        return link._replace(route=Route.REBALANCE)
    return link


def _operator_names(nodes: list[Node]) -> dict[Node, str]:
    named: dict[str, Node] = {}
    for node in nodes:
        if node.name and named.setdefault(node.name, node) is not node:
            raise InvalidRequest(
                f"two operators are named {node.name!r}, at {named[node.name].site} and {node.site}; "
                "rename one"
            )
    unnamed = [node for node in nodes if not node.name]
    given = dict(zip(unnamed, _made_unique([node.kind for node in unnamed], named), strict=True))
    return {node: node.name or given[node] for node in nodes}


def _made_unique(names: list[str], taken: Iterable[str]) -> list[str]:
    used, uses, unique = set(taken), Counter[str](), []
    for name in names:
        candidate = name
        while candidate in used:
            uses[name] += 1
            candidate = f"{name}-{uses[name] + 1}"
        used.add(candidate)
        unique.append(candidate)
    return unique


def _vertex_name(operators: list[str]) -> str:
    """It is typed on the command line, so it needs no quoting."""
    words = [re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-_") or "operator" for name in operators]
    name = ".".join(words)
    if len(words) > 2 and len(name) > _VERTEX_NAME_LENGTH // 2:
        name = f"{words[0]}...{words[-1]}"
    return name[:_VERTEX_NAME_LENGTH]
