"""The nodes of a partition, ordered so that placement looks at the emptiest first."""

from bisect import bisect_left, insort

from jobmanager.core.objects import Node, Shape
from slotyard.resources import VCORE, Resources


class NodeIndex:
    def __init__(self) -> None:
        self.by_id: dict[str, Node] = {}
        self.capacity = Resources()
        self._order: list[tuple[int, str]] = []
        self._keys: dict[str, tuple[int, str]] = {}

    def add(self, node: Node) -> None:
        self.by_id[node.id] = node
        self.capacity += node.capacity
        self.refile(node)

    def remove(self, node: Node) -> None:
        del self.by_id[node.id]
        self.capacity -= node.capacity
        self._unfile(node)

    def refile(self, node: Node) -> None:
        """Call after the node's free resources, or whether it is schedulable, have changed."""
        self._unfile(node)
        if node.schedulable:
            self._keys[node.id] = key = (-node.free[VCORE], node.id)
            insort(self._order, key)

    def find(self, shape: Shape) -> Node | None:
        """The node with the most free CPUs that admits the shape."""
        for minus_free, node_id in self._order:
            if -minus_free < shape.resources[VCORE]:
                break
            if self.by_id[node_id].admits(shape):
                return self.by_id[node_id]
        return None

    def _unfile(self, node: Node) -> None:
        if key := self._keys.pop(node.id, None):
            del self._order[bisect_left(self._order, key)]
