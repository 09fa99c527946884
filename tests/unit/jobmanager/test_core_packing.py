"""The node orders that pack GPUs: cases that tell them apart, and a naive scorer to agree with."""

import random
from collections import Counter
from itertools import combinations

import pytest

from jobmanager.core import ask_mix, packing
from jobmanager.core.ask_mix import PARTS, AskMix
from jobmanager.core.objects import Shape
from jobmanager.core.stranding import Layout
from slotyard.placement import Match, Placement, Selector
from slotyard.resources import GPUS, MEMORY, VCORE, Resources
from tests.core import Core, audit, config, cpus, gpus, held, terms
from tests.queues import queue

GIB = 1 << 30


def core_with(order):
    return Core(config(queue("default"), nodesortpolicy={"type": order}))


def machine(count, gibibytes=64):
    return cpus(count, memory=gibibytes * GIB)


def gpu_task(share, count=1, gibibytes=0, kind="", **others):
    amount = round(share * 1000)
    typed = {f"gpus:{kind}": amount} if kind else {}
    return terms(count, resources={GPUS: amount, MEMORY: gibibytes * GIB, **typed}, **others)


def place(core, wanted, count=1):
    ask = core.ask(count, wanted)
    core.schedule()
    return held(ask)


def nodes_of(allocations):
    return [each.node.id for each in allocations]


def have_seen(core, wanted, times=1):
    for _ in range(times):
        core.partition.books.nodes.note_demand(wanted.shape.resources, 1, wanted.shape)


def test_with_no_file_small_tasks_leave_whole_nodes_and_the_largest_longest():
    core = Core(a=16, b=4, c=4)
    assert nodes_of(place(core, terms(1), 5)) == ["b"] * 4 + ["c"]
    assert nodes_of(place(core, terms(16))) == ["a"]


def test_a_file_that_names_no_order_and_a_shims_own_cluster_still_spread():
    core = Core(config(queue("default")), a=4, b=4)
    assert sorted(nodes_of(place(core, terms(1), 2))) == ["a", "b"]
    plain = Core()
    plain.rm.add_cluster("k8s")
    assert plain.rm.partitions["[k8s]default"].config.node_order == "fair"


def test_cpu_work_goes_to_nodes_without_gpus_and_then_strands_none_before_any_is_asked_for():
    core = Core()
    for name in "ab":
        core.add_node(name, machine(4), gpus=["t4"] * 2)
    core.add_node("plain", machine(4))
    assert nodes_of(place(core, terms(1), 8)) == ["plain"] * 4 + ["a", "a", "b", "b"]
    assert len(place(core, gpus(1), 4)) == 4


def test_work_that_would_take_the_memory_beside_a_gpu_goes_elsewhere():
    core = Core()
    core.add_node("lean", machine(8, 32), gpus=["t4"])
    core.add_node("ample", machine(16, 64), gpus=["t4"])
    have_seen(core, gpu_task(1, gibibytes=24))
    assert nodes_of(place(core, terms(1, resources={MEMORY: 16 * GIB}))) == ["ample"]


@pytest.mark.parametrize(("order", "joins"), [("best-fit", 0), ("fgd", 1), ("least-stranding", 1)])
def test_a_share_goes_where_it_leaves_room_for_the_usual_ask(order, joins):
    core = core_with(order)
    core.add_node("a", machine(16), gpus=["t4"] * 2)
    first = [*place(core, gpus(0.6)), *place(core, gpus(0.45))]
    have_seen(core, gpus(0.4), 100)
    (small,) = place(core, gpus(0.1))
    assert small.devices == first[joins].devices != first[1 - joins].devices


def test_an_ask_for_any_gpu_leaves_the_type_that_others_insist_on():
    for wanted, other in (("a100", "t4"), ("t4", "a100")):
        core = Core()
        for kind in ("a100", "t4"):
            core.add_node(kind, machine(8), gpus=[kind])
        core.add_node("mixed", machine(8), gpus=["a100", "t4"])
        have_seen(core, gpus(1, wanted), 20)
        assert [each.devices[0].type for each in place(core, gpus(1), 2)] == [other, other]


