"""Says, with numbers, why an ask has no allocation."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from heapq import nlargest
from typing import Literal

from jobmanager.core.books import Books
from jobmanager.core.devices import WHOLE, is_gpu
from jobmanager.core.forecast import forecast, waits_behind
from jobmanager.core.mismatches import why_none_matches
from jobmanager.core.names import did_you_mean
from jobmanager.core.objects import Allocation, Application, Ask, Reservation, Shape, Terms
from jobmanager.core.partition import Partition
from jobmanager.core.pools import SEATS, Account, Node, Pool
from jobmanager.core.preemption import fence_of
from jobmanager.core.reservations import guaranteed_to_others
from jobmanager.core.resizing import Change, covered_by, excess, lacking
from jobmanager.core.shortages import Shortage, quota_shortage
from jobmanager.core.use_shares import behind_for_past_use
from slotyard import limits
from slotyard.labels import HOSTNAME
from slotyard.resources import GPU_TYPE, GPUS, MEMORY, VCORE, describe

WaitReason = Literal[
    "dependency",
    "held",
    "journal-full",
    "max-applications",
    "no-matching-node",
    "no-nodes",
    "no-room",
    "not-waiting",
    "pool-failing",
    "queue-max",
    "reserved",
    "throttled",
    "user-limit",
]
"""Users' programs compare with these."""


@dataclass(frozen=True, slots=True)
class Explanation:
    reason: WaitReason
    message: str
    starts_in: float | None = None
    """Seconds, at the most, where time limits tell."""


def why_no_node(terms: Terms, nodes: Collection[Node]) -> str | None:
    """Why the nodes could not run one grant even when empty, or None if they could."""
    shape = terms.shape
    able = [node for node in nodes if node.could_run(shape)]
    if not able:
        return _why_none_is_able(shape, nodes)
    if terms.one_per_node and len(able) < terms.gang:
        return f"it asks for {terms.gang} nodes with {shape.resources} each, and the cluster has {len(able)}"
    seats = sum(node.seats_when_empty(shape.resources) for node in able)
    if seats < terms.gang:
        return f"its gang is {terms.gang} tasks of {shape.resources} each, and the nodes could hold {seats}"
    return None


def why_no_quota(terms: Terms, accounts: Iterable[Account]) -> str | None:
    """Which limit one grant would pass even with nothing else running, or None."""
    for account in accounts:
        for name, amount in (terms.shape.resources * (terms.gang or 1)).items():
            if amount > account.limit.get(name, amount):
                most = describe(name, account.limit[name])
                return f"{_subject(terms)} needs {describe(name, amount)}, and {_limit_of(account)} is {most}"
    return None


def why_waiting(ask: Ask, partition: Partition) -> Explanation:
    nodes, terms = partition.books.nodes.by_id.values(), ask.terms
    if not nodes:
        way_out = "; start one with `slotyard taskmanager`" * partition.books.own
        return Explanation("no-nodes", f"the cluster has no nodes{way_out}")
    if cause := why_no_node(terms, nodes):
        return Explanation("no-matching-node", f"no node can run {_subject(terms)}: {cause}")
    if ask.held_back:
        return Explanation("reserved", f"it waits for the placeholders of task group {terms.task_group}")
    holder = next(iter(ask.promises or ()), ask.gathering)
    for account in ask.application.accounts:
        if cause := why_no_quota(terms, [account]):
            return Explanation(
                "user-limit" if account.whose else "queue-max", f"{cause}, so it waits for a higher limit"
            )
    if shortage := quota_shortage(ask, holder):
        explanation = _explain_quota(ask, shortage)
    elif why_no_node(terms, [node for node in nodes if node.schedulable]):
        aside = _set_aside(terms, nodes)
        is_drained = any(node.drained and node.could_run(terms.shape) for node in nodes)
        state = "in service" if is_drained else "fit" if aside else "connected"
        lead = f"too few of the nodes that could run {_subject(terms)} are {state}"
        return Explanation("no-nodes", "; ".join([lead, *aside]))
    else:
        able = [node for node in nodes if node.schedulable and node.could_run(terms.shape)]
        explanation = _explain_neighbours(ask, able, holder, partition.books)
    starts_in, timing = forecast(ask, partition.books)
    clauses = [explanation.message, *_outlook(ask, holder, partition), *timing, *_set_aside(terms, nodes)]
    return Explanation(explanation.reason, "; ".join(clauses), starts_in)


