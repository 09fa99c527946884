"""Waiting asks, indexed by shape, with the application that holds the least at the front."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count

from jobmanager.core.objects import Ask, Node, Shape

_Place = tuple[float, int, Ask]
"""Share, then turn. Turns are unique, so asks are never compared."""


class WaitingAsks:
    def __init__(self) -> None:
        self._lines: dict[Shape, list[_Place]] = {}
        self._places: dict[Ask, _Place] = {}
        self._turns = count()
        # Shapes that may fit somewhere. The others are not tried again until a node gains room.
        self._open: set[Shape] = set()
        self._fronts: list[tuple[float, int, int, Shape]] = []
        """A heap of the fronts of the open shapes' lines, and of former fronts, which are passed over."""

    def __bool__(self) -> bool:
        return bool(self._places)

    def asks(self) -> list[Ask]:
        return list(self._places)

    def file(self, ask: Ask, share: float) -> None:
        """Puts the ask where its share says, or takes it out if nothing of it is pending."""
        place = self._places.pop(ask, None)
        if place:
            line = self._lines[ask.shape]
            del line[bisect_left(line, place[:2])]
        if ask.pending:
            if ask.shape not in self._lines:
                self._lines[ask.shape] = []
                self._open.add(ask.shape)
            self._places[ask] = (share, place[1] if place else next(self._turns), ask)
            insort(self._lines[ask.shape], self._places[ask])
        elif place and not line:
            del self._lines[ask.shape]
            self._open.discard(ask.shape)
        self._note_front(ask.shape)

    def send_to_back(self, ask: Ask) -> None:
        """Puts the ask behind all others of its share."""
        if place := self._places.get(ask):
            line = self._lines[ask.shape]
            del line[bisect_left(line, place[:2])]
            self._places[ask] = (place[0], next(self._turns), ask)
            insort(line, self._places[ask])
            self._note_front(ask.shape)

    def first_open(self) -> Ask | None:
        while self._fronts:
            share, turn, _, shape = self._fronts[0]
            if shape in self._open and self._lines[shape][0][:2] == (share, turn):
                return self._lines[shape][0][2]
            heappop(self._fronts)
        return None

    def block(self, shape: Shape) -> None:
        self._open.remove(shape)

    def reopen_for(self, node: Node) -> None:
        room = node.room()
        for shape in self._lines if node.schedulable and room else ():
            if shape.resources.fits_in(room) and shape not in self._open and node.has_labels(shape):
                self._open.add(shape)
                self._note_front(shape)

    def lines_for(self, node: Node) -> Iterator[Iterator[Ask]]:
        """For each shape that the node could run, neediest first, its asks in order."""
        for line in sorted(self._lines.values(), key=lambda line: line[0]):
            if node.could_run(line[0][2].shape):
                yield (ask for _, _, ask in line)

    def _note_front(self, shape: Shape) -> None:
        if not self._open:
            self._fronts.clear()
        elif shape in self._open:
            share, turn, _ = self._lines[shape][0]
            heappush(self._fronts, (share, turn, next(self._turns), shape))
