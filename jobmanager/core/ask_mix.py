"""The mix of GPU asks that a partition has seen lately, which packing expects to go on."""

from collections.abc import Mapping
from typing import Final

from jobmanager.core.devices import WHOLE, gpus_in
from jobmanager.core.objects import Shape
from slotyard.placement import ANYWHERE, Placement, Selector
from slotyard.resources import GPUS, MEMORY, VCORE, Resources

HALF_LIFE: Final = 4096
"""In asks, so that a quiet cluster forgets nothing."""
REMEMBERED: Final = 1024
TYPICAL: Final = 96
_EVIDENCE: Final = 1024
"""No more asks than this count against an unseen kind, or an old cluster would spare no whole node."""
_DRIFT: Final = 0.08
"""The share of the mix that must have changed before every node is scored again."""
_LONGEST_GAP: Final = 256
PARTS: Final = 1 << 16
"""What the weights of a mix add up to."""
_NOTHING: Final = Resources()
_BEFORE_ANY: Final = Shape(Resources({GPUS: WHOLE, VCORE: 1000, MEMORY: 1 << 30}))

Weights = Mapping[Shape, int]
"""Whole numbers, so that equal scores are exactly equal."""


class AskMix:
    def __init__(self) -> None:
        self.typical: Weights = {_BEFORE_ANY: PARTS}
        """Shapes that stand for all, and how often each comes. It is replaced, never changed."""
        self.unseen = PARTS // 2
        """The weight of an ask unlike any so far, by Laplace's rule of succession. Set with `typical`."""
        self.seen: dict[Shape, float] = {}
        self._outline: dict[object, float] = {}
        """Of what had been seen when `typical` was last replaced."""
        self._asks = self._looked_at = 0

    def note(self, shape: Shape, count: int) -> None:
        """An ask counts by the logarithm of its size, so that one large array does not become the mix."""
        kind = site_of(shape)._replace(resources=shape.resources)
        self.seen[kind] = self.seen.get(kind, 0) + count.bit_length()
        self._asks += 1
        if self._asks - self._looked_at > min(self._looked_at // 8, _LONGEST_GAP):
            self._look()

    def _look(self) -> None:
        kept = 0.5 ** ((self._asks - self._looked_at) / HALF_LIFE)
        self._looked_at = self._asks
        self.seen = {kind: weight * kept for kind, weight in _sample(self.seen, REMEMBERED).items()}
        outline = _outline(self.seen)
        unseen = round(PARTS / (min(sum(self.seen.values()), _EVIDENCE) + 2))
        alike = sum(min(share, self._outline.get(group, 0)) for group, share in outline.items())
        if alike < 1 - _DRIFT or 2 * unseen < self.unseen:
            sample = _sample(self.seen, TYPICAL)
            total = sum(sample.values())
            self.typical = {kind: max(1, round(PARTS * each / total)) for kind, each in sample.items()}
            self._outline, self.unseen = outline, unseen


def site_of(shape: Shape) -> Shape:
    """Its demands on a node's labels and taints, whatever they are called in messages."""
    placement = shape.placement
    if placement is not ANYWHERE:
        requires = tuple(Selector("", each.terms) for each in placement.requires)
        placement = Placement(requires, placement.tolerates)
    return Shape(_NOTHING, shape.constraints, placement=placement)


def _size(kind: Shape) -> int:
    """Capped, so that one ask for more than any node has cannot hide all change in the others."""
    return min(gpus_in(kind.resources), 16 * WHOLE)


def _sample(seen: Mapping[Shape, float], most: int) -> Mapping[Shape, float]:
    """Kinds that want much of the GPU stay as they are. Of the rest, one stands for its neighbours in size.

    To keep only those that want most would leave nothing but the largest, where no two asks are alike.
    """
    if len(seen) <= most:
        return seen
    wanted = {kind: weight * _size(kind) for kind, weight in seen.items()}
    rest, left = sorted(wanted, key=wanted.__getitem__), sum(wanted.values())
    sample: dict[Shape, float] = {}
    while len(sample) < most - 1 and wanted[rest[-1]] * (most - len(sample)) >= left:
        kind = rest.pop()
        sample[kind] = seen[kind]
        left -= wanted[kind]
    step = sum(wanted[kind] for kind in rest) / (most - len(sample))
    ahead = step / 2
    for kind in sorted(rest, key=lambda kind: (_size(kind), kind.resources[VCORE], kind.resources[MEMORY])):
        ahead -= wanted[kind]
        if ahead < 0:
            sample[kind] = step / _size(kind)
            ahead += step
    return sample


def _outline(seen: Mapping[Shape, float]) -> dict[object, float]:
    """The share of the GPU that each group of kinds wants. A group's CPUs and memory are within twofold."""
    groups: dict[object, float] = {}
    for kind, weight in seen.items():
        amounts = frozenset(
            (name, amount.bit_length() if name in (VCORE, MEMORY) else amount)
            for name, amount in kind.resources.items()
        )
        group = (amounts, kind.constraints, kind.placement)
        groups[group] = groups.get(group, 0) + weight * _size(kind)
    total = sum(groups.values())
    return {group: wanted / total for group, wanted in groups.items()}
