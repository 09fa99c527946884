"""A keyed count commits exactly the output of an undisturbed run, whatever is killed or resized under it."""

import os
import signal

import pytest

from slotyard import Refused
from tests.cluster import Cluster
from tests.integration.streams import WordCount, stream_until
from tests.queues import queue, write_queues
from tests.support import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def _teams(tmp_path_factory):
    """Two nodes of 2 CPUs. Queue a is guaranteed 1 of them, and queue b 3."""
    running = Cluster(tmp_path_factory.mktemp("streams"))
    file = write_queues(running.directory / "queues.yaml", queue("a", 1), queue("b", 3))
    try:
        yield running.start(taskmanagers=2, slots=2, jobmanager_flags=("--queues", file))
    finally:
        running.close()


@pytest.fixture
def teams(_teams):
    yield _teams
    for daemon in (_teams.jobmanager, *_teams.taskmanagers.values()):
        if daemon.process.poll() is not None:
            daemon.start()
    _teams.await_nodes("node1", "node2")
    _teams.settle()


def test_a_killed_runner(teams, tmp_path):
    with WordCount(teams, tmp_path) as run:
        run.commits_more(slots=2)
        os.kill(run.runners()[0][0], signal.SIGKILL)
        stream_until(run.job, lambda status: status.restarts, "the restart")
        assert run.commits_more(slots=2).restored_from.startswith(str(tmp_path / "checkpoints"))
        assert "restarts   once: " in teams.cli("status", run.job.id).stdout
        assert run.finish().restarts == 1


def test_a_killed_taskmanager_shrinks_the_job_until_the_node_is_back(teams, tmp_path):
    with WordCount(teams, tmp_path, parallelism=4) as run:
        run.commits_more(slots=4)
        teams.taskmanagers["node2"].kill()
        run.commits_more(slots=2)
        teams.taskmanagers["node2"].start()
        run.commits_more(slots=4)
        assert run.finish().restarts


def test_a_killed_jobmanager_adopts_the_running_tasks(teams, tmp_path):
    with WordCount(teams, tmp_path) as run:
        run.commits_more(slots=2)
        runners = run.runners()
        teams.jobmanager.kill()
        teams.jobmanager.start()
        teams.await_nodes("node1", "node2")
        run.commits_more(slots=2)
        assert (run.finish().restarts, run.runners()) == (0, runners)


def test_a_runner_killed_while_the_jobmanager_is_away(teams, tmp_path):
    with WordCount(teams, tmp_path) as run:
        run.commits_more(slots=2)
        teams.jobmanager.kill()
        os.kill(run.runners()[0][0], signal.SIGKILL)
        teams.jobmanager.start()
        teams.await_nodes("node1", "node2")
        assert run.commits_more(slots=2).restored_from
        run.finish()


def test_a_rescale_from_2_to_4_to_1(teams, tmp_path):
    with WordCount(teams, tmp_path) as run:
        run.commits_more(slots=2)
        assert len(run.job.resize(parallelism=4, wait=True, timeout=60)) == 4
        assert run.job.status().stream.slots == 4
        groups = run.commits_more(slots=4).key_groups
        with pytest.raises(Refused, match="key groups"):
            run.job.resize(parallelism=groups + 1)
        said = teams.cli("resize", run.job.id, "--parallelism", 1, "--wait").stderr
        assert f"job {run.job.id} now runs in 1 slot\n" in said
        assert "surplus" not in said
        assert len(run.job.status().allocations) == 1
        run.commits_more(slots=1)
        ended = run.finish()
    assert (ended.restarts, ended.stream.rescales >= 2) == (0, True)


def test_another_queues_guarantee_shrinks_the_job_and_kills_nothing(teams, tmp_path, gates):
    with WordCount(teams, tmp_path, parallelism=4, queue="a") as run:
        run.commits_more(slots=4)
        claimant = teams.client().submit(gates.command(3, queue="b"))
        gates.started(3)
        assert "root.b" in run.commits_more(slots=1).last_rescale
        assert "  why " in teams.cli("status", run.job.id).stdout
        claimant.cancel()
        until(lambda: claimant.status().state == "CANCELED")
        run.commits_more(slots=4)
        assert run.finish().restarts == 0