def test_an_ask_for_any_node_leaves_those_that_others_are_tied_to():
    for wanted, other in ("ab", "ba"):
        core = Core()
        for name in "ab":
            core.add_node(name, machine(8), {"rack": name}, gpus=["t4"])
        have_seen(core, gpus(1, require=[("rack", wanted)]), 20)
        assert nodes_of(place(core, gpus(1))) == [other]


def test_best_fit_measures_what_is_left_against_the_largest_node():
    core = core_with("best-fit")
    core.add_node("few-cpus", machine(8), gpus=["t4"] * 2)
    core.add_node("few-gpus", machine(32), gpus=["t4"])
    best = core.partition.books.nodes.best
    assert best(gpus(1).shape).id == "few-cpus"
    core.add_node("huge", machine(512), gpus=["t4"] * 2)
    assert best(gpus(1).shape).id == "few-gpus"


def test_gpus_that_a_node_only_counts_are_kept_from_stranding_too():
    core = core_with("least-stranding")
    for name in "ab":
        core.add_node(name, machine(4) + Resources({"nvidia.com/gpu": 2}))
    assert nodes_of(place(core, terms(1), 4)) == ["a", "a", "b", "b"]
    assert len(place(core, terms(1, resources={"nvidia.com/gpu": 1}), 5)) == 4


def test_the_mix_is_bounded_is_not_swamped_by_an_array_and_forgets():
    usual, array, later = (gpus(share).shape for share in (1, 0.5, 0.25))
    mix = AskMix()
    mix.note(array, 1_000_000)
    for _ in range(200):
        mix.note(usual, 1)
    assert mix.typical[usual] > 4 * mix.typical[array]
    for _ in range(2 * ask_mix.HALF_LIFE):
        mix.note(later, 1)
    assert mix.seen[usual] == pytest.approx(50, rel=0.1)
    for memory in range(2 * ask_mix.REMEMBERED):
        mix.note(Shape(Resources({GPUS: 1000, MEMORY: memory})), 1)
    assert len(mix.seen) < 1.3 * ask_mix.REMEMBERED and len(mix.typical) <= ask_mix.TYPICAL


def test_where_no_two_asks_are_alike_the_mix_keeps_their_proportions_and_settles():
    chance, mix, mixes = random.Random(0), AskMix(), []
    for _ in range(6000):
        amount = chance.choices([500, 1000, 8000], [10, 9, 1])[0]
        mix.note(Shape(Resources({GPUS: amount, MEMORY: chance.randrange(GIB, 2 * GIB)})), 1)
        mixes.append(mix.typical)
    weights = Counter()
    for kind, weight in mix.typical.items():
        weights[kind.resources[GPUS]] += weight / sum(mix.typical.values())
    assert weights == pytest.approx({500: 0.5, 1000: 0.45, 8000: 0.05}, abs=0.05)
    assert len(mix.typical) <= ask_mix.TYPICAL
    assert len({id(each) for each in mixes[3000:]}) <= 2


def test_time_limits_and_the_names_of_selectors_do_not_split_a_kind():
    mix = AskMix()
    for number in range(20):
        selector = Selector(f"volume {number}", ((Match("zone", "In", ("a",)),),))
        mix.note(gpus(1, duration=2**number, placement=Placement((selector,))).shape, 1)
    assert len(mix.typical) == 1


def test_an_absurd_ask_does_not_freeze_the_mix():
    mix = AskMix()
    for share in [1_000_000] + [1] * 50 + [0.5] * 50:
        mix.note(gpus(share).shape, 1)
    assert gpus(0.5).shape in mix.typical


def test_the_work_of_a_placement_does_not_grow_with_the_nodes(monkeypatch):
    calls, usable = [], Layout.usable
    monkeypatch.setattr(Layout, "usable", lambda *arguments: calls.append(1) or usable(*arguments))

    def scored(nodes, different):
        core = Core()
        for number in range(nodes):
            core.add_node(f"n{number}", machine(32, 64 + number * different), gpus=["t4"] * 4)
        place(core, gpus(0.3))
        calls.clear()
        assert len(place(core, gpus(0.3), 1 if different else 40)) == (1 if different else 40)
        return len(calls)

    assert scored(10, False) == scored(300, False)
    monkeypatch.setattr(packing, "BATCH", 8)
    assert scored(300, True) <= 3 * 8


