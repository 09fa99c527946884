"""Ranks the nodes that have idle GPUs by how little an ask would strand there.

Nodes in one state are scored as one. Each size of ask keeps its ranking, and scores only the states that
have appeared since it was last asked for.
"""

from bisect import insort
from collections.abc import Iterator, Mapping
from itertools import count, pairwise, repeat, takewhile
from typing import Final, NamedTuple

from jobmanager.core.ask_mix import AskMix
from jobmanager.core.devices import WHOLE, Device, gpus_in
from jobmanager.core.objects import Shape
from jobmanager.core.pools import Node
from jobmanager.core.stranding import Idle, Layout, Measure, Want, after, ways_to_take
from slotyard.resources import GPUS, MEMORY, VCORE, Resources

BATCH: Final = 256
"""The most states that one placement scores, so long as one of them will do. The rest wait for the next."""
_RANKINGS: Final = 256
_MOST_DEVICES: Final = 256


class _Key(NamedTuple):
    place: float
    idle: Idle
    sites: int
    room: frozenset[tuple[str, int]]
    unbroken: int
    """All its GPU, if none is in use."""


class _State:
    __slots__ = ("key", "layout", "nodes", "room", "serial", "usable")

    def __init__(self, key: _Key, serial: int, room: Mapping[str, int], layout: Layout) -> None:
        self.key, self.serial, self.room, self.layout = key, serial, room, layout
        self.usable = layout.usable(room.get(VCORE, 0), room.get(MEMORY, 0))
        self.nodes: dict[Node, None] = {}
        """Once empty, it stays so."""


_Ranked = tuple[int, float, int, _State]
"""What is lost, the place in the node order, and a serial that keeps the states from being compared."""


class _Ranking:
    __slots__ = ("newest", "ranked", "unscored")

    def __init__(self) -> None:
        self.newest = -1
        self.ranked: list[_Ranked] = []
        self.unscored: list[_State] = []


