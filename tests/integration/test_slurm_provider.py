"""The JobManager starts TaskManagers as jobs of a real Slurm, and leaves none behind."""

import os
import shutil
import subprocess

import pytest

from slotyard import Command, Executor, Flow, SlotyardError
from slotyard.wire.access import read_access
from tests.cluster import SLOTYARD, clean_environment
from tests.integration.pools import Pools
from tests.support import is_alive, until

pytestmark = pytest.mark.slow


@pytest.fixture
def pools(slurm, cluster):
    return Pools(cluster, {"provider": "slurm", "max": 2, "idle_timeout": "1s"}, slurm.env)


def test_array_on_a_cluster_with_no_nodes(slurm, cluster, pools, gates):
    client = pools.start({"cpus": 2, "labels": {"note": "it's $HOME"}, "setup": ["export GREETED=yes"]})
    assert pools.logged("workers_cannot_reach_loopback")
    with pytest.raises(SlotyardError, match="3 CPUs, and the largest node, a worker of pool slurm, has 2"):
        client.submit(Command(["true"], cpus=3))
    job = client.submit(gates.command(10))

    assert {node for _, _, node in gates.started(4)} == {"slurm-1-1", "slurm-1-2"}
    assert list(slurm.jobs().values()) == ["RUNNING"] * 2
    assert {node.labels["note"] for node in client.nodes()} == {"it's $HOME"}
    until(lambda: "pool slurm is at its maximum of 2 workers" in job.why().message)
    assert "2 up" in cluster.cli("providers").stdout
    spooled = [path.read_bytes() for path in (slurm.directory / "state").glob("hash.*/job.*/*")]
    assert any(b"GREETED" in each for each in spooled)
    assert not any(read_access(cluster.access).token.encode() in each for each in spooled)

    gates.end()
    job.wait(60)
    until(lambda: not slurm.jobs() and not client.nodes())
    assert gates.indexes() == list(range(10))
    assert len(pools.logged("worker_requested")) == 2
    assert not pools.logged("node_lost") and not pools.logged("worker_failed")
    assert cluster.cli("logs", job.id).stdout.count(" ends\n") == 10
    assert cluster.cli("logs", job.id, "--task", 7, "--follow").stdout == "task 7 ends\n"


def test_cancelling_a_slurm_job_mid_task_loses_no_work(slurm, pools, gates):
    client = pools.start({"max": 1, "cpus": 2})
    job = client.submit(gates.command(4))
    gates.started(2)
    slurm.run("scancel", *slurm.jobs())

    # Slurm signals the tasks first, so one that was queued behind them may yet start there.
    until(lambda: [node for _, _, node in gates.starts()].count("slurm-1-2") == 2)
    assert not any(is_alive(pid) for _, pid, node in gates.starts() if node == "slurm-1-1")
    gates.end()
    job.wait(60)
    assert job.status().tasks == {"FINISHED": 4}
    assert "slurm-1-1" in pools["slurm"].last_failure.cause
    until(lambda: not slurm.jobs() and not client.nodes())


def test_failures_are_shown_and_backed_off_from(slurm, cluster, pools, tmp_path):
    mend = tmp_path / "mended"
    client = pools.start(
        {"name": "refused", "partition": "nosuch"},
        {"name": "huge", "cpus": 64, "memory": "1Gi"},
        {"name": "silent", "setup": "echo hanging; sleep 100", "start_timeout": "1s"},
        {"name": "broken", "setup": f"test -e {mend} || {{ echo no such module >&2; exit 7; }}"},
    )
    jobs = {
        name: client.submit(Command(["true"], require={"slotyard/pool": name}))
        for name in ("refused", "huge", "silent", "broken")
    }

    assert "invalid partition" in pools.failure("refused").cause.lower()
    assert "would never start" in pools.failure("huge").cause
    silent = pools.failure("silent")
    assert "did not register in 1 s" in silent.cause and silent.output == "hanging"
    assert pools.failure("broken").output == "no such module"
    assert "no such module" in cluster.cli("why", jobs["broken"].id).stdout
    mend.touch()

    pools.failure("refused", times=3)
    shown = cluster.json("providers")[0]
    assert shown["state"] == "failing" and "nosuch" in shown["last_failure"]["cause"]
    refused = pools["refused"]
    waited = refused.retry_at.ToNanoseconds() - refused.last_failure.at.ToNanoseconds()
    assert round(waited / 1e9) == 2**refused.failures
    jobs.pop("broken").wait(60)
    for job in jobs.values():
        job.cancel()
    until(lambda: not slurm.jobs())


def test_finds_its_own_after_a_restart_and_no_others(slurm, cluster, pools, gates):
    stranger = slurm.sbatch("sleep 300", "--job-name=slotyard-00000000-slurm-1-1")
    queued = {"name": "later", "min": 1, "sbatch": "--begin=now+1hour"}
    job = pools.start({"max": 1}, queued).submit(gates.command(1, require={"slotyard/pool": "slurm"}))
    ((_, _, worker),) = gates.started(1)
    before = until(lambda: len(jobs := slurm.jobs()) == 3 and jobs)

    cluster.jobmanager.kill()
    pools.start({"max": 1}, queued)
    until(lambda: pools.states("slurm") == {worker: "up"})
    assert list(pools.states("later").values()) == ["queued"]
    assert slurm.jobs() == before

    # A clean stop withdraws the request, and leaves the task running.
    assert cluster.jobmanager.stop() == 0
    assert list(slurm.jobs().values()) == ["RUNNING"] * 2

    client = pools.start()
    until(lambda: pools.states("slurm") == {worker: "retiring"})
    gates.end()
    client.job(job.id).wait(60)
    until(lambda: list(slurm.jobs()) == [stranger])
    assert len(gates.starts()) == 1
    assert cluster.cli("logs", job.id).stdout == "task 0 ends\n"