def test_the_one_node_that_would_take_an_ask_is_found_beyond_the_first_batch(monkeypatch):
    monkeypatch.setattr(packing, "BATCH", 2)
    core = Core()
    for number in range(9):
        core.add_node(f"n{number}", machine(8 + number), {"rack": str(number)}, gpus=["t4"])
    for number in (0, 4, 8):
        assert (
            core.partition.books.nodes.best(gpus(1, require=[("rack", str(number))]).shape).id == f"n{number}"
        )


def could_use(shape, free):
    """The positions of the devices that have its share free and are of its type."""
    share = min(shape.resources[GPUS], 1000)
    kinds = [name.partition(":")[2] for name in shape.resources if name.startswith("gpus:")]
    return [at for at, (left, kind) in enumerate(free) if left >= share and kinds in ([], [kind])]


def taken(need, free, room, positions):
    share = min(need[GPUS], 1000)
    free = [(left - share * (at in positions), kind) for at, (left, kind) in enumerate(free)]
    return free, {name: left - need[name] for name, left in room.items()}


def stranded(node, free, room, mix, fill):
    """Straight from the definitions, placing one copy at a time."""
    total = 0
    for shape, weight in mix.items():
        need, count = shape.resources, -(-shape.resources[GPUS] // 1000)

        def fits(free, room, shape=shape, need=need, count=count):
            enough = all(need[name] <= left for name, left in room.items())
            return enough and node.matches(shape) and len(could_use(shape, free)) >= count

        useful = could_use(shape, free) if fits(free, room) else []
        total += weight * sum(left for at, (left, _) in enumerate(free) if at not in useful)
        state = free, room
        while fill and fits(*state):
            state = taken(need, *state, could_use(shape, state[0])[:count])
        total += weight * fill * sum(left for left, _ in state[0])
    return total


def growths(core, shape, fill):
    """For each node and choice of devices, what it would add to the stranded GPU."""
    index, need, found = core.partition.books.nodes, shape.resources, {}
    mix = index._mix.typical
    for node in index.by_id.values():
        if not (node.schedulable and node.lacks(need) is None and node.takes(shape)):
            continue
        free = [(each.free(), each.type) for each in node.devices]
        room = {name: node.room(name) for name in (VCORE, MEMORY)}
        before = stranded(node, free, room, mix, fill)
        ways = list(combinations(could_use(shape, free), -(-need[GPUS] // 1000)))
        alike = [way for way in ways if len({free[at][1] for at in way}) <= 1]
        for way in alike or ways:
            growth = stranded(node, *taken(need, free, room, way), mix, fill) - before
            if fill and 0 < need[GPUS] < node.capacity[GPUS] == sum(left for left, _ in free):
                growth += 2 * node.capacity[GPUS] * index._mix.unseen
            found[node, frozenset(node.devices[at] for at in way)] = growth
    return found


@pytest.mark.parametrize("order", ["fgd", "least-stranding"])
@pytest.mark.parametrize("seed", range(4))
def test_every_placement_strands_as_little_as_any_other_could(order, seed):
    chance, core, live = random.Random(seed), core_with(order), []
    index = core.partition.books.nodes
    for number in range(8):
        devices = chance.choice([[], ["t4"] * 2, ["a100"] * 4, ["t4", "t4", "a100", "a100"]])
        size = machine(chance.choice([8, 16]), chance.choice([16, 64]))
        core.add_node(f"n{number}", size, {"rack": str(number % 2)}, devices)
    kinds = [
        gpu_task(
            share,
            chance.choice([1, 2, 5]),
            chance.choice([0, 2, 9]),
            chance.choice(["", "", "t4", "a100"]) if share else "",
            require=chance.choice([[], [], [("rack", "1")]]),
        )
        for share in (0, 0, 0.2, 0.3, 0.5, 0.7, 1, 1, 2)
    ]
    for _ in range(120):
        node = chance.choice(list(index.by_id.values()))
        if live and chance.random() < 0.5:
            core.rm.release(live.pop(chance.randrange(len(live))))
        if chance.random() < 0.1:
            core.rm.set_schedulable(node, chance.random() < 0.7)
            core.rm.set_foreign_devices(
                node, [e.id for e in node.devices[: chance.randrange(2)] if not e.holders]
            )
        ask = core.ask(1, chance.choice(kinds), job=False)
        options = growths(core, ask.terms.shape, order == "least-stranding")
        nodes = list(index.with_room(ask.terms.shape))
        assert len(nodes) == len(set(nodes)) and set(nodes) == {node for node, _ in options}
        core.schedule()
        assert len(held(ask)) == bool(options)
        for each in held(ask):
            assert options[each.node, frozenset(each.devices)] == min(options.values())
            live.append(each)
        if ask.pending:
            core.rm.set_count(ask, 0)
    audit(core.partition)


def test_room_that_is_held_for_a_large_ask_is_not_packed_into():
    core = Core()
    core.add_node("a", machine(8), gpus=["t4"] * 2)
    (first,) = place(core, gpus(1))
    large = core.ask(1, gpus(2))
    core.wait(5)
    assert place(core, gpus(0.5)) == []
    core.rm.release(first)
    core.schedule()
    assert len(held(large)) == 1


def test_a_gang_with_no_gpus_leaves_the_cpus_that_gpus_need():
    core = Core()
    for name in "ab":
        core.add_node(name, machine(4), gpus=["t4"] * 2)
    core.add_node("plain", machine(2))
    assert nodes_of(place(core, terms(1, gang=6), 6)) == ["plain", "plain", "a", "a", "b", "b"]
    assert len(place(core, gpus(1), 4)) == 4


def test_a_gang_with_gpus_takes_few_nodes_and_leaves_the_rest_whole():
    core = Core()
    for name in "abc":
        core.add_node(name, machine(16), gpus=["t4"] * 4)
    place(core, gpus(1), 2)
    assert nodes_of(place(core, gpus(1, gang=6), 6)) == ["a"] * 2 + ["b"] * 4
    assert len(place(core, gpus(4))) == 1


@pytest.mark.parametrize(("order", "chosen"), [("fgd", "whole"), ("least-stranding", "used")])
def test_a_whole_node_is_not_broken_into_for_a_slight_gain(order, chosen):
    core = core_with(order)
    core.add_node("used", machine(11), gpus=["t4"] * 3)
    place(core, gpus(1))
    core.add_node("whole", machine(64), gpus=["t4"] * 8)
    have_seen(core, gpus(1), 200)
    have_seen(core, gpu_task(1, 10))
    have_seen(core, gpus(0.5), 100)
    assert nodes_of(place(core, gpus(1))) == [chosen]


@pytest.mark.parametrize(("seen", "chosen"), [(1, "used"), (2000, "whole")])
def test_whole_nodes_are_spared_less_the_longer_no_ask_has_wanted_one(seen, chosen):
    core = Core()
    core.add_node("used", machine(11), gpus=["t4"] * 3)
    place(core, gpus(1))
    core.add_node("whole", machine(64), gpus=["t4"] * 8)
    for _ in range(seen):
        have_seen(core, gpus(1), 1)
        have_seen(core, gpu_task(1, 10), 1)
    assert nodes_of(place(core, gpus(1))) == [chosen]


def test_the_chance_of_an_unseen_ask_follows_the_count_even_in_a_steady_mix():
    mix = AskMix()
    for count in range(1, 1000):
        mix.note(gpus(1).shape, 1)
        assert 0.9 <= mix.unseen / PARTS * (count + 2) <= 2.5


@pytest.mark.parametrize("seed", range(3))
def test_a_long_history_of_small_asks_still_leaves_a_node_whole(seed):
    chance, core = random.Random(seed), Core()
    for name in "abcd":
        core.add_node(name, machine(64, 512), gpus=["t4"] * 8)
    kinds = [gpu_task(share, count, 4 * count) for share, count in ((1, 4), (0.5, 2), (1, 8), (1, 10))]
    asks = chance.choices(kinds, (50, 30, 19, 1), k=20_000)
    for each in asks[12:]:
        have_seen(core, each)
    for each in asks[:12]:
        place(core, each)
    assert len(place(core, gpu_task(8, 16))) == 1
