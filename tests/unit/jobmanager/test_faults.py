"""Seeded runs of crashes, broken streams and lost nodes at any point between messages and commits."""

import os
import random

import pytest

from jobmanager.execution.attempt import Detail
from tests.unit.jobmanager.world import do_one, network_faults, plan

SEEDS = range(int(os.environ.get("FAULT_SEEDS", "30")))


class ModelClient:
    """An Executor's client: it sends what is unanswered again, and keeps the first answer to each call."""

    def __init__(self, world, job, calls):
        self.world, self.job, self.calls = world, job, calls
        self.answers, self.withdrawn = {}, set()
        self.scheduler = None

    def attach(self):
        self.scheduler = self.world.dispatcher.jobs.get(self.job)
        if self.scheduler:
            self.scheduler.calls.attach()

    def attached(self):
        return self.scheduler is not None and self.scheduler is self.world.dispatcher.jobs.get(self.job)

    def send(self, count):
        if self.attached():
            session = self.scheduler.calls
            unsent = [
                call for call in range(session.ledger.next_call, self.calls) if call not in self.answers
            ]
            if unsent:
                session.add([(call, b"", b"f") for call in unsent[:count]], self.world.now)
            session.closed = len(self.answers) == self.calls
            self.scheduler.wake()

    def receive(self, confirm):
        while self.attached() and (answers := self.scheduler.calls.ledger.take()):
            for call, value in zip(answers.calls, answers.values, strict=True):
                self.answers.setdefault(call, answers.details.get(call) or value)
            if confirm:
                self.scheduler.calls.ledger.confirm(answers.serial, self.world.now)

    def withdraw(self, call):
        if self.attached() and not self.scheduler.holdings.recovering:
            self.scheduler.stages[0].withdraw([call], self.world.now)


def disturb(world, chance, clients, lose_nodes):
    node, slot, actions = network_faults(world, chance)
    client = chance.choice(clients)
    jobs = [job for job in world.dispatcher.jobs.values() if not job.calls]
    actions += [
        (5, lambda: client.send(chance.randint(1, 20))),
        (5, lambda: client.receive(confirm=chance.random() < 0.7)),
        (2, client.attach),
        (1, lambda: client.withdraw(chance.randrange(client.calls))),
    ]
    if lose_nodes:
        actions += [
            (0.5, node.restart),
            (0.3, lambda: world.pass_time(6)),
            (2, lambda: slot and node.end(slot, Detail("exit-code", "exit code 1", 1))),
            (0.1, lambda: jobs and chance.choice(jobs).cancel("cancelled", world.now)),
            (0.5, lambda: jobs and chance.choice(jobs).work.cancel_tasks([chance.randrange(30)], world.now)),
        ]
    do_one(chance, actions)


def run(world, seed, lose_nodes):
    chance = random.Random(seed)
    arrays = [
        world.submit(plan(30, retries=1)),
        world.submit(plan(30, no_requeue=True)),
        world.submit(plan(30, cpus=2, throttle=1)),
    ]
    clients = [
        ModelClient(world, world.submit(plan(None, idle_timeout=0.05, **options)), 40)
        for options in ({"retries": 1}, {"no_requeue": True})
    ]
    for _ in range(2500):
        disturb(world, chance, clients, lose_nodes)
    for node in world.nodes.values():
        node.connect()
    for client in clients:
        client.attach()

    def all_done():
        for client in clients:
            client.receive(confirm=True)
            client.send(100)
        return not world.dispatcher.jobs

    world.run_until(all_done, seconds=0.05)
    world.work()

    assert not world.journalled_slots()
    assert all(not node.slots and not node.kept for node in world.nodes.values())
    assert all(not node.allocated for node in world.dispatcher.nodes.values())
    for job in arrays:
        summary, rows = world.summary(job), world.reader.latest_attempts(job, range(30))
        assert sum(summary.tasks.values()) == 30
        for state in ("FINISHED", "FAILED"):
            assert summary.tasks.get(state, 0) == sum(row.state == state for row in rows.values())
        assert all(row.final for row in rows.values())
    for job in (arrays[1], clients[1].job):
        assert all(starts == 1 for (its, _), starts in world.starts.items() if its == job)
    return arrays, clients


@pytest.mark.parametrize("seed", SEEDS)
def test_without_losing_a_node_every_task_runs_exactly_once(make_world, seed):
    world = make_world(a=2, b=3)
    arrays, clients = run(world, seed, lose_nodes=False)

    assert [world.summary(job).tasks for job in arrays] == [{"FINISHED": 30}] * 3
    assert set(world.starts.values()) == {1}
    for client in clients:
        for call in range(client.calls):
            ran = (client.job, call) in world.starts
            assert client.answers[call] == b"%d" % call if ran else client.answers[call].unstarted


@pytest.mark.parametrize("seed", SEEDS)
def test_with_lost_nodes_failures_and_cancels_every_task_has_one_outcome(make_world, seed):
    world = make_world(a=2, b=3)
    _, clients = run(world, seed, lose_nodes=True)
    for client in clients:
        # Enough time may pass between a crash and its next attach for a client to be given up.
        assert len(client.answers) == client.calls or "has been gone" in world.summary(client.job).error
