"""The options that shape a job: arrays, resources, limits, retries and keys."""

import pytest

from slotyard import Command, JobFailed, Refused
from tests.support import lines_of, until


def submit(cluster, *arguments, **options):
    printed = cluster.cli("submit", *arguments, **options).stdout
    assert printed == f"{int(printed)}\n"
    return cluster.client().job(int(printed))


def failure_of(job):
    with pytest.raises(JobFailed) as caught:
        job.wait(60)
    return caught.value.status


@pytest.mark.parametrize("shape", [("--array", "0-22:2%2"), ("--array", "0-22:2", "--throttle", 2)])
def test_throttle_bounds_the_tasks_that_run_at_once(shared, tmp_path, shape):
    script = "echo 1 >> trace; until test -e go; do sleep 0.02; done; echo -1 >> trace"
    job = submit(shared, *shape, "--", "sh", "-c", script, cwd=tmp_path)
    until(lambda: job.status().tasks.get("RUNNING") == 2 == len(lines_of(tmp_path / "trace")))
    until(lambda: job.why().reason == "throttled")

    (tmp_path / "go").touch()

    job.wait(30)
    steps = list(map(int, lines_of(tmp_path / "trace")))
    assert max(sum(steps[:count]) for count in range(len(steps))) == 2
    assert [task.index for task in job.tasks()] == list(range(0, 23, 2))


@pytest.mark.parametrize(
    ("options", "at_once", "nodes"),
    [
        ({"cpus": 0.5}, 8, {"node1", "node2"}),
        ({"cpus": 1.5}, 2, {"node1", "node2"}),
        ({"memory": "3Gi"}, 2, {"node1", "node2"}),
        ({"resources": {"licence": 1}}, 1, {"node1"}),
        ({"require": {"disk": "hdd"}}, 2, {"node2"}),
    ],
)
def test_resources_decide_how_many_tasks_run_and_where(shared, options, at_once, nodes):
    job = shared.client().submit(Command(["sleep", "100"], array=range(10), **options))

    until(lambda: job.status().tasks.get("RUNNING") == at_once)

    allocations = job.status().allocations
    assert (len(allocations), {each.node for each in allocations}) == (at_once, nodes)
    assert job.why().reason == "no-room"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "5Gi"}, "it asks for 5Gi of memory, and the largest node, node., has 4Gi"),
        ({"resources": {"license": 1}}, 'did you mean "licence"'),
        ({"require": {"disk": "nvme"}}, "it requires disk=nvme, and nodes have disk=hdd, ssd"),
        ({"require": {"disk": "hdd"}, "resources": {"licence": 1}}, "no node with disk=hdd has any"),
    ],
)
def test_request_that_no_node_could_meet_is_refused_with_the_numbers(shared, options, message):
    client = shared.client()

    with pytest.raises(Refused, match=message):
        client.submit(Command(["true"], **options))

    assert client.jobs(ended=0) == []


def test_job_waits_for_a_node_that_joins_later_with_its_flags_in_variables(cluster):
    cluster.start_jobmanager(env={"SLOTYARD_OPT_HISTORY": "1"})
    client = cluster.client()
    early = client.submit(Command(["true"]))
    assert early.why().reason == "no-nodes"
    cluster.start_taskmanager("small", "--slots", 1, env={"SLOTYARD_OPT_SLOTS": "9"})
    early.wait(30)
    flags = ("--cpus", 3, "--mem", "1G", "--resource", "dongle=2", "--require", "rack=b")
    refusal = cluster.cli("submit", *flags, "--", "true", status=1)
    assert refusal.stderr.startswith("error: no node can run this task: it requires rack=b")
    assert "--wait-for-nodes" in refusal.stderr

    job = submit(cluster, *flags, "--wait-for-nodes", "--", "true")

    assert cluster.json("why", job.id)["reason"] == "no-matching-node"
    assert "waiting" in cluster.cli("jobs", "--ended", 0).stdout
    variables = {"SLOTS": "3", "MEMORY": "1G", "RESOURCE": "dongle=2", "LABEL": "rack=b disk=ssd"}
    cluster.start_taskmanager("big", env={f"SLOTYARD_OPT_{name}": value for name, value in variables.items()})
    assert job.wait(30).resources == {"cpus": 3, "memory": 10**9, "gpus": 0, "dongle": 2}
    big, small = client.nodes()
    assert (big.slots, big.labels, small.slots) == (3, {"disk": "ssd", "rack": "b"}, 1)
    until(lambda: [each.id for each in client.jobs()] == [job.id])