class Packer:
    def __init__(self, mix: AskMix, fill: bool) -> None:
        self._mix, self._fill = mix, fill
        self.filed: dict[Node, tuple[float, Mapping[str, int]]] = {}
        """Each node's place in the node order, which breaks ties, and its unreserved room."""
        self._serials = count()
        self._start_over()

    def file(self, node: Node, place: float, room: Mapping[str, int]) -> None:
        self.filed[node] = place, room
        self._changed[node] = None

    def unfile(self, node: Node) -> None:
        if self.filed.pop(node, None):
            self._changed.pop(node, None)
            if state := self._state_of.pop(node, None):
                del state.nodes[node]
                if not state.nodes:
                    del self._states[state.key]

    def strands_nothing(self, node: Node, need: Resources) -> bool:
        """For a need with no GPUs."""
        return node not in self.filed or not next(self.losses(node, need))

    def losses(self, node: Node, need: Resources) -> Iterator[int]:
        """What each further copy of a need with no GPUs would strand there. It never ends."""
        if node not in self.filed:
            yield from repeat(0)
        self._follow_mix()
        room = self.filed[node][1]
        cpus, memory = room.get(VCORE, 0), room.get(MEMORY, 0)
        usable = self._measure.layout(_idle(node, room), self._measure.sites_of(node)).usable
        left = (usable(cpus - copies * need[VCORE], memory - copies * need[MEMORY]) for copies in count())
        yield from (before - later for before, later in pairwise(left))

    def ranked(self, shape: Shape) -> Iterator[Node]:
        """The nodes with room for the shape, best first. Whether they would take it is still to be asked."""
        self._catch_up()
        need, site = shape.resources, self._measure.site_bit(shape)
        ranking = self._ranking(need, site)
        ranked, at = ranking.ranked, 0
        for each in self._score(ranking.unscored, need, site):
            insort(ranked, each)
        while at < len(ranked):
            if nodes := ranked[at][3].nodes:
                yield from nodes
                at += 1
            else:
                del ranked[at]
        while ranking.unscored:
            more = sorted(self._score(ranking.unscored, need, site))
            for each in more:
                insort(ranked, each)
            yield from (node for each in more for node in each[3].nodes)

    def choose_devices(self, node: Node, need: Resources, able: list[Device]) -> tuple[Device, ...]:
        """Of equal choices, the first in `able`."""
        share = min(need[GPUS], WHOLE)
        offers = [(each.free(), each.type) for each in able]
        ways = ways_to_take(offers, need[GPUS] // share)
        if len(ways) > 1:
            self._follow_mix()
            measure, idle = self._measure, _idle(node, {})
            sites, left = measure.sites_of(node), [node.room(name) - need[name] for name in (VCORE, MEMORY)]
            ways.sort(
                key=lambda way: (
                    -measure.layout(after(idle, [offers[at] for at in way], share), sites).usable(*left)
                )
            )
        return tuple(able[at] for at in ways[0])

    def _start_over(self) -> None:
        self._measure = Measure(self._mix.typical, self._fill)
        self._changed: dict[Node, None] = dict.fromkeys(self.filed)
        self._state_of: dict[Node, _State] = {}
        self._states: dict[_Key, _State] = {}
        """Oldest first."""
        self._rankings: dict[tuple[Resources, int], _Ranking] = {}

    def _follow_mix(self) -> None:
        if self._measure.mix is not self._mix.typical:
            self._start_over()

    def _catch_up(self) -> None:
        self._follow_mix()
        measure = self._measure
        for node in self._changed:
            place, room = self.filed[node]
            idle, sites = _idle(node, room), measure.sites_of(node)
            unbroken = _unbroken(node, idle) if self._fill else 0
            key = _Key(place, idle, sites, frozenset(room.items()), unbroken)
            if (state := self._states.get(key)) is None:
                state = _State(key, next(self._serials), room, measure.layout(idle, sites))
                self._states[key] = state
            state.nodes[node] = None
            self._state_of[node] = state
        self._changed.clear()

    def _ranking(self, need: Resources, site: int) -> _Ranking:
        rankings, states = self._rankings, self._states
        ranking = rankings.pop((need, site), None) or _Ranking()
        if len(rankings) == _RANKINGS:
            del rankings[next(iter(rankings))]
        rankings[need, site] = ranking
        newest = ranking.newest
        if new := list(takewhile(lambda state: state.serial > newest, reversed(states.values()))):
            ranking.newest = new[0].serial
            ranking.unscored += reversed(new)
        if len(ranking.ranked) + len(ranking.unscored) > 2 * len(states) + 16:
            ranking.ranked[:] = [each for each in ranking.ranked if each[3].nodes]
            ranking.unscored[:] = [state for state in ranking.unscored if state.nodes]
        return ranking

    def _score(self, unscored: list[_State], need: Resources, site: int) -> list[_Ranked]:
        """Takes a batch of those that have room off the end."""
        scored: list[_Ranked] = []
        want, amounts, outcomes = Want.of(need), list(need.items())[::-1], self._measure.outcomes
        while unscored and len(scored) < BATCH:
            state = unscored.pop()
            room = state.room
            if not state.nodes or site & ~state.layout.sites:
                continue
            for name, amount in amounts:
                if room.get(name, 0) < amount:
                    break
            else:
                cpus, memory = room.get(VCORE, 0) - need[VCORE], room.get(MEMORY, 0) - need[MEMORY]
                kept = max([each.usable(cpus, memory) for each in outcomes(state.layout, want)])
                lost = state.usable - kept + self._breaking(state.key.unbroken, want)
                scored.append((lost, state.key.place, state.serial, state))
        return scored

    def _breaking(self, unbroken: int, want: Want) -> int:
        """What an ask for the whole node would lose by both measures, weighted as one that is yet unseen.

        A large node strands least, so without this the largest are all broken into before such an ask comes.
        """
        return 2 * unbroken * self._mix.unseen if unbroken > want.amount > 0 else 0


def _idle(node: Node, room: Mapping[str, int]) -> Idle:
    """A node that only counts its GPUs, as a shim's does, has so many whole ones."""
    if node.devices:
        return tuple(sorted([(free, each.type) for each in node.devices if (free := each.free()) > 0]))
    return ((WHOLE, ""),) * min(gpus_in(room) // WHOLE, _MOST_DEVICES)


def _unbroken(node: Node, idle: Idle) -> int:
    amount = sum([free for free, _ in idle])
    return amount if amount == gpus_in(node.capacity) else 0
