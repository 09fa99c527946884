"""Waiting asks, indexed by shape, with the application that holds the least at the front."""

from bisect import bisect_left, insort
from collections.abc import Iterator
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
        self._open: dict[Shape, None] = {}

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
                self._open[ask.shape] = None
            self._places[ask] = (share, place[1] if place else next(self._turns), ask)
            insort(self._lines[ask.shape], self._places[ask])
        elif place and not line:
            del self._lines[ask.shape]
            self._open.pop(ask.shape, None)

    def send_to_back(self, ask: Ask) -> None:
        """Puts the ask behind all others of its share."""
        if place := self._places.get(ask):
            line = self._lines[ask.shape]
            del line[bisect_left(line, place[:2])]
            self._places[ask] = (place[0], next(self._turns), ask)
            insort(line, self._places[ask])

    def first_open(self) -> Ask | None:
        return min((self._lines[shape][0] for shape in self._open), default=(0, 0, None))[2]

    def block(self, shape: Shape) -> None:
        del self._open[shape]

    def reopen_for(self, node: Node) -> None:
        for shape in self._lines:
            if shape not in self._open and node.admits(shape):
                self._open[shape] = None

    def lines_for(self, node: Node) -> Iterator[Iterator[Ask]]:
        """For each shape that the node could run, neediest first, its asks in order."""
        for line in sorted(self._lines.values(), key=lambda line: line[0]):
            if node.could_run(line[0][2].shape):
                yield (ask for _, _, ask in line)
