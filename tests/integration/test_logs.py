"""Reading what tasks wrote, however much that is."""

import signal
import sys

import pytest

from slotyard import Command, JobFailed, NotFound
from slotyard.limits import MIB
from tests.support import until

FLOOD = r"""
import os, sys
attempt, out = os.environ["SLOTYARD_ATTEMPT"].encode(), sys.stdout.buffer
out.write(b"start of attempt %b\n" % attempt)
for _ in range(100):
    out.write((b"not utf-8 \xff\xfe" + b"." * 1011 + b"\n") * 1024)
out.write(b"x" * (30 << 20) + b"\n")
for _ in range(70):
    out.write((b"\r 50% " + b"#" * 1018) * 1024)
out.write(b"\n" + b"".join(b"line %d of attempt %b\n" % (line, attempt) for line in range(30)))
sys.exit(1)
"""
CUT = b"[slotyard: output was cut here, because the log passed its node's --log-limit]"


def test_flood_of_output_blocks_nobody_and_keeps_both_ends(cluster, tmp_path):
    cluster.start(taskmanager_flags=("--log-limit", "20Mi"))
    client, daemons = cluster.client(), (cluster.jobmanager, cluster.taskmanagers["node1"])
    gate = 'echo ready; until test -e go; do sleep 0.02; done; exec "$@"'
    job = client.submit(
        Command(["sh", "-c", gate, "sh", sys.executable, "-c", FLOOD], cwd=tmp_path, retries=1)
    )

    with cluster.spawn_cli("logs", job.id, "--follow") as stalled:
        try:
            assert stalled.stdout.readline() == b"ready\n"
            before = [daemon.rss() for daemon in daemons]
            (tmp_path / "go").touch()
            client.submit(Command(["true"])).wait(30)
            with pytest.raises(JobFailed):
                job.wait(90)
            grown = [daemon.rss() - rss for daemon, rss in zip(daemons, before, strict=True)]
            assert stalled.poll() is None
            followed = stalled.communicate(timeout=60)[0]
        finally:
            stalled.kill()

    assert max(grown) < 50 * MIB
    assert CUT in followed
    assert followed.endswith(b"line 29 of attempt 1\n")
    tail = cluster.cli("logs", job.id, "--tail", 20).stdout
    assert tail.splitlines() == [f"line {line} of attempt 1" for line in range(10, 30)]
    first = cluster.cli("logs", job.id, "--attempt", 0, text=False).stdout
    assert first.startswith(b"ready\nstart of attempt 0\nnot utf-8 \xff\xfe")
    assert first.endswith(b"line 29 of attempt 0\n")
    assert first.count(CUT) == 1
    assert 10 * MIB < len(first) <= 20 * MIB
    files = (path for path in (daemons[1].state_dir / "jobs").rglob("*") if path.is_file())
    assert sum(path.stat().st_size for path in files) <= 2 * 20 * MIB
    cluster.assert_settled()


def test_logs_of_an_array_come_in_the_order_of_its_tasks(shared):
    job = shared.client().submit(Command(["printf", r"a{index}\nb{index}\n"], array="1-600"))
    job.wait(60)

    assert job.logs().split() == [f"{line}{index}" for index in range(1, 601) for line in "ab"]
    assert job.logs(tail=1).split() == [f"b{index}" for index in range(1, 601)]
    assert job.logs(7, tail=0) == ""
    assert shared.cli("logs", job.id, "--task", "main:7").stdout == "a7\nb7\n"
    with pytest.raises(NotFound, match="no task 0; its first is 1 and its last is 600"):
        job.logs(0)
    with pytest.raises(NotFound, match="no attempt 1"):
        job.logs(7, attempt=1)


def test_follow_starts_at_the_tail_and_ends_with_its_task(shared, tmp_path):
    script = "seq 5; until test -e go{index}; do sleep 0.02; done; echo last >&2"
    job = shared.client().submit(Command(script, array=range(2), cwd=tmp_path))
    until(lambda: job.logs(1) == "1\n2\n3\n4\n5\n")

    with shared.spawn_cli("logs", job.id, "--task", 1, "-f", "--tail", 1) as follower:
        assert follower.stdout.readline() == b"5\n"
        (tmp_path / "go1").touch()
        assert follower.communicate(timeout=30) == (b"last\n", b"")

    assert follower.returncode == 0
    assert job.status().state == "RUNNING"


def test_interrupted_follower_leaves_the_job_running(shared):
    job = shared.client().submit(Command("echo ready; sleep 100"))

    with shared.spawn_cli("logs", job.id, "--follow") as follower:
        assert follower.stdout.readline() == b"ready\n"
        follower.send_signal(signal.SIGINT)
        assert follower.communicate(timeout=30) == (b"", b"")

    assert (follower.returncode, job.status().state) == (130, "RUNNING")
