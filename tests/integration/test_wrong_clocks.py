"""Wall clocks that are wrong, or that jump, cost no node and move no time limit."""

import subprocess
import time

import pytest

from slotyard import Command, JobFailed
from tests.support import lines_of, require_program, until

pytestmark = pytest.mark.slow


class WallClock:
    """The wall clock of the daemons that are started with `env`. Their monotonic clock stays true."""

    def __init__(self, file, offset):
        probe = [require_program("faketime"), "-m", "-f", "+0", "printenv", "LD_PRELOAD"]
        self.env = {
            "LD_PRELOAD": subprocess.check_output(probe, text=True).strip(),
            "FAKETIME_TIMESTAMP_FILE": str(file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
        self._file = file
        self.set(offset)

    def set(self, offset):
        staged = self._file.with_suffix(".new")
        staged.write_text(f"{offset}\n")
        staged.replace(self._file)


def test_skewed_nodes_and_a_jobmanager_whose_clock_jumps(cluster, tmp_path):
    clock = WallClock(tmp_path / "head.time", "+0")
    cluster.start_jobmanager("--heartbeat-timeout", "6s", env=clock.env, wait=False)
    for name, offset in (("ahead", "+10m"), ("behind", "-10m")):
        env = WallClock(tmp_path / f"{name}.time", offset).env
        cluster.start_taskmanager(name, "--slots", 2, "--label", f"clock={name}", env=env, wait=False)
    cluster.await_nodes("ahead", "behind")
    client = cluster.client()

    def await_skews(**expected):
        def shown():
            warnings = {node.name: " ".join(node.warnings) for node in client.nodes()}
            return all(text in warnings[name] for name, text in expected.items())

        until(shown, what=f"the warnings {expected}")

    await_skews(ahead="ahead of the JobManager's", behind="behind the JobManager's")
    assert "ahead of the JobManager's" in cluster.cli("nodes").stderr

    def submit_to_each(script, **options):
        return [
            client.submit(Command(script, require={"clock": name}, cwd=tmp_path, **options))
            for name in ("ahead", "behind")
        ]

    began = time.monotonic()
    limited = submit_to_each("echo >>starts; exec sleep 600", time="5s")
    until(lambda: len(lines_of(tmp_path / "starts")) == 2)
    clock.set("+1h")
    await_skews(ahead="behind", behind="behind")
    # These start while the clock is an hour ahead, and end after it has stepped back.
    gated = submit_to_each("echo >>starts; until [ -e go ]; do sleep 0.05; done")
    until(lambda: all(job.status().tasks == {"RUNNING": 1} for job in gated))
    clock.set("+0")
    await_skews(ahead="ahead of", behind="behind")
    (tmp_path / "go").touch()

    for job in limited:
        with pytest.raises(JobFailed):
            job.wait(60)
        assert time.monotonic() - began >= 5
        (task,) = job.tasks()
        assert task.reason == "time-limit"
        assert 4.9 <= (task.ended - task.started).total_seconds() < 120
    for job in gated:
        job.wait(30)
    for job in (*limited, *gated):
        (task,) = job.tasks()
        assert task.attempt == 0
        assert 0 <= (task.ended - task.started).total_seconds() < 120
        stamps = list(job.status().timestamps.values())
        assert stamps == sorted(stamps)
    assert len(lines_of(tmp_path / "starts")) == 4
    assert [len(node.events("registered")) for node in cluster.taskmanagers.values()] == [1, 1]
    cluster.assert_settled()