def _set_aside(terms: Terms, nodes: Iterable[Node]) -> list[str]:
    aside = [node for node in nodes if node.trouble and node.could_run(terms.shape)]
    unfit, drained = [node for node in aside if not node.drained], [node for node in aside if node.drained]
    return [
        *(f"node {node.id} is set aside{_with_more(unfit)}: {node.trouble}" for node in unfit[:1]),
        *(f"node {node.id}{_with_more(drained, ',')} is {node.trouble}" for node in drained[:1]),
    ]


def _with_more(nodes: Collection[Node], end: str = "") -> str:
    return f", with {len(nodes) - 1:,} more{end}" * (len(nodes) > 1)


def why_not_resize(
    application: Application, change: Change, keys: Collection[str], partition: Partition
) -> str | None:
    asks, allocations = covered_by(application, keys)
    for requested in {each.requested for each in asks} | {each.requested for each in allocations}:
        size = change.applied_to(requested)
        if not size or max(size.values()) > limits.AMOUNT:
            return "the new size is nothing at all, or out of range"
    if passed := excess(application, change, keys):
        pool, name, amount, count = passed
        what = f"{count} tasks that run side by side would need" if count > 1 else "a task would need"
        most = describe(name, max(0, pool.limit.get(name, 0)))
        bound = (
            f"{_limit_of(pool)} is {most}" if isinstance(pool, Account) else f"{_name_of(pool)} has {most}"
        )
        return f"the new size could never fit: {what} {describe(name, amount)}, and {bound}"
    nodes = partition.books.nodes.by_id.values()
    for requested, terms in {(ask.requested, ask.terms) for ask in asks}:
        size = change.applied_to(requested)
        terms = terms._replace(shape=terms.shape._replace(resources=size))
        cause = why_no_quota(terms, application.accounts) or (why_no_node(terms, nodes) if nodes else None)
        if cause and not size.fits_in(requested):
            return f"the new size could never fit: {cause}"
    return None


def why_growth_waits(application: Application) -> Explanation | None:
    waiting = [each for each in application.allocations.values() if each.growth]
    if not waiting and (
        node := next(
            (
                each.node
                for each in application.allocations.values()
                if each.ordered and not (each.node.schedulable or each.node.drained)
            ),
            None,
        )
    ):
        return Explanation("no-nodes", f"a resize waits for node {node.id}, which is not connected")
    for allocation in waiting:
        for pool, extra in (allocation.growth or {}).items():
            if name := lacking(pool, extra):
                free = describe(name, max(0, pool.free(name) - pool.promised[name]))
                count = (
                    f"{len(waiting)} allocations wait to grow; one"
                    if waiting[1:]
                    else "it waits to grow, and"
                )
                lead = f"{count} needs {describe(name, extra[name])} more"
                holders = _mostly(pool.allocations, allocation.ask, "; held mostly by ")
                if not isinstance(pool, Account):
                    return Explanation("no-room", f"{lead}; {_name_of(pool)} has {free} free{holders}")
                most = describe(name, pool.limit[name])
                message = f"{lead}; {_limit_of(pool)} is {most}, with {free} left{holders}"
                return Explanation("user-limit" if pool.whose else "queue-max", message)
    return None


def _name_of(pool: Pool) -> str:
    assert isinstance(pool, Node)
    return f"node {pool.id}"


