"""Real nodes with a full disk, a missing directory, or no way to start a process."""

import os
import resource
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from slotyard import Command, Executor, Flow, JobFailed, limits
from tests.support import lines_of, require, until

pytestmark = pytest.mark.slow


def with_tmpfs(directory, options="size=16m"):
    """A command prefix under which the directory is an empty file system of its own."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    prefix = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o {options} none "$0" && exec "$@"', directory]
    require(shutil.which("unshare") and subprocess.run([*prefix, "true"]).returncode == 0, "mount namespaces")
    return prefix


def inside(daemon, path):
    return Path(f"/proc/{daemon.pid}/root{path}")


def fill(path, leaving=0):
    with suppress(OSError), path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
    os.truncate(path, max(0, path.stat().st_size - leaving))
    return path


def node(client, name):
    return next((each for each in client.nodes() if each.name == name), None)


def await_state(client, name, state):
    until(lambda: node(client, name) and node(client, name).state == state)


def start_small(cluster, area="", options="size=16m", slots=2):
    """Starts the node `small`, with this part of its state directory on a small disk."""
    directory = cluster.directory / "small" / area
    daemon = cluster.start_taskmanager("small", "--slots", slots, prefix=with_tmpfs(directory, options))
    return daemon, inside(daemon, directory)


def counts(client, records=2000, width=1):
    flow = Flow("counts", parallelism=3)
    wide = flow.from_iterable(range(records)).map(lambda number: (number, os.urandom(width)))
    return len(
        wide.key_by(lambda pair: pair[0]).reduce(lambda one, other: one).map(lambda _: 1).collect(client)
    )


@pytest.mark.parametrize("area", ["slots", "jobs"])
def test_full_node_stands_aside_says_why_and_comes_back(cluster, area):
    client = cluster.start(slots=1).client()
    _, disk = start_small(cluster, area)
    filler = fill(disk / "filler")
    job = client.submit(
        Command(["sh", "-c", 'echo x > "$SLOTYARD_SCRATCH/x"'], array=range(100), scratch=True)
    )
    job.wait(60)
    assert counts(client) == 2000
    await_state(client, "small", "SET_ASIDE")
    listed = cluster.cli("nodes")
    assert "set aside" in listed.stdout and f"{area}: No space left on device" in listed.stderr
    waiting = client.submit(Command(["true"], cpus=2, scratch=True))
    assert "node small is set aside: it cannot write in" in waiting.why().message
    filler.unlink()
    waiting.wait(30)
    cluster.assert_settled()


def test_tasks_move_from_a_disk_that_is_too_small_for_them(cluster, tmp_path):
    """The node's own probe passes, so only the jobs can tell."""
    client = cluster.start(slots=1).client()
    _, disk = start_small(cluster, slots=3)
    fill(disk / "filler", leaving=3 << 20)
    job = client.submit(Command(["sh", "-c", "head -c 4000000 /dev/zero > x"], array=range(10), scratch=True))
    job.wait(60)
    assert {task.node for task in job.tasks()} == {"node1"} and any(task.attempt for task in job.tasks())
    await_state(client, "small", "ALIVE")
    assert counts(client, records=3000, width=5000) == 3000
    assert "node-fault" in {each["reason"] for each in cluster.json("tasks", job.id + 1, "--attempts")}
    await_state(client, "small", "ALIVE")
    with Executor(client=client) as pool:
        assert [len(each) for each in pool.map(os.urandom, [4 << 20] * 4)] == [4 << 20] * 4
        assert list(pool.map(len, [os.urandom(4 << 20) for _ in range(4)])) == [4 << 20] * 4
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "data").write_bytes(bytes(8 << 20))
    cluster.cli("run", "--upload", "--array", "1-4", "--", "test", "-s", "data", cwd=tmp_path / "code")
    await_state(client, "small", "ALIVE")


def test_task_that_fills_its_scratch_ends(cluster):
    client = cluster.start(taskmanagers=0).client()
    start_small(cluster)
    job = client.submit(Command(["sh", "-c", "cat /dev/zero > x"], scratch=True))
    with pytest.raises(JobFailed, match="no room in its scratch space on node small"):
        job.wait(60)
    (task,) = job.tasks()
    assert (task.reason, task.attempt) == ("node-fault", limits.NODE_LOSSES - 1)
    cluster.assert_settled()


