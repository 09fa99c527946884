"""The operator coordinator of a source: deals the splits that were listed among its subtasks."""

from collections.abc import Mapping, Sequence

from slotyard.runner.deployment import Split


class SplitCoordinator:
    """The deal follows from the list alone, so a subtask that runs again reads what it read before."""

    def __init__(self) -> None:
        self.listed: Mapping[int, Sequence[Split]] = {}
        """By vertex."""
        self._dealt: dict[tuple[int, int], list[list[bytes]]] = {}

    def weight(self, vertex: int) -> int:
        return sum(max(1, split.weight) for split in self.listed.get(vertex, ()))

    def splits_for(self, vertex: int, index: int, parallelism: int) -> list[bytes]:
        if vertex not in self.listed:
            return []
        if (vertex, parallelism) not in self._dealt:
            self._dealt[vertex, parallelism] = self._deal(vertex, parallelism)
        return self._dealt[vertex, parallelism][index]

    def _deal(self, vertex: int, parallelism: int) -> list[list[bytes]]:
        """Each split goes to the subtask in whose even share of the weight its middle lies."""
        hands: list[list[bytes]] = [[] for _ in range(parallelism)]
        total, before = self.weight(vertex), 0
        for split in self.listed[vertex]:
            weight = max(1, split.weight)
            hands[(2 * before + weight) * parallelism // (2 * total)].append(split.data)
            before += weight
        return hands