def test_lost_reply_of_sbatch_makes_no_second_worker(slurm, pools, tmp_path):
    (tmp_path / "sbatch").write_text(
        f'#!/bin/sh\n{shutil.which("sbatch")} "$@"\necho timed out >&2; exit 1\n'
    )
    (tmp_path / "sbatch").chmod(0o755)
    client = pools.start({}, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    with Executor(client=client, max_workers=1) as executor:
        assert list(executor.map(abs, range(-50, 0), timeout=60)) == list(range(50, 0, -1))
    until(lambda: not slurm.jobs())
    assert [event["cause"] for event in pools.logged("worker_failed")] == ["timed out"]


def test_job_that_cannot_be_cancelled_holds_up_no_other(slurm, pools, tmp_path):
    (tmp_path / "scancel").write_text(
        '#!/bin/sh\ncase "$*" in *-slurm-1-1) echo denied >&2; exit 1;; esac\n'
        f'exec {shutil.which("scancel")} "$@"\n'
    )
    (tmp_path / "scancel").chmod(0o755)
    client = pools.start({"max": 3, "sbatch": "--hold"}, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    job = client.submit(Command(["true"], array=range(3)))
    until(lambda: len(slurm.jobs()) == 3)
    job.cancel()

    until(lambda: len(slurm.jobs()) == 1, 15)
    until(lambda: [each.detail for each in pools["slurm"].workers] == ["cannot be stopped: denied"])
    client.submit(Command(["true"]))
    until(lambda: len(slurm.jobs()) == 2)


def test_needed_partition_keeps_its_worker(slurm, pools, tmp_path):
    def step(stage, held):
        def passing(batch):
            import time

            index = os.environ["SLOTYARD_TASK_INDEX"]
            with open(tmp_path / f"{stage}.{index}", "a") as starts:
                starts.write(os.environ["SLOTYARD_NODE"] + "\n")
            while not (tmp_path / held.format(index=index)).exists():
                time.sleep(0.02)
            return batch

        return passing

    client = pools.start({}, {"name": "witness", "max": 1, "idle_timeout": "3s", "resources": {"eye": 1}})
    flow = Flow("sums", parallelism=2)
    numbers = flow.from_iterable(range(20)).map_batches(step("map", "open.{index}"))
    numbers.key_by(lambda number: number % 2).count().write_jsonl(tmp_path / "out")
    job = client.submit(flow)
    until(lambda: len(list(tmp_path.glob("map.*"))) == 2, 60)
    holder = (tmp_path / "map.0").read_text().strip()
    (tmp_path / "open.0").touch()
    until(lambda: any(node.name == holder and node.free_slots for node in client.nodes()))

    # A worker that goes idle later, and may stay idle for longer, comes and goes meanwhile.
    client.submit(Command(["true"], resources={"eye": 1})).wait(60)
    until(lambda: not pools.states("witness"))
    assert pools.states("slurm")[holder] == "up"

    (tmp_path / "open.1").touch()
    job.wait(60)
    assert (tmp_path / "map.0").read_text().split() == [holder]
    until(lambda: not slurm.jobs())


@pytest.mark.parametrize("crashed", [False, True])
def test_down_leaves_the_queue_empty(slurm, pools, gates, tmp_path, crashed):
    home = tmp_path / "home"

    def cli(*arguments):
        env = clean_environment(SLOTYARD_HOME=home, **slurm.env)
        done = subprocess.run([*SLOTYARD, *map(str, arguments)], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    file = pools.write({"max": 1}, {"name": "later", "min": 1, "max": 1, "sbatch": ["--hold"], "gpus": 1})
    try:
        assert "only on loopback" in cli("up", "--taskmanagers", 0, "--providers", file).stderr
        cli(
            "submit",
            "--require",
            "slotyard/pool=slurm",
            "--",
            "sh",
            "-c",
            f"echo 0 $$ - > {tmp_path}/starts; sleep 99",
        )
        ((_, pid, _),) = gates.started(1)
        assert sorted(slurm.jobs().values()) == ["PENDING", "RUNNING"]
        if crashed:
            os.kill(jobmanager := int((home / "jobmanager.lock").read_text()), 9)
            until(lambda: not is_alive(jobmanager))
    finally:
        cli("down")
    assert not slurm.jobs() and not is_alive(pid)


def test_an_executor_says_why_its_pool_fails(pools, capsys):
    with Executor(client=pools.start({"partition": "nosuch"})) as executor:
        future = executor.submit(abs, -1)
        said = until(lambda: capsys.readouterr().err)
        assert "is waiting" in said and "invalid partition" in said.lower()
        assert executor.job.why().reason == "pool-failing"
        assert future.cancel()