def test_running_task_goes_on_and_its_log_shows_the_gap(cluster, tmp_path):
    client = cluster.start(taskmanagers=0).client()
    _, disk = start_small(cluster)
    script = "echo before; until [ -e go ]; do sleep 0.02; done; head -c 200000 /dev/zero"
    job = client.submit(Command(["sh", "-c", script], cwd=tmp_path))
    until(lambda: "before" in cluster.cli("logs", job.id).stdout)
    fill(disk / "filler")
    await_state(client, "small", "SET_ASIDE")
    (tmp_path / "go").touch()
    job.wait(30)
    shown = cluster.cli("logs", job.id)
    assert shown.stdout.startswith("before") and "output was dropped here" in shown.stdout + shown.stderr
    assert [task.attempt for task in job.tasks()] == [0]


def test_node_without_inodes_or_with_a_read_only_disk_stands_aside(cluster):
    client = cluster.start(taskmanagers=0).client()
    daemon, disk = start_small(cluster, "jobs", "size=16m,nr_inodes=64")
    with suppress(OSError):
        for number in range(64):
            (disk / f"filler-{number}").touch()
    until(lambda: "No inodes left" in str(node(client, "small").warnings))
    for filler in list(disk.iterdir()):
        filler.unlink()
    await_state(client, "small", "ALIVE")
    enter = ["nsenter", "--target", str(daemon.pid), "--user", "--mount", "--preserve-credentials"]
    subprocess.run([*enter, "mount", "-o", "remount,bind,ro", daemon.state_dir / "jobs"], check=True)
    until(lambda: "Read-only file system" in str(node(client, "small").warnings))


def test_node_starts_on_a_disk_that_old_spill_files_have_filled(cluster):
    client = cluster.start(taskmanagers=0).client()
    state = cluster.directory / "small"
    litter = 'cd "$0" && mkdir -p slots/7/task partitions/3 && head -c 8m /dev/zero > partitions/3/p; '
    litter += 'cat /dev/zero > slots/7/task/spill; cd /; exec "$@"'
    daemon = cluster.start_taskmanager("small", prefix=[*with_tmpfs(state), "sh", "-c", litter, state])
    assert shutil.disk_usage(inside(daemon, state)).used < 1 << 20
    assert counts(client) == 2000


def test_jobs_finish_beside_a_node_that_lacks_their_directory(cluster, tmp_path):
    client = cluster.start(slots=4).client()
    work = tmp_path / "shared" / "work"
    work.mkdir(parents=True)
    # The smaller node is tried first.
    cluster.start_taskmanager("unmounted", "--slots", 2, prefix=with_tmpfs(work.parent))
    once = ["sh", "-c", "echo {index} >> started"]
    for command in (
        Command(["true"], array=range(100), cwd=work),
        Command(once, array=range(10), cwd=work, no_requeue=True),
        Command(["true"], gang=2, cwd=work),
    ):
        job = client.submit(command)
        job.wait(60)
        assert {task.node for task in job.tasks()} == {"node1"} and any(task.attempt for task in job.tasks())
    attempts = cluster.json("tasks", job.id, "--attempts")
    assert (0, "unmounted", None) in [(each["attempt"], each["node"], each["started"]) for each in attempts]
    assert sorted((work / "started").read_text().split()) == list("0123456789")
    with Executor(client=client, cwd=work) as pool:
        assert list(pool.map(abs, range(50))) == list(range(50))
    for mode in ("batch", "streaming"):
        flow = Flow("sum", parallelism=2, cwd=work, mode=mode)
        assert sorted(flow.from_iterable(range(50)).rebalance().collect(client)) == list(range(50))
    typo = cluster.cli("run", "--scratch", "--", "pyhton", status=127)
    assert "command not found on node" in typo.stderr
    assert node(client, "unmounted").state == "ALIVE"
    cluster.assert_settled()


