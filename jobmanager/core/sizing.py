"""How much is granted for what is requested: a multiple of its CPUs and memory, as far as that could fit."""

from collections.abc import Mapping
from typing import Final

from jobmanager.core.nodes import NodeIndex
from jobmanager.core.objects import Application, Ask
from slotyard.resources import MEMORY, VCORE, Resources

RESIZABLE: Final = (VCORE, MEMORY)
_BISECTIONS: Final = 12


def multiplier_of(application: Application) -> float:
    return application.submission.multiplier or application.queue.multiplier


def multiplied(requested: Resources, factor: float) -> Resources:
    return Resources({**requested, **{name: round(requested[name] * factor) for name in RESIZABLE}})


def capped(wanted: Resources, requested: Resources, bounds: list[tuple[Mapping[str, int], int]]) -> Resources:
    """Each bound is a limit, and the number of allocations that share it. The request itself is never cut."""
    amounts = dict(wanted)
    for name in RESIZABLE:
        most = [limit[name] // sharers for limit, sharers in bounds if name in limit]
        amounts[name] = max(requested[name], min([wanted[name], *most]))
    return Resources(amounts)


def size_for(ask: Ask, nodes: NodeIndex, least_memory: int) -> Resources:
    """What the ask's next allocations are to be."""
    requested, terms = ask.requested, ask.terms
    wanted = multiplied(requested, multiplier_of(ask.application))
    if least_memory > wanted[MEMORY]:
        wanted = Resources({**wanted, MEMORY: least_memory})
    if wanted == requested:
        return requested
    # A shim's gang has an ask for each member.
    whole = ask.application.submission.placeholder_ask if terms.task_group else Resources()
    members = max(
        ask.members, *(-(-whole[name] // (requested[name] or whole[name] or 1)) for name in RESIZABLE)
    )
    wanted = capped(wanted, requested, [(each.limit, members) for each in ask.application.accounts])

    def fits(size: Resources) -> bool:
        return nodes.could_seat(terms.shape._replace(resources=size), members, terms.one_per_node)

    if fits(wanted) or not fits(requested):
        return wanted
    options = {
        capped(wanted, requested, [(node.limit, 1)])
        for node in nodes.able(terms.shape._replace(resources=requested))
    }
    wanted = max(
        options,
        key=lambda size: sorted((size[name] / wanted[name], name) for name in RESIZABLE if wanted[name]),
    )
    if fits(wanted):
        return wanted
    # A gang's members share nodes, so it gets as large a part of the way as all of them can.
    best, low, high = requested, 0.0, 1.0
    for _ in range(_BISECTIONS):
        part = (low + high) / 2
        size = Resources(
            {
                name: requested[name] + round((amount - requested[name]) * part)
                for name, amount in wanted.items()
            }
        )
        best, low, high = (size, part, high) if fits(size) else (best, low, part)
    return best