def test_time_limit_sends_the_signal_and_kills_after_the_grace(shared):
    script = "trap 'echo caught' INT; while :; do sleep 0.05; done"
    job = submit(shared, "--time", "1s", "--signal", "int", "--grace", "1s", "--", "sh", "-c", script)

    failure_of(job)

    (task,) = job.tasks()
    assert (task.reason, task.exit_code, job.logs()) == ("time-limit", 137, "caught\n")
    assert (task.ended - task.started).total_seconds() > 1.9


def test_time_limit_counts_for_each_task_and_fails_one_that_then_exits_with_zero(shared):
    script = "trap 'exit 0' TERM; test {index} != 1 || sleep 100; true"
    job = shared.client().submit(Command(script, array=range(4), throttle=1, time=1))

    failure_of(job)

    assert [task.reason for task in job.tasks()] == [None, "time-limit", None, None]


def test_retries_run_a_task_until_it_finishes_or_they_are_used_up(shared):
    job = shared.client().submit(Command("test $SLOTYARD_ATTEMPT = {index}", array=range(4), retries=2))

    assert failure_of(job).tasks == {"FINISHED": 3, "FAILED": 1}
    assert [task.attempt for task in job.tasks()] == [0, 1, 2, 2]


def test_max_fails_cancels_the_rest_once_more_than_that_many_have_failed(shared):
    client = shared.client()
    script = "test {index} = 0 && sleep 100"
    job = submit(shared, "--array", "0-999", "--max-fails", 2, "--", "sh", "-c", script)
    tolerated = client.submit(Command("test {index} -ge 2", array=range(20), max_fails=2))

    status = failure_of(job)

    assert status.tasks.keys() == {"FAILED", "CANCELED"}
    assert 3 <= status.tasks["FAILED"] < 20
    assert job.tasks()[0].reason == "canceled"
    assert "max-fails is 2" in status.error
    assert failure_of(tolerated).tasks == {"FINISHED": 18, "FAILED": 2}


def test_same_key_never_makes_a_second_job(shared, tmp_path):
    first = shared.client().submit(Command("echo ran | tee -a runs", cwd=tmp_path, key=tmp_path.name))
    first.wait(30)

    again = shared.cli("submit", "--key", tmp_path.name, "--", "false")
    rerun = shared.cli("run", "--key", tmp_path.name, "--", "false")

    assert again.stdout == f"{first.id}\n"
    assert "no new job was made" in again.stderr
    assert rerun.stdout == "ran\n"
    assert lines_of(tmp_path / "runs") == ["ran"]


def test_retry_makes_a_new_job_of_the_tasks_that_did_not_finish(shared, tmp_path):
    client = shared.client()
    script = 'echo {index} $SLOTYARD_ENTRY $SLOTYARD_TASK_COUNT $SLOTYARD_MEMORY; test -e "$SLOTYARD_ENTRY"'
    job = client.submit(Command(script + " || sleep 100", entries=["a", ".", "c"], cwd=tmp_path, time=100))
    until(lambda: job.status().tasks == {"RUNNING": 2, "FINISHED": 1})
    with pytest.raises(Refused, match="has not ended"):
        job.retry()
    job.cancel()
    failure_of(job)
    hasty = job.retry()
    with pytest.raises(Refused, match=f"job {hasty.id} is already a retry"):
        job.retry()
    hasty.cancel()
    failure_of(hasty)

    printed = shared.cli("retry", job.id, "--memory", "1G", "--time", "500ms").stdout
    second = client.job(int(printed))
    assert [(each.reason, each.count) for each in failure_of(second).failures] == [("time-limit", 2)]
    (tmp_path / "a").touch()
    (tmp_path / "c").touch()
    third = shared.json("retry", second.id, "--time", "1h")

    assert third["retry_of"] == second.id
    client.job(third["id"]).wait(30)
    assert client.job(third["id"]).logs() == "0 a 3 1000000000\n2 c 3 1000000000\n"
    assert job.status().state == "CANCELED"
    with pytest.raises(Refused, match="no failed or cancelled task"):
        client.job(third["id"]).retry()
    for overtaken in (job, second):
        with pytest.raises(Refused, match=f"as job {third['id']}, which finished"):
            overtaken.retry()
