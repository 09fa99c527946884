"""Parallelism chosen from bytes, against a model that tries every limit."""

import random
from itertools import pairwise

from jobmanager.execution.batch_parallelism import Bounds, InputBytes, decide, even_cuts
from jobmanager.execution.topology import Edge, Pattern, Topology


def pack(sizes, limit):
    ranges = []
    for size in sizes:
        if ranges and sum(ranges[-1]) + size <= limit:
            ranges[-1].append(size)
        else:
            ranges.append([size])
    return ranges


def naive_ranges(sizes, bounds):
    least, most, wanted = bounds.least, bounds.most, bounds.bytes_per_task
    found = pack(sizes, wanted)
    if len(found) > most:
        tried = [pack(sizes, limit) for limit in range(wanted, sum(sizes) + 1)]
        found = next(each for each in tried if len(each) <= most)
    elif len(found) < least:
        tried = [pack(sizes, limit) for limit in range(min(sizes), wanted + 1)]
        count = min((len(each) for each in tried if len(each) >= least), default=0)
        found = next((each for each in tried if len(each) == count), [])
    if least <= len(found) <= most:
        return found
    count = min(max(-(-sum(sizes) // wanted), least), most)
    return [sizes[at * len(sizes) // count : (at + 1) * len(sizes) // count] for at in range(count)]


def random_bounds(chance):
    most = chance.randint(1, 8)
    return Bounds(chance.randint(1, most), most, chance.randint(1, 80))


def test_cuts_are_those_of_the_best_limit():
    for seed in range(500):
        chance = random.Random(seed)
        bounds = random_bounds(chance)
        width, scale = bounds.most + chance.randint(0, 4), chance.choice([0, 1, 5, 30])
        rows = [[chance.randint(0, scale) for _ in range(width)] for _ in range(chance.randint(1, 2))]
        inputs = [InputBytes(Pattern.ALL_TO_ALL, 3, row) for row in rows]
        sizes = list(map(sum, zip(*rows, strict=True)))

        decision = decide([InputBytes(Pattern.BROADCAST, 1, [10**9]), *inputs], bounds)

        assert [sizes[start:stop] for start, stop in pairwise(decision.cuts)] == naive_ranges(
            sizes, bounds
        ), seed
        assert bounds.least <= decision.parallelism == len(decision.cuts) - 1 <= bounds.most, seed


def test_every_subpartition_is_read_exactly_once():
    for seed in range(300):
        chance = random.Random(seed)
        bounds, inputs = random_bounds(chance), []
        for pattern in chance.choices([Pattern.ALL_TO_ALL, Pattern.POINTWISE], k=2):
            partitions = chance.randint(1, 9)
            written = bounds.most if pattern is Pattern.ALL_TO_ALL else -(-bounds.most // partitions)
            inputs.append(InputBytes(pattern, partitions, [chance.randint(0, 40) for _ in range(written)]))

        decision = decide(inputs, bounds, chance.choice([0, 0, bounds.least]))

        for each in inputs:
            topology = Topology([each.partitions, decision.parallelism], [Edge(0, 1, each.pattern)])
            read = []
            for index, consumer in enumerate(topology.subtasks(1)):
                _, producers, consumers = topology.group_of_consumer(0, consumer)
                share = decision.subpartitions(index, each.pattern, len(each.sizes), len(consumers))
                read += [(producer, part) for producer in producers for part in share]
            assert sorted(read) == [(p, s) for p in range(each.partitions) for s in range(len(each.sizes))], (
                seed
            )


def test_no_subtask_reads_over_32768_subpartitions_of_one_input():
    bounds = Bounds(1, 128, 2**24)

    assert decide([InputBytes(Pattern.ALL_TO_ALL, 1024, [1] * 128)], bounds).cuts == even_cuts(128, 4)
    assert decide([InputBytes(Pattern.POINTWISE, 70_000, [1])], bounds).parallelism == 3
    assert decide([InputBytes(Pattern.ALL_TO_ALL, 40_000, [1] * 128)], bounds).parallelism == 128


def test_a_vertex_maximum_lowers_both_bounds():
    assert Bounds(4, 16, 1).capped(2) == Bounds(2, 2, 1)
    assert Bounds(4, 16, 1).capped(99) == Bounds(4, 16, 1)
