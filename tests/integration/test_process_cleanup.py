"""No process outlives its task, however the task or the processes that look after it end."""

import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pytest

from slotyard import Command, JobFailed
from tests.support import is_alive, lines_of, until

# The first attempt starts a plain child, one in a new session, and an orphan that ignores SIGTERM. It ends
# when the file `go` appears. A later attempt says which of them are still there.
FAMILY = """
import os, signal, sys, time

if os.environ["SLOTYARD_ATTEMPT"] != "0" or sys.argv[1:] == ["census"]:
    print("left:", [pid for pid in open("pids").read().split() if os.path.exists(f"/proc/{pid}")])
    sys.exit()

def stay():
    with open("pids", "a") as file:
        file.write(f"{os.getpid()}\\n")
    time.sleep(100)
    os._exit(0)

if os.fork() == 0:
    stay()
if os.fork() == 0:
    os.setsid()
    stay()
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        stay()
    os._exit(0)
with open("task", "w") as file:
    file.write(f"{os.getpid()}\\n")
while not os.path.exists("go"):
    time.sleep(0.02)
"""
PYTHON = [sys.executable, "-S", "-c", FAMILY]


@dataclass
class Family:
    task: psutil.Process
    keeper: psutil.Process
    children: list[int]

    def alive(self):
        return [pid for pid in (self.task.pid, *self.children) if is_alive(pid)]


def family_in(directory):
    until(lambda: len(lines_of(directory / "pids")) == 3 and lines_of(directory / "task"))
    task = psutil.Process(int(lines_of(directory / "task")[0]))
    return Family(task, task.parent(), list(map(int, lines_of(directory / "pids"))))


def only_task(job):
    with suppress(JobFailed):
        job.wait(60)
    return job.tasks()[0]


pytestmark = pytest.mark.usefixtures("bystander")


@pytest.mark.parametrize(
    ("ending", "state", "reason"),
    [
        ("cancel", "CANCELED", "canceled"),
        ("time limit", "FAILED", "time-limit"),
        ("exit", "FINISHED", None),
        ("SIGKILL", "FAILED", "signal"),
    ],
)
def test_all_processes_are_gone_before_the_slot_is_offered_again(shared, tmp_path, ending, state, reason):
    client, options = shared.client(), {"cwd": tmp_path, "resources": {"licence": 1}}
    job = client.submit(Command(PYTHON, grace=0.3, time=2 if ending == "time limit" else None, **options))
    until(lambda: len(lines_of(tmp_path / "pids")) == 3 and lines_of(tmp_path / "task"))
    successor = client.submit(Command([*PYTHON, "census"], **options))

    if ending == "cancel":
        job.cancel()
    elif ending == "exit":
        (tmp_path / "go").touch()
    elif ending == "SIGKILL":
        family_in(tmp_path).task.kill()

    task = only_task(job)
    assert (task.state, task.reason) == (state, reason)
    assert not any(is_alive(int(pid)) for pid in lines_of(tmp_path / "pids"))
    successor.wait(30)
    assert successor.logs() == "left: []\n"


def test_killed_taskmanager_takes_its_tasks_with_it(cluster, tmp_path):
    node = cluster.start(slots=1).taskmanagers["node1"]
    job = cluster.client().submit(Command(PYTHON, cwd=tmp_path))
    family = family_in(tmp_path)

    node.kill()

    until(lambda: not family.alive() and not is_alive(family.keeper.pid), 20)
    node.start()
    task = only_task(job)
    assert (task.state, task.attempt) == ("FINISHED", 1)
    cluster.assert_settled()


def test_restarted_taskmanager_ends_what_was_orphaned_when_its_keeper_died_with_it(cluster, tmp_path):
    node = cluster.start(slots=1).taskmanagers["node1"]
    client = cluster.client()
    # One more child, which no longer has the task's environment.
    command = ["sh", "-c", 'env -i sleep 100 & echo $! >> bare; exec "$@"', "sh", *PYTHON]
    job = client.submit(Command(command, cwd=tmp_path, grace=0.3))
    family = family_in(tmp_path)
    family.children.append(int(lines_of(tmp_path / "bare")[0]))

    node.signal(signal.SIGSTOP)
    family.keeper.kill()
    until(lambda: not is_alive(family.keeper.pid))
    node.kill()
    assert len(family.alive()) == 5
    node.start()

    until(lambda: job.tasks()[0].attempt == 1, 60)
    assert family.alive() == []
    job.wait(30)
    cluster.assert_settled()


def test_killed_keeper_costs_its_task_no_retry_and_harms_no_other_slot(shared, tmp_path):
    client, other = shared.client(), tmp_path / "other"
    other.mkdir()
    job, neighbour = (
        client.submit(Command(PYTHON, cwd=directory, grace=0, require={"disk": "ssd"}))
        for directory in (tmp_path, other)
    )
    family, neighbours = family_in(tmp_path), family_in(other)

    family.keeper.kill()

    task = only_task(job)
    assert (task.state, task.attempt) == ("FINISHED", 1)
    assert job.logs() == "left: []\n"
    assert family.alive() == []
    assert len(neighbours.alive()) == 4
    (other / "go").touch()
    assert only_task(neighbour).attempt == 0


def test_killed_keeper_parent_harms_no_task_and_is_replaced(cluster, tmp_path):
    node = cluster.start().taskmanagers["node1"]
    job = cluster.client().submit(Command(PYTHON, cwd=tmp_path, grace=0))
    family = family_in(tmp_path)
    (parent,) = psutil.Process(node.pid).children()

    os.kill(parent.pid, signal.SIGKILL)

    until(lambda: not is_alive(parent.pid))
    assert len(family.alive()) == 4
    (tmp_path / "go").touch()
    task = only_task(job)
    assert (task.state, task.attempt) == ("FINISHED", 0)
    assert family.alive() == []
    cluster.assert_settled()
    assert len(node.events("keeper_parent_lost")) == 1