def _why_none_is_able(shape: Shape, nodes: Collection[Node]) -> str:
    if shape.node and not (nodes := [node for node in nodes if node.id == shape.node]):
        return f"it requires node {shape.node}, and there is none of that name"
    for label, value in sorted(shape.constraints):
        values = sorted({node.labels[label] for node in nodes if label in node.labels})
        if label == HOSTNAME and values and value not in values:
            return f"it requires node {value}, and there is none of that name{did_you_mean(value, values)}"
        if value not in values:
            seen = f"nodes have {label}={', '.join(values[:8])}" if values else "no node has that label"
            return f"it requires {label}={value}, and {seen}"
    labels = ", ".join(f"{label}={value}" for label, value in sorted(shape.constraints))
    labelled = [node for node in nodes if node.is_like(shape)]
    if not labelled:
        return f"it requires {labels}, and no one node has all of those"
    among = f" with {labels}" if labels else ""
    matching = [node for node in labelled if node.matches(shape)]
    if not matching:
        return why_none_matches(shape, labelled, among)
    if len(matching) < len(labelled):
        labelled, among = matching, " that would take it"
    for name, amount in shape.resources.items():
        largest = max(labelled, key=lambda node: node.limit.get(name, 0))
        if name not in largest.limit:
            known = {offered for node in labelled for offered in node.capacity} - {VCORE, MEMORY}
            if is_gpu(name):
                types = sorted(each.removeprefix(GPU_TYPE) for each in known if each.startswith(GPU_TYPE))
                seen = f"; the types are {', '.join(types)}" if types else ""
                return f"it asks for {describe(name, amount)}, and no node{among} has any{seen}"
            known = {each for each in known if not each.startswith(GPU_TYPE)}
            guess = did_you_mean(name, known)
            return f"it asks for {describe(name, amount)}, and no node{among} has any{guess}"
        if largest.limit[name] < amount:
            has = describe(name, max(0, largest.limit[name]))
            return (
                f"it asks for {describe(name, amount)}, and the largest node{among}, {largest.id}, has {has}"
            )
    return f"it asks for {shape.resources}, and no one node{among} has all of that"


def _explain_quota(ask: Ask, shortage: Shortage) -> Explanation:
    account, name = shortage
    if name == SEATS:
        names = _mostly(account.allocations, ask, ": ")
        running = f"{account.seats} {'is' if account.seats == 1 else 'are'} running{names}"
        most = f"{account.max_seats} running application{'s' * (account.max_seats > 1)}"
        return Explanation("max-applications", f"{_limit_of(account)} is {most}, and {running}")
    need, most = describe(name, ask.need[name]), describe(name, account.limit[name])
    if account.free(name) >= ask.need[name]:
        others = _held_for(ask, account.reservations, account.growing)
        return Explanation(
            "reserved", f"{_limit_of(account)} is {most}, and what is left is held for {others}"
        )
    used = f"{describe(name, account.allocated[name])} in use{_mostly(account.allocations, ask)}"
    message = f"{_subject(ask.terms)} needs {need}; {_limit_of(account)} is {most}, with {used}"
    return Explanation("user-limit" if account.whose else "queue-max", message)


def _explain_neighbours(ask: Ask, able: list[Node], holder: Reservation | None, books: Books) -> Explanation:
    clashes = {node: selector for node in able if (selector := node.clash(ask.terms.shape, holder))}
    if not clashes:
        return _explain_room(ask, able, books)
    sources = _few(dict.fromkeys(selector.source for selector in clashes.values()))
    where = f"{_some_of(len(clashes), len(able))} nodes that could run it" if able[1:] else able[0].id
    clause = f"a pod that it cannot share a node with is on {where}, by {sources}"
    if len(clashes) == len(able):
        return Explanation("no-matching-node", clause)
    rest = _explain_room(ask, [node for node in able if node not in clashes], books)
    return Explanation(rest.reason, f"{clause}; of the others, {rest.message}")