def test_task_that_meets_another_read_only_disk_runs_once(cluster):
    client = cluster.start().client()
    script = "touch x; echo 'cp: /data/x: Read-only file system' >&2; exit 1"
    job = client.submit(Command(["sh", "-c", script], scratch=True))
    with pytest.raises(JobFailed):
        job.wait(60)
    assert [(task.reason, task.attempt) for task in job.tasks()] == [("exit-code", 0)]


def test_typo_does_not_set_aside_a_node_whose_python_was_removed(cluster, tmp_path):
    client = cluster.start(taskmanagers=0).client()
    daemon = cluster.start_taskmanager("old", "--slots", 1, prefix=with_tmpfs(tmp_path / "unused"))
    client.submit(Command(["true"], scratch=True)).wait(60)
    enter = ["nsenter", "--target", str(daemon.pid), "--user", "--mount", "--preserve-credentials"]
    subprocess.run([*enter, "mount", "--bind", "/dev/null", os.path.realpath(sys.executable)], check=True)
    cluster.cli("run", "--scratch", "--", "pyhton", status=127)
    for _ in range(3):
        client.submit(Command(["true"], scratch=True)).wait(15)
    assert node(client, "old").state == "ALIVE"


def test_node_whose_keepers_die_at_once_stands_aside_until_they_work(cluster):
    client = cluster.start(slots=1).client()
    broken = cluster.start_taskmanager("broken", "--slots", 4)
    (parent,) = psutil.Process(broken.pid).children()
    until(lambda: "msgspec" in str(parent.memory_maps()) and parent.status() == psutil.STATUS_SLEEPING)
    usual = parent.rlimit(resource.RLIMIT_NOFILE)
    parent.rlimit(resource.RLIMIT_NOFILE, (parent.num_fds() + 1, usual[1]))
    job = client.submit(Command([sys.executable, "-S", "-c", ""], array=range(30), scratch=True))
    job.wait(60)
    await_state(client, "broken", "SET_ASIDE")
    assert "cannot launch a task of its own" in node(client, "broken").warnings[0]
    parent.rlimit(resource.RLIMIT_NOFILE, usual)
    client.submit(Command(["true"], cpus=4, scratch=True)).wait(60)
    cluster.assert_settled()


# Holds up the keeper of slot 0, the node's own, at its first file.
SLOW_TRIAL = """
import os, re, sys, time
noted = os.path.join(os.path.dirname(__file__), "keeper")
def linger(event, arguments):
    if event == "open" and re.search("slot-0-|slots/0/", str(arguments[0])) and not os.path.exists(noted):
        with open(noted, "w") as file:
            print("held up", file=file, flush=True)
            time.sleep(1)
            print("went on", file=file)
if "taskmanager.keeper" in sys.orig_argv:
    sys.addaudithook(linger)
"""


def test_node_that_is_stopped_while_it_tries_a_launch_waits_for_the_keeper(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_TRIAL)
    cluster.start_jobmanager(wait=False)
    taskmanager = cluster.start_taskmanager("node1", env={"PYTHONPATH": tmp_path})
    cluster.client().submit(Command([tmp_path / "missing"]))
    until(lambda: lines_of(tmp_path / "keeper"))

    assert taskmanager.stop() == 0
    assert lines_of(tmp_path / "keeper") == ["held up", "went on"]


# The keepers' parent hangs when it is asked for its second keeper, the trial's.
STUCK_PARENT = """
import os, sys, time
forks = []
def hang(event, arguments):
    if event == "os.fork" and os.getpid() == parent and not forks.append(1) and len(forks) == 2:
        open(os.path.join(os.path.dirname(__file__), "stuck"), "w").close()
        time.sleep(60)
if "taskmanager.keeper" in sys.orig_argv:
    parent = os.getpid()
    sys.addaudithook(hang)
"""


def test_node_stops_though_the_keeper_of_its_trial_never_comes(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STUCK_PARENT)
    cluster.start_jobmanager(wait=False)
    taskmanager = cluster.start_taskmanager("node1", env={"PYTHONPATH": tmp_path})
    with pytest.raises(JobFailed):
        cluster.client().submit(Command([tmp_path / "missing"])).wait(30)
    until((tmp_path / "stuck").exists)

    assert taskmanager.stop() == 0
