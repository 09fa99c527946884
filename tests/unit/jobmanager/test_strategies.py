"""Each strategy through random finishes and failures, against a model that tests every subtask each time."""

import pytest

from jobmanager.execution.regions import Regions
from jobmanager.execution.strategies import Batch, strategy_named
from jobmanager.execution.topology import Edge, Exchange, Pattern, Topology
from slotyard.scheduler_names import Strategy
from tests.unit.jobmanager.graphs import SEEDS, Model


def strategy_for(topology, name=Strategy.PIPELINED_REGION):
    return strategy_named(name, topology, Regions(topology))


class Run:
    def __init__(self, name, model):
        self.name, self.model = name, model
        self.strategy = strategy_for(model.topology, name)
        self.regions = model.regions()
        self.units = {
            Strategy.PIPELINED_REGION: self.regions,
            Strategy.EAGER: [frozenset(model.subtasks)] * len(model.subtasks),
        }.get(name, [frozenset([each]) for each in model.subtasks])
        self.scheduled, self.finished, self.restarting = set(), set(), set()

    def is_ready(self, unit):
        return all(
            self.allows(pair)
            for each in unit
            for pair in self.model.inputs[each]
            if pair.producer not in unit
        )

    def allows(self, pair):
        if self.name is not Strategy.LAZY_FROM_SOURCES:
            return pair.producer in (self.finished if pair.exchange is Exchange.BLOCKING else self.scheduled)
        if pair.exchange is Exchange.PIPELINED:
            return pair.producer in self.finished
        return self.finished.issuperset(self.model.members(self.model.vertex_of[pair.producer]))

    def take(self, batches):
        for subtasks, together in batches:
            assert together or len({self.model.vertex_of[each] for each in subtasks}) == 1
            for unit in [list(subtasks)] if together else [[each] for each in subtasks]:
                assert unit == self.model.in_order(self.units[unit[0]]), "not one whole region"
                assert self.scheduled.isdisjoint(unit), "scheduled twice"
                assert self.is_ready(unit), "scheduled early"
                self.scheduled.update(unit)
        waiting = {self.units[each] for each in self.model.subtasks if each not in self.scheduled}
        assert not any(map(self.is_ready, waiting)), "scheduled late"

    def start(self, finished=()):
        self.finished = {each for each in finished if self.units[each] <= set(finished)}
        self.scheduled = set(self.finished)
        self.take(self.strategy.start(finished))

    def finish(self, subtask):
        self.finished.add(subtask)
        self.take(self.strategy.finished(subtask))

    def fail(self, subtask):
        lost = self.model.some(sorted(self.finished), 0.3)
        found = self.model.invalidated(self.units, [subtask], lambda _, each: each in lost) & self.scheduled
        self.restarting |= found
        self.finished -= found
        self.strategy.withdraw(iter(found))

    def restart(self):
        again, self.restarting = self.restarting, set()
        self.scheduled -= again
        self.take(self.strategy.restart(iter(again)))

    def to_the_end(self, failures):
        chance = self.model.chance
        while len(self.finished) < len(self.model.subtasks):
            running = sorted(self.scheduled - self.finished - self.restarting)
            if self.restarting and (not running or chance.random() < 0.3):
                self.restart()
            elif failures and chance.random() < 0.2:
                failures -= 1
                self.fail(chance.choice(running))
            else:
                assert running, "stuck"
                self.finish(chance.choice(running))


@pytest.mark.parametrize("name", Strategy)
def test_everything_is_scheduled_once_and_as_soon_as_it_is_ready(name):
    for seed in SEEDS:
        print("seed", seed)
        run = Run(name, Model(seed))
        run.start(run.model.some(run.model.subtasks, 0.7) if seed % 3 == 0 else ())
        run.to_the_end(failures=4)


@pytest.mark.parametrize("name", [Strategy.PIPELINED_REGION, Strategy.LAZY_FROM_SOURCES])
def test_a_large_group_waits_again_for_a_producer_that_restarts(name):
    strategy = strategy_for(Topology([200, 3], [Edge(0, 1)]), name)
    strategy.start()
    assert not any(strategy.finished(each) for each in range(199))

    strategy.withdraw([5])

    assert strategy.finished(199) == []
    assert strategy.restart([5]) == [Batch(range(5, 6), False)]
    assert strategy.finished(5) == [Batch(range(200, 203), False)]


def test_arrays_stay_ranges():
    size = 1_000_000
    strategy = strategy_for(Topology([size, size], [Edge(0, 1, Pattern.POINTWISE)]))

    first, *following = strategy.start(range(1000))

    assert first == Batch(range(1000, size), False)
    assert [each for batch in following for each in batch.subtasks] == list(range(size, size + 1000))
    assert len(following) <= 10


@pytest.mark.parametrize("pattern", Pattern)
@pytest.mark.parametrize("name", [Strategy.PIPELINED_REGION, Strategy.VERTEXWISE])
def test_a_vertex_waits_for_a_producer_whose_parallelism_is_undecided(name, pattern):
    topology = Topology([1, 8, 2], [Edge(0, 1, pattern), Edge(1, 2, pattern)], [1, 0, 2])
    strategy = strategy_for(topology, name)
    assert strategy.start() == [Batch(range(1), False)]
    assert strategy.finished(0) == []

    topology.parallelism[1] = 1

    assert strategy.vertex_added(1) == [Batch(range(1, 2), False)]
    assert strategy.finished(1) == [Batch(range(9, 11), False)]