def _explain_room(ask: Ask, able: list[Node], books: Books) -> Explanation:
    terms, need = ask.terms, ask.terms.shape.resources
    most = 1 if terms.one_per_node else ask.members
    free = {node: min(most, node.free_seats(need)) for node in able}
    if sum(free.values()) >= ask.members:
        for node in filter(free.__getitem__, able):
            if others := _held_for(ask, node.reservations, node.growing):
                return Explanation("reserved", f"the room on {node.id} is held for {others}")
        if first := waits_behind(ask, books):
            return Explanation("reserved", f"under fcfs, it may not pass {first.application.id}, which waits")
        return Explanation("not-waiting", "there is room for it, and it is about to get it")
    clauses = [f"a task needs {need}"]
    if terms.gang:
        apart = ", each on a node of its own" * terms.one_per_node
        clauses = [
            f"the gang needs {terms.gang} times {need} at once{apart}, and {sum(free.values())} would fit now"
        ]
    for name, amount in need.items():
        if short := [max(0, node.free(name)) for node in able if node.free(name) < amount]:
            where = f"{_some_of(len(short), len(able))} nodes that could run it" if able[1:] else able[0].id
            clauses.append(f"{'at most ' * bool(max(short))}{describe(name, max(short))} free on {where}")
    if foreign := sum(device.foreign for node in able for device in node.devices if any(map(is_gpu, need))):
        clauses.append(f"{describe(GPUS, foreign * WHOLE)} in use outside Slotyard")
    if holders := _mostly([each for node in able for each in node.allocations], ask, "held mostly by "):
        clauses.append(holders)
    if others := _held_for(ask, [node.gathering for node in able]):
        clauses.append(f"what comes free is reserved for {others}")
    return Explanation("no-room", "; ".join(clauses))


def _outlook(ask: Ask, holder: Reservation | None, partition: Partition) -> list[str]:
    if holder and holder.promise:
        return ["resources are being taken back for it"]
    clauses = behind_for_past_use(ask, partition.books)
    if holder:
        where = [node.id for node in holder.nodes] or ["its quota"]
        clauses.append(
            f"room is held for it as it comes free, {'on' if holder.nodes else 'in'} {_few(where)}"
        )
    leaf, books = ask.application.queue, partition.books
    if books.own and (busy := guaranteed_to_others(ask, books.nodes.capacity)):
        clauses.append(
            f"it cannot fit until {_few([each.path for each in busy])} needs less of its guarantee"
        )
    if partition.config.preemption and not ask.terms.shape.node and fence_of(ask, partition.books.own):
        left = ask.since + leaf.policies.preemption_delay - partition.books.outlet.now
        when = f"it may preempt in {max(1, round(left)):,} s"
        clauses.append(
            f"queue {leaf.path} is below its guarantee, "
            + (f"so {when}" if left > 0 else "but nothing that it may preempt would make room")
        )
    return clauses


def _some_of(count: int, total: int) -> str:
    return f"all {total}" if count == total else f"{count} of the {total}"


def _subject(terms: Terms) -> str:
    return "the gang" if terms.gang else "a task"


def _limit_of(account: Account) -> str:
    if account.whose:
        return f"the limit of {account.whose} in queue {account.path}"
    return f"the maximum of queue {account.path}"


def _mostly(allocations: Iterable[Allocation], ask: Ask, lead: str = ", mostly by ") -> str:
    """By how much they hold of what the ask needs."""
    need, holders = ask.terms.shape.resources, defaultdict[str, float](float)
    for each in allocations:
        holder = "itself" if each.application is ask.application else each.application.id
        holders[holder] += sum(each.granted[name] / amount for name, amount in need.items())
    return lead + ", ".join(nlargest(3, holders, key=holders.__getitem__)) if holders else ""


def _held_for(
    ask: Ask, reservations: Iterable[Reservation | None], growing: Iterable[Allocation] = ()
) -> str:
    names: list[str] = [each.ask.application.id for each in reservations if each and each.ask is not ask]
    return _few(dict.fromkeys([*(f"{each.application.id} to grow" for each in growing), *names]))


def _few(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
