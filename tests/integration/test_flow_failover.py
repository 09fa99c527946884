"""A batch flow gives the same output when a daemon is killed under it, and repeats only what was lost."""

import json
import random
from collections import Counter

import pytest

from slotyard import Flow
from tests.support import lines_of, until

pytestmark = pytest.mark.slow

WIDTH = 4


def gate(directory, stage, held):
    """Notes each start of a subtask of the stage, and holds some of them until the test opens the gate."""

    def passing(batch):
        import os
        import time

        index, attempt = os.environ["SLOTYARD_TASK_INDEX"], os.environ["SLOTYARD_ATTEMPT"]
        with open(directory / stage, "a") as starts:
            starts.write(f"{index} {attempt} {os.environ['SLOTYARD_NODE']}\n")
        while int(index) in held and not (directory / "open").exists():
            time.sleep(0.02)
        return batch

    return passing


class WordCount:
    def __init__(self, cluster, directory, maps=(), reduces=(), **options):
        chance, self.directory = random.Random(5), directory
        lines = [" ".join(f"w{chance.randrange(500)}" for _ in range(10)) for _ in range(2000)]
        self.expected = Counter(" ".join(lines).split())
        for number in range(WIDTH):
            (directory / f"{number}.txt").write_text("\n".join(lines[number::WIDTH]))
        flow = Flow("words", **{"parallelism": WIDTH, **options})
        words = (
            flow.read_text(directory / "*.txt").map_batches(gate(directory, "map", maps)).flat_map(str.split)
        )
        counts = words.key_by(lambda word: word).count()
        counts.map_batches(gate(directory, "reduce", reduces)).write_jsonl(directory / "out")
        self.job = cluster.client().submit(flow)

    def nodes(self, stage):
        """For each subtask of the stage, the node of each attempt that started."""
        starts = sorted({tuple(line.split()) for line in lines_of(self.directory / stage)})
        return {int(index): [node for its, _, node in starts if its == index] for index, _, _ in starts}

    def await_starts(self, stage, count=WIDTH):
        until(lambda: len(self.nodes(stage)) == count, 60, f"the {stage} stage")
        # A reply about a job waits for the journal, which then has every task that made way for these.
        self.job.status()
        return self.nodes(stage)

    def finish(self):
        assert not list(self.directory.glob("out/part-*"))
        (self.directory / "open").touch()
        self.job.wait(90)
        rows = [json.loads(line) for part in self.directory.glob("out/part-*") for line in lines_of(part)]
        assert sorted(map(tuple, rows)) == sorted(self.expected.items())


def only_those_of_node2_ran_again(before):
    assert {"node1", "node2"} == {node for (node,) in before.values()}
    return {index: [node] if node == "node1" else ["node2", "node1"] for index, (node,) in before.items()}


def test_a_node_killed_in_the_map_stage_costs_only_its_own_tasks(cluster, tmp_path):
    cluster.start(taskmanagers=2, slots=1)
    run = WordCount(cluster, tmp_path, maps=(2, 3))
    before = run.await_starts("map")
    cluster.taskmanagers["node2"].kill()
    run.finish()

    assert run.nodes("map") == only_those_of_node2_ran_again(before)
    assert run.nodes("reduce") == {index: ["node1"] for index in range(WIDTH)}


def test_a_node_killed_in_the_reduce_stage_spares_the_other_nodes_map_tasks(cluster, tmp_path):
    cluster.start(taskmanagers=2, slots=1)
    run = WordCount(cluster, tmp_path, reduces=(2, 3))
    run.await_starts("reduce")
    before = run.nodes("map")
    cluster.taskmanagers["node2"].kill()
    until(lambda: run.job.status().restarts, what="the failover")
    run.finish()

    assert run.nodes("map") == only_those_of_node2_ran_again(before)
    assert all(nodes[1:] == ["node1"] for nodes in run.nodes("reduce").values())


def test_a_pipelined_region_restarts_whole_on_the_nodes_that_are_left(cluster, tmp_path):
    cluster.start(taskmanagers=3, slots=1)
    run = WordCount(cluster, tmp_path, maps=(0, 1), parallelism=2, exchange="pipelined")
    (victim,) = run.await_starts("map", 2)[1]
    cluster.taskmanagers[victim].kill()
    until(lambda: run.job.status().restarts, what="the failover")
    run.finish()

    assert all(len(nodes) == 2 and nodes[1] != victim for nodes in run.nodes("map").values())


def test_after_a_restart_of_the_jobmanager_nothing_runs_again(cluster, tmp_path):
    cluster.start(taskmanagers=2, slots=1)
    run = WordCount(cluster, tmp_path, reduces=(2, 3))
    run.await_starts("reduce")
    cluster.jobmanager.kill()
    cluster.start_jobmanager()
    run.finish()

    assert [len(nodes) for stage in ("map", "reduce") for nodes in run.nodes(stage).values()] == [
        1
    ] * 2 * WIDTH
    assert {task.attempt for task in run.job.tasks()} == {0}
    cluster.assert_settled()
